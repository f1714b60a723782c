"""`ophtha analyze` and `ophtha route`, which process files without the daemon."""

import atexit
import gc
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from ophtha_daemon.commands.context import (
    AsJson,
    get_home_directory,
    open_home,
    print_json,
    print_table,
    to_printable,
)
from ophtha_daemon.commands.exam_output import print_exams, print_results
from ophtha_daemon.models.errors import UnreadableImageError
from ophtha_daemon.models.findings import Modality
from ophtha_daemon.models.reasons import get_reason_code

if TYPE_CHECKING:
    from ophtha_daemon.api import ExamListing

Paths = Annotated[list[Path], typer.Argument(metavar="PATH...", help="Files or directories.")]
CallingAe = Annotated[str, typer.Option(metavar="TITLE", help="The calling AE title for matching routes.")]


def analyze_paths(
    context: typer.Context,
    paths: Paths,
    output_path: Annotated[
        Path | None,
        typer.Option("--out", metavar="DIR|FILE.pdf", help="Write all reports, or one exam's PDF, here."),
    ] = None,
    treat_as: Annotated[
        Modality | None,
        typer.Option(
            "--as", help="The modality; overrides routes. Required for plain OCT and confocal images."
        ),
    ] = None,
    calling_ae: CallingAe = "",
    as_json: AsJson = False,
) -> None:
    """Analyse files with the active models, as the daemon would. Nothing is sent or stored.

    Example: ophtha analyze exports/visit --out reports
    """
    from ophtha_daemon.api import IncompleteAnalysisError, analyze_files

    atexit.register(_skip_final_collections)
    home = get_home_directory(context)
    try:
        listing = analyze_files(
            paths, home, modality=treat_as, output_path=output_path, calling_ae=calling_ae
        )
    except IncompleteAnalysisError as error:
        _print_listing(error.listing, as_json)
        raise
    _print_listing(listing, as_json)


def _skip_final_collections() -> None:
    """They take 0.5 s, and the API has closed its databases. Without them, torch's extensions print leaks."""
    if "torch" not in sys.modules:
        gc.freeze()


def _print_listing(listing: ExamListing, as_json: bool) -> None:
    if as_json:
        print_json(listing.to_dict())
        return
    print_exams(listing.to_dict())
    for exam in listing.exams:
        if exam.results or exam.failure:
            print(f"\nExam {exam.id}: patient {to_printable(exam.patient_id)}")
            print_results(exam.to_dict())
            for file in listing.report_files:
                if file.exam == exam.id and file.path.suffix.lower() == ".pdf":
                    print(f"  PDF: {to_printable(file.path)}")


def explain_routing(
    context: typer.Context, paths: Paths, calling_ae: CallingAe = "", as_json: AsJson = False
) -> None:
    """Show how each file's header routes it: its modality and eye, or the reason that it is skipped.

    Example: ophtha route exports/visit --calling-ae CAMERA1
    """
    from ophtha_daemon.api.input_files import list_input_files
    from ophtha_daemon.dicom.header import read_header
    from ophtha_daemon.intake import routing

    settings, rows = open_home(context).settings, []
    for file in list_input_files(paths):
        try:
            decision = routing.route_object(read_header(file), settings, calling_ae)
        except UnreadableImageError as error:
            decision = routing.Routing(None, error.reason)
        rows.append({"path": file, **vars(decision), "reason_code": get_reason_code(decision.reason)})
    if as_json:
        print_json({"files": rows})
        return
    cells = []
    for row in rows:
        eye = row["modality"] and (row["eye"] or "not stated")
        cells.append((row["path"], row["modality"] or "skipped", eye, row["region"], row["reason"]))
    print_table(("File", "Analysed as", "Eye", "Region", "Why"), cells)
