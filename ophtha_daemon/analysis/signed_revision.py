"""The revision of a sign-off. It repeats the analysis that the signer saw, and runs no inference."""

import logging
from collections.abc import Sequence
from functools import cache, partial

from ophtha_daemon.analysis.model_service import ModelService
from ophtha_daemon.analysis.report_assembly import assemble_report
from ophtha_daemon.analysis.revision import publish_report
from ophtha_daemon.analysis.revision_context import RevisionContext, load_context
from ophtha_daemon.analysis.stored_images import StoredImages
from ophtha_daemon.core.results import EyeResult
from ophtha_daemon.models.bundle import read_manifest
from ophtha_daemon.models.errors import OphthaError
from ophtha_daemon.models.task_registry import TASK_SPECS
from ophtha_daemon.models.tasks import Illustration
from ophtha_daemon.reports.study import restore_study_attributes
from ophtha_daemon.store import audit, queue, registry, revisions, visits
from ophtha_daemon.store.database import Session, record_event
from ophtha_daemon.store.home import Home
from ophtha_daemon.store.tables import Job

log = logging.getLogger(__name__)

_UNKNOWN_WARNINGS = "the model's files cannot be read, so only the previous report lists its limits"


def process_signed_revision(home: Home, job: Job, models: ModelService, *, may_decode: bool) -> None:
    """Queue the reports of the signed revision of `job`. They have illustrations only if `may_decode`."""
    if (context := load_context(home, job)) is None:
        return
    revision, exam = context.revision, context.revision.exam
    with home.database.begin_read() as session:
        analysis = revisions.copy_previous_analysis(session, revision)
    images = StoredImages(home, context.instances)
    lost_files = [file for file in images.decoders if not file.header.has_pixels]
    for file in lost_files:
        file.header.dataset.Manufacturer = images.decoders[file].instance.device[:64]
        restore_study_attributes(file.header.dataset, analysis.study_attributes or {})
    load_model = cache(partial(models.load_for_illustrations, context.bundle))

    def render_illustrations(_index: int, result: EyeResult) -> Sequence[Illustration]:
        if lost_files or not (may_decode and (model := load_model())):
            return []
        inputs = {source.references: source.image for source in images.sources}
        if not all(references in inputs for references in result.sources):  # A later release regrouped them.
            return []
        return model.render_illustrations([inputs[item] for item in result.sources], result.finding)

    draft = assemble_report(
        home, context, analysis, images, _read_warnings(home, context), render_illustrations
    )
    priority = TASK_SPECS[exam.task].queue_priority  # A sign-off is never part of the backlog.

    def store_result(session: Session, claimed: Job) -> None:
        revisions.store_signed_analysis(session, analysis, priority)
        visits.withdraw_measurements(session, analysis.revision.exam, context.rejected_uids)
        queue.delete_job(session, claimed)
        record_event(session, "report sign-off", author=audit.DAEMON, exam=exam.id, revision=revision.number)

    if publish_report(home, job, draft, priority, store_result):
        log.info("exam %s revision %d signed", exam.id, revision.number, extra={"exam": exam.id})


def _read_warnings(home: Home, context: RevisionContext) -> Sequence[str]:
    try:
        return read_manifest(registry.get_bundle_directory(home, context.bundle)).model_warnings
    except OphthaError:
        return [_UNKNOWN_WARNINGS]
