"""Analysis of files by the daemon's intake, worker and reports, in a temporary home."""

import copy
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from pydicom.uid import generate_uid

from ophtha_daemon.analysis.worker import Worker
from ophtha_daemon.api import report_files
from ophtha_daemon.api.errors import IncompleteAnalysisError, ModalityRequiredError, NoActiveModelError
from ophtha_daemon.api.exam_grouping import ExamIdentity, assign_exams
from ophtha_daemon.api.listing import build_listing
from ophtha_daemon.api.raster_images import as_dicom, build_header
from ophtha_daemon.api.results import ExamListing
from ophtha_daemon.core import settings
from ophtha_daemon.datasets.image_files import IMAGE_SUFFIXES, count_pages, read_image, read_pages
from ophtha_daemon.datasets.modality_recognition import is_fundus_photograph
from ophtha_daemon.dicom.header import Header, is_dicom
from ophtha_daemon.intake.classification import classify_unread, create_instance
from ophtha_daemon.intake.receipt import receive_file, record_unstored_instance
from ophtha_daemon.models.cases import Pixels
from ophtha_daemon.models.errors import UnreadableImageError
from ophtha_daemon.models.findings import Modality, Task
from ophtha_daemon.models.reasons import Reason, ReasonCode
from ophtha_daemon.monitoring import status
from ophtha_daemon.store import queue
from ophtha_daemon.store.database import Database
from ophtha_daemon.store.exam_summaries import ExamFilter
from ophtha_daemon.store.exams import copy_required_models
from ophtha_daemon.store.home import Home
from ophtha_daemon.store.tables import UnreadCause
from ophtha_daemon.store.temporary import create_temporary_directory

MODALITY_REQUIRED_REASON = Reason(
    ReasonCode.NOT_DICOM, "neither a DICOM file nor clearly a fundus photograph; say what it shows with --as"
)
_BATCH_SIZE = 8
"""Exams whose features are extracted together, which keeps every core busy."""


def run_analysis(
    home: Home, files: list[Path], calling_ae: str, treat_as: Modality | None, output_path: Path | None
) -> ExamListing:
    """Return the exams and the skipped and held objects of `files`. Nothing is sent or stored in `home`."""
    if output_path:
        report_files.prepare_output_path(output_path)
    exams = assign_exams(filter(_is_raster_image, files), treat_as or Modality.FUNDUS)
    with _open_temporary_home(home) as temporary_home:
        paths: dict[str, Path] = {}
        for number, file in enumerate(files, 1):
            paths[_ingest_file(temporary_home, file, number, calling_ae, exams.get(file), treat_as)] = file
        if output_path:
            report_files.check_exam_count(temporary_home, output_path)
        with home.database.begin_read() as source, temporary_home.database.begin_write() as target:
            copy_required_models(source, target, temporary_home)  # Loading a model takes seconds.
        _run_jobs(temporary_home)
        with temporary_home.database.begin_read() as session:
            summary = build_listing(session, ExamFilter())
        if output_path:
            summary["report_files"] = report_files.save_reports(temporary_home, output_path)
    results = [result for exam in summary["exams"] for result in exam["results"]]
    cited = [image for result in results for image in (*result["flagged"], *result["rejected"])]
    for image in (*summary["skipped"], *summary["held"], *cited):
        image["path"] = paths[image["sop_instance_uid"]]
    listing = ExamListing.model_validate(summary)
    _check_complete(listing, infers_modality=bool(exams) and not treat_as)
    return listing


def _check_complete(listing: ExamListing, infers_modality: bool) -> None:
    if not listing.exams and any(file.reason_code is ReasonCode.NOT_DICOM for file in listing.skipped):
        raise ModalityRequiredError("Nothing was analysed. Add --as fundus, --as oct or --as ivcm.", listing)
    if not listing.exams and infers_modality:
        raise IncompleteAnalysisError("Nothing was analysed. Each skipped file has its reason.", listing)
    if waiting_tasks := sorted({exam.task for exam in listing.exams if exam.state == "waiting"}):
        hint = "Run `ophtha quickstart`, or see" if Task.GLAUCOMA in waiting_tasks else "See"
        message = f"No model is active for {' or '.join(waiting_tasks)}. {hint} `ophtha models list`."
        raise NoActiveModelError(message, listing)


