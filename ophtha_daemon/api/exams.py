"""The API's functions for exams. Heavy libraries are imported on the first call."""

from collections.abc import Iterable

from ophtha_daemon.api.arguments import PathArgument, open_home, parse_choice, to_path, to_paths
from ophtha_daemon.api.results import ExamListing
from ophtha_daemon.models.errors import OphthaError
from ophtha_daemon.models.findings import Modality


def analyze_files(
    paths: PathArgument | Iterable[PathArgument],
    home: PathArgument | None = None,
    *,
    modality: Modality | str | None = None,
    output_path: PathArgument | None = None,
    calling_ae: str = "",
) -> ExamListing:
    """Analyse files and directories with the active models of `home`. Nothing is sent or stored there.

    `modality` overrides the routes. `output_path` is a directory for all reports, or a `.pdf` file for
    the summary of a single exam. Raises `IncompleteAnalysisError`, or `OphthaError` for any other failure.
    """
    from ophtha_daemon.api.preloading import preload_networks

    treat_as = None if modality is None else parse_choice("modality", modality, Modality)
    with open_home(home) as opened_home, preload_networks(opened_home, treat_as):
        from ophtha_daemon.api.analysis import run_analysis
        from ophtha_daemon.api.input_files import list_input_files

        files = list_input_files(to_paths(paths))
        return run_analysis(opened_home, files, calling_ae, treat_as, to_path(output_path))


def list_exams(
    home: PathArgument | None = None,
    *,
    patient_id: str | None = None,
    study_uid: str | None = None,
    limit: int | None = None,
) -> ExamListing:
    """Return the exams of `home`, oldest first. `limit` keeps the most recent rows of each list."""
    from ophtha_daemon.api.listing import build_listing
    from ophtha_daemon.store.exam_summaries import ExamFilter

    if limit is not None and limit < 1:
        raise OphthaError(f"limit must be at least 1, or None for all exams, not {limit}.")
    with open_home(home) as opened_home, opened_home.database.begin_read() as session:
        return ExamListing.model_validate(build_listing(session, ExamFilter(patient_id, study_uid, limit)))
