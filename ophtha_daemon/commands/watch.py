"""`ophtha watch`: list, assign and dismiss the held files of watched directories."""

import datetime
import posixpath
from typing import Annotated, Literal

import typer

from ophtha_daemon.commands.context import AsJson, open_home, print_json, print_table, to_printable
from ophtha_daemon.commands.exam_output import print_outdated
from ophtha_daemon.models.findings import Modality

app = typer.Typer(no_args_is_help=True, help="Held and skipped files of watched directories.")

_MAX_ID = 2**31 - 1
_MAX_LISTED_FILE_COUNT = 10
_DATE_OPTIONS: dict = {"formats": ["%Y-%m-%d"], "metavar": "YYYY-MM-DD"}
GroupNumber = Annotated[int, typer.Argument(metavar="GROUP", min=1, max=_MAX_ID, help="From `watch list`.")]
FileNumbers = Annotated[
    list[int] | None, typer.Option("--file", metavar="FILE", help="Only this file of the group.")
]


@app.command("list")
def list_files(
    context: typer.Context,
    limit: Annotated[
        int, typer.Option(min=0, max=_MAX_ID, help="Maximum count of groups and of skipped files; 0 for all.")
    ] = 100,
    as_json: AsJson = False,
) -> None:
    """List the latest groups of held files, and the latest skipped files, with their reasons.

    Example: ophtha watch list
    """
    from ophtha_daemon.watch import assignment

    with open_home(context).database.begin_read() as session:
        groups = assignment.describe_held_groups(session, limit or None)
        skipped = assignment.describe_skipped_files(session, limit or None)
    if as_json:
        print_json({"held": groups, "skipped": skipped})
        return
    for group in groups:
        print(to_printable(f"Group {group['group']} in {group['directory']}: {'; '.join(group['reasons'])}"))
        files = group["files"]
        print_table(
            ("File", "Path", "Eye", "Modality", "Error"),
            (file.values() for file in files[:_MAX_LISTED_FILE_COUNT]),
        )
        if len(files) > _MAX_LISTED_FILE_COUNT:
            print(f"and {len(files) - _MAX_LISTED_FILE_COUNT} more, which --json lists.")
        for exam_id in group["exams"]:
            print(f"Its confocal frames are analysed as exam {exam_id}: `ophtha exams show {exam_id}`.")
        print()
    print("Next: `ophtha watch assign GROUP --patient ID`, or `dismiss`." if groups else "No file is held.")
    if skipped:
        print()
        rows = ((posixpath.join(file["directory"], file["path"]), file["reason"]) for file in skipped)
        print_table(("Skipped", "Reason"), rows)


@app.command("assign")
def assign_files(
    context: typer.Context,
    group_id: GroupNumber,
    patient: Annotated[str, typer.Option(metavar="ID", help="The patient ID, which is confirmed by C-FIND.")],
    name: Annotated[
        str, typer.Option(metavar="FAMILY^GIVEN", help="Required if no peer confirms the ID.")
    ] = "",
    born: Annotated[datetime.datetime | None, typer.Option(help="The birth date.", **_DATE_OPTIONS)] = None,
    issuer: Annotated[str, typer.Option(help="The issuer of the patient ID.")] = "",
    date: Annotated[datetime.datetime | None, typer.Option(help="The exam date.", **_DATE_OPTIONS)] = None,
    eye: Annotated[Literal["R", "L"] | None, typer.Option(help="The eye of all these files.")] = None,
    treat_as: Annotated[
        Literal["fundus", "ivcm"] | None, typer.Option("--as", help="Their modality.")
    ] = None,
    file_ids: FileNumbers = None,
) -> None:
    """Assign a group of held files to a patient. The date, eye and modality default to those listed.

    Example: ophtha watch assign 3 --patient 12345 --date 2026-01-05 --eye R
    """
    from ophtha_daemon.watch import assignment

    birth_date, exam_date = (value.date() if value else None for value in (born, date))
    modality = Modality(treat_as) if treat_as else None
    stated = assignment.Assignment(patient, name, birth_date, issuer, exam_date, eye, modality)
    record, count, outdated = assignment.assign_files(open_home(context), group_id, file_ids or (), stated)
    details = ", ".join(filter(None, (record.patient_id, record.patient_name, record.birth_date)))
    print(to_printable(f"Files assigned to {details}: {count}."))
    print_outdated(outdated)


@app.command("dismiss")
def dismiss_files(context: typer.Context, group_id: GroupNumber, file_ids: FileNumbers = None) -> None:
    """Skip held files that belong in no exam. They remain in the watched directory.

    Example: ophtha watch dismiss 3
    """
    from ophtha_daemon.watch import assignment

    print(f"Files dismissed: {assignment.dismiss_files(open_home(context), group_id, file_ids or ())}.")
