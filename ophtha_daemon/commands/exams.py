"""`ophtha exams`: list exams, resolve holds and release the backlog."""

from typing import Annotated, Literal

import typer

from ophtha_daemon.commands.context import (
    AsJson,
    get_home_directory,
    open_home,
    print_json,
    print_table,
    to_printable,
)
from ophtha_daemon.commands.exam_output import print_exams, print_outdated, print_results, print_sign_offs
from ophtha_daemon.models.errors import OphthaError

app = typer.Typer(no_args_is_help=True, help="Exams, skipped objects and holds.")

_MAX_ID = 2**31 - 1
HoldNumber = Annotated[int, typer.Argument(metavar="HOLD", min=1, max=_MAX_ID)]


@app.command("list")
def list_exams(
    context: typer.Context,
    patient: Annotated[str | None, typer.Option(metavar="ID", help="Only this patient.")] = None,
    study: Annotated[str | None, typer.Option(metavar="UID", help="Only this study.")] = None,
    limit: Annotated[int, typer.Option(min=0, help="Maximum row count per table; 0 for all.")] = 1000,
    as_json: AsJson = False,
) -> None:
    """List the latest exams, and the objects that belong to no exam.

    Example: ophtha exams list --patient 12345
    """
    from ophtha_daemon import api

    home = get_home_directory(context)
    listing = api.list_exams(home, patient_id=patient, study_uid=study, limit=limit or None).to_dict()
    is_filtered = patient is not None or study is not None
    if is_filtered and not any(listing.values()) and not as_json:  # A program may be waiting for its exam.
        raise OphthaError("Nothing received matches. Without options, this lists IDs as they are kept.")
    print_json(listing) if as_json else print_exams(listing)
    if limit in map(len, listing.values()) and limit:
        typer.echo(f"Only the latest {limit} are listed. Use --limit 0 for all.", err=True)


@app.command("show")
def show_exam(
    context: typer.Context,
    exam_id: Annotated[int, typer.Argument(metavar="EXAM", min=1, max=_MAX_ID, help="From `exams list`.")],
    as_json: AsJson = False,
) -> None:
    """Show an exam's revisions, results and deliveries.

    Example: ophtha exams show 12
    """
    from ophtha_daemon.monitoring import exam_queries
    from ophtha_daemon.store.exam_history import find_exam

    with open_home(context).database.begin_read() as session:
        if not (exam := find_exam(session, exam_id)):
            raise OphthaError(f"There is no exam {exam_id}. `ophtha exams list` shows their numbers.")
        details = exam_queries.get_exam_details(session, exam)
    if as_json:
        print_json(details)
        return
    heading = f"Exam {exam_id}: patient {exam.patient_id}, {exam.date}, {exam.task}: {details['state']}"
    print(to_printable(heading))
    for study in dict.fromkeys(image["study_uid"] for image in details["objects"]):
        print(to_printable(f"Study {study}"))
    print_sign_offs(details)
    for revision in reversed(details["revisions"]):
        print(f"\nRevision {revision['revision']}, {revision['created_at']}, images: {revision['images']}")
        if revision["error"]:
            print(f"  Last error: {revision['error']}")
        if "model" not in revision:
            continue
        is_current = revision["revision"] == details["revision"] and details["results"]
        print_results(details if is_current else revision)
        print(
            f"  Model {revision['model']} ({revision['model_sha256'][:12]}), "
            f"thresholds version {revision['thresholds_version']}, Ophtha {revision['software_version']}"
        )
        for report in revision["reports"]:
            sent = "; ".join(" ".join(filter(None, delivery.values())) for delivery in report["deliveries"])
            print(f"  {report['kind']:3} {report['sop_instance_uid']}  {sent or 'no peer to send it to'}")


@app.command("holds")
def list_holds(context: typer.Context, as_json: AsJson = False) -> None:
    """List the unresolved identity conflicts.

    Example: ophtha exams holds
    """
    from ophtha_daemon.intake import holds

    with open_home(context).database.begin_read() as session:
        open_holds = holds.describe_open_holds(session)
    if as_json:
        print_json({"holds": open_holds})
        return
    for hold in open_holds:
        print(f"Hold {hold['id']}: {hold['reason']}")
        rows = ((name, *version.values()) for name in ("existing", "new") for version in hold[name])
        print_table(("", "Patient", "Issuer", "Name", "Born", "Study", "Eye", "Images"), rows)
        print()
    print("Resolve with `ophtha exams resolve HOLD --keep existing|new|both`." if open_holds else "No holds.")


@app.command("resolve")
def resolve_identity_hold(
    context: typer.Context,
    hold_id: HoldNumber,
    keep: Annotated[
        Literal["existing", "new", "both"],
        typer.Option(help="The correct version. both: one patient has two names, or one study two patients."),
    ],
) -> None:
    """Resolve a hold. The other version's images are superseded, and changed exams are reported again.

    Example: ophtha exams resolve 3 --keep new
    """
    from ophtha_daemon.analysis.hold_resolution import resolve_and_compare_visits

    with open_home(context).database.begin_write() as session:
        outdated = resolve_and_compare_visits(session, hold_id, keep)
    print(f"Hold {hold_id} is resolved. Each exam that changed will be reported again.")
    print_outdated(outdated)


@app.command("reopen")
def reopen_identity_hold(context: typer.Context, hold_id: HoldNumber) -> None:
    """Undo a resolution: restore the images that it superseded, as the new version in a new hold.

    Example: ophtha exams reopen 3
    """
    from ophtha_daemon.intake import holds

    with open_home(context).database.begin_write() as session:
        count = holds.reopen_hold(session, hold_id)
    print(f"Images restored: {count}. See `ophtha exams holds`.")


@app.command("release")
def release_exams(
    context: typer.Context,
    count: Annotated[int | None, typer.Option(min=1, help="The exam count, most recent first.")] = None,
    is_all: Annotated[bool, typer.Option("--all", help="Release all exams.")] = False,
) -> None:
    """Queue old exams that exceeded the daily limit for analysis and reporting.

    Example: ophtha exams release --count 500
    """
    from ophtha_daemon.store.queue import release_old_exams

    if is_all == (count is not None):
        raise OphthaError("Specify either --count or --all. `ophtha status` shows the unreleased exam count.")
    with open_home(context).database.begin_write() as session:
        released_count = release_old_exams(session, count)
    print(f"Exams released: {released_count}.")
