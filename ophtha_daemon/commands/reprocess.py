"""`ophtha reprocess`, `ophtha fetch` and `ophtha resend`, which repeat analysis, retrieval and delivery."""

import datetime
from typing import Annotated

import typer

from ophtha_daemon.commands.context import open_home, print_table
from ophtha_daemon.commands.exam_output import print_outdated
from ophtha_daemon.models.errors import OphthaError


def run_reprocess(
    context: typer.Context,
    study: Annotated[str | None, typer.Option(metavar="UID", help="Exams that use this study.")] = None,
    patient: Annotated[str | None, typer.Option(metavar="ID", help="This patient's exams.")] = None,
    since: Annotated[
        datetime.datetime | None, typer.Option(formats=["%Y-%m-%d"], help="The earliest acquisition date.")
    ] = None,
    failed: Annotated[bool, typer.Option("--failed", help="Exams that were not analysed.")] = False,
    model: Annotated[str | None, typer.Option(metavar="NAME", help="Exams last reported by it.")] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="List the exams and change nothing.")] = False,
) -> None:
    """Analyse exams again with the active model, and report them as a new revision.

    An exam must match every option. Its images, and skipped objects of the selected study, patient or dates,
    are routed again with the current settings. Images that the spool no longer has, and those of a --study
    that it never had, are first fetched from the peers.

    Example: ophtha reprocess --study 1.2.840.113619.2.55
    """
    from ophtha_daemon.intake.reprocessing import Selection, reprocess_exams

    selection = Selection(study, patient, since and since.date(), failed, model)
    if selection == Selection():
        raise OphthaError("Select exams with --study, --patient, --since, --failed or --model.")
    result = reprocess_exams(open_home(context), selection, dry_run=dry_run)
    if rows := [(exam.id, exam.patient_id, exam.date, exam.task) for exam in result.queued]:
        print_table(("Exam", "Patient", "Date", "Task"), rows)
    if result.fetched_count:
        print(f"Images {'that would be fetched' if dry_run else 'fetched'}: {result.fetched_count}.")
    print(f"Exams {'that would be queued' if dry_run else 'queued'}: {len(rows)}.")
    if result.skipped_count:
        print(f"Images that the routes now skip: {result.skipped_count}.")
    if result.skipped_count or result.outdated_reports:
        print_outdated(result.outdated_reports)
    if result.incomplete:
        numbers = ", ".join(str(exam.id) for exam in result.incomplete)
        message = (
            f"Exams left as they are, since the spool no longer has all of their images: {numbers}. "
            "Have those sent again, or resolve any hold in `ophtha exams list`; then repeat this command."
        )
    elif result.unfetched_count:
        message = f"Images of the study that could not be fetched: {result.unfetched_count}."
    elif not (rows or result.skipped_count) and (study or patient) and not (dry_run and result.fetched_count):
        message = "No exam matches. `ophtha exams list` shows the exams, and the objects that were skipped."
    else:
        return
    raise OphthaError("\n".join((message, *result.error_messages)))


def fetch_images(
    context: typer.Context,
    since: Annotated[datetime.datetime, typer.Option(formats=["%Y-%m-%d"], help="The earliest study date.")],
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Count the images and fetch none.")] = False,
) -> None:
    """Retrieve from the peers the eye images that Ophtha never received, as after downtime.

    Only series of retrieval.modalities are fetched. It is safe to run again.

    Example: ophtha fetch --since 2026-03-14
    """
    from ophtha_daemon.intake.retrieval import fetch_since

    if since.date() > datetime.date.today():
        raise OphthaError(f"--since {since:%Y-%m-%d} is in the future. Write the date as YEAR-MONTH-DAY.")
    result = fetch_since(open_home(context), since.date(), dry_run=dry_run)
    missing_count = len(result.requested_uids)
    if dry_run:
        print(f"Images that would be fetched: {missing_count}.")
    else:
        print(f"Images fetched: {len(result.received_uids)} of the {missing_count} found missing.")
    if errors := "\n".join(result.error_messages):
        raise OphthaError(f"The fetch is incomplete; fix these errors and run it again.\n{errors}")


def requeue_reports(
    context: typer.Context,
    old_name: Annotated[
        str, typer.Option("--from", metavar="NAME", help="The former name of a renamed destination.")
    ] = "",
    new_name: Annotated[str, typer.Option("--to", metavar="NAME", help="Its name in the settings.")] = "",
) -> None:
    """Retry the reports whose delivery was slowed or stopped after repeated rejections.

    With --from and --to, move the reports and images that wait for a renamed destination instead.

    Example: ophtha resend
    """
    from ophtha_daemon.store.database import record_event
    from ophtha_daemon.store.destination_renaming import rename_destination
    from ophtha_daemon.store.rejections import resume_deliveries

    if bool(old_name) != bool(new_name):
        raise OphthaError("Specify both --from and --to, or neither.")
    home = open_home(context)
    with home.database.begin_write() as session:
        if old_name:
            delivery_count = rename_destination(session, home.settings, old_name, new_name)
        elif delivery_count := resume_deliveries(session):
            record_event(session, "resend", deliveries=delivery_count)
    print(f"Report objects queued again: {delivery_count}. `ophtha status` shows the result.")