def _is_raster_image(path: Path) -> bool:
    return path.suffix.lower() in IMAGE_SUFFIXES and not is_dicom(path)


def _ingest_file(
    home: Home, file: Path, number: int, calling_ae: str, exam: ExamIdentity | None, treat_as: Modality | None
) -> str:
    """Receive `file` and return its SOP Instance UID, which is generated if the file has none.

    `exam` is None unless `file` is a raster image.
    """
    if exam or treat_as:
        home = _replace_routes(home, treat_as or Modality.FUNDUS)
    fallback_uid, path = generate_uid(None), home.spool.make_temporary_path()
    try:
        if exam:
            pages = read_pages(file) if treat_as else [_read_photograph(file)]
            as_dicom(pages, exam, number).save_as(path, enforce_file_format=True)
        else:
            path.symlink_to(file.resolve())
    except UnreadableImageError as error:
        instance = create_instance(calling_ae, fallback_uid, error.reason)
        if exam and treat_as:  # Otherwise the file counts against no exam.
            header = Header(file, build_header(exam, number), has_pixels=False)
            classify_unread(instance, header, home.settings, UnreadCause.UNREADABLE)
            instance.frame_count = None if file.suffix.lower() in (".tif", ".tiff") else 1
        record_unstored_instance(home, instance)
        return fallback_uid
    return receive_file(home, path, calling_ae, fallback_uid).sop_instance_uid


def _replace_routes(home: Home, modality: Modality) -> Home:
    """Return a view of `home` whose only route treats every object as `modality`."""
    view = copy.copy(home)
    view.settings = home.settings.model_copy(update={"routes": (settings.Route(treat_as=modality.value),)})
    return view


def _read_photograph(file: Path) -> Pixels:
    """Raise `UnreadableImageError` unless `file` has one page, which is a colour fundus photograph."""
    if count_pages(file) > 1 or not is_fundus_photograph(pixels := read_image(file)):
        raise UnreadableImageError(MODALITY_REQUIRED_REASON)
    return pixels


@contextmanager
def _open_temporary_home(home: Home) -> Iterator[Home]:
    changes = {
        "database": settings.DatabaseSettings(),
        "peers": (),
        "dicomweb": (),
        "hl7": (),
        "fhir": (),
        "storage": settings.StorageSettings(min_free_megabytes=0),
        "monitoring": settings.MonitoringSettings(),
        "grouping": home.settings.grouping.model_copy(update={"quiet_seconds": 0}),
        "analysis": home.settings.analysis.model_copy(
            update={"glaucoma_window": None, "batch_size": _BATCH_SIZE}
        ),
        "backlog": settings.BacklogSettings(age_days=2**31),
    }
    with create_temporary_directory(home.directory, home.directory, "analyze-") as directory:
        temporary_home = Home(directory, home.settings.model_copy(update=changes))
        temporary_home.bundles = home.bundles
        empty_database = Database(temporary_home.database_url, home.settings.database.timeout_seconds)
        with home.database.begin_read() as session:
            empty_database.create_temporary_schema(session)
        empty_database.engine.dispose()
        engine = temporary_home.database.engine
        try:
            yield temporary_home
        finally:
            engine.dispose()


def _run_jobs(home: Home) -> None:
    """Close every exam, and run the worker until no job is queued or running."""
    while queue.close_quiet_exams(home.database, home.settings):
        pass
    worker = Worker(home)
    worker.models.load_active_models()
    while True:
        with home.database.begin_read() as session:
            counts = status.get_status(session, home.settings)["queue"]
        if not (counts["queued"] or counts["analysing"]):
            return
        if not worker.process_next_batch():
            time.sleep(0.2)
        queue.close_quiet_exams(home.database, home.settings)
