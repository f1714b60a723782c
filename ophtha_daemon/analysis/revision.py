"""The path of one revision, from its job to a stored result and its outbox rows."""

import logging
import time
from collections.abc import Callable
from contextlib import ExitStack

from ophtha_daemon.analysis import eye_analysis, priors
from ophtha_daemon.analysis.model_service import LoadedModel
from ophtha_daemon.analysis.patient_history import PatientHistory
from ophtha_daemon.analysis.report_assembly import ReportDraft, assemble_report
from ophtha_daemon.analysis.revision_context import load_context
from ophtha_daemon.analysis.stored_images import StoredImages
from ophtha_daemon.reports.objects import build_objects
from ophtha_daemon.store import alerts, audit, leases, outbox, queue, registry, revisions, visits
from ophtha_daemon.store.database import Session, acquire_lock
from ophtha_daemon.store.home import Home
from ophtha_daemon.store.tables import Job, Mode

log = logging.getLogger(__name__)


def process_revision(home: Home, job: Job, model: LoadedModel, failure: str | None = None) -> None:
    """Analyse the revision of `job` and queue its reports. With `failure`, report it as not analysed."""
    started = time.monotonic()
    if (context := load_context(home, job, model.registered)) is None:
        return
    revision, thresholds = context.revision, context.thresholds
    if context.has_result and not all(home.spool.has_file(row.file) for row in context.instances):
        _mark_incomplete(home, job)
        return
    images = StoredImages(home, context.instances)
    eyes = [] if failure else eye_analysis.analyse_eyes(home.database, model, thresholds, revision, images)
    analysis = eye_analysis.build_analysis(eyes, model, thresholds, revision, Mode.ACTIVE)
    analysis.failure = failure
    draft = assemble_report(
        home,
        context,
        analysis,
        images,
        model.manifest.model_warnings,
        lambda index, result: model.model.render_illustrations(eyes[index].images, result.finding),
    )
    seconds = {"queue": context.queue_seconds, "analysis": time.monotonic() - started}

    def store_result(session: Session, claimed: Job) -> None:
        seconds["reports"] = time.monotonic() - started - seconds["analysis"]
        revisions.store_analysis(session, analysis, [(eye.result, eye.devices) for eye in eyes])
        (queue.mark_job_failed if failure else queue.delete_job)(session, claimed)
        audit.record_report(session, analysis, seconds)
        alerts.raise_result_alert(session, home.settings, job, analysis, draft.contradicted_sign_off)

    if publish_report(home, job, draft, job.priority, store_result):
        status = audit.NOT_ANALYSED if failure else "analysed"
        log.info("exam %s revision %d %s", job.exam_id, revision.number, status, extra={"exam": job.exam_id})


def publish_report(
    home: Home, job: Job, draft: ReportDraft, priority: int, store_result: Callable[[Session, Job], None]
) -> bool:
    """Spool the objects of `draft`, then commit their outbox rows together with `store_result`.

    `store_result` inserts `draft.analysis` and ends the locked job. Return False if `draft` is outdated.
    """
    analysis, report = draft.analysis, draft.report
    with ExitStack() as file_cleanup:
        for dataset in build_objects(report):
            analysis.objects.append(outbox.save_report(home.spool, dataset))
            file_cleanup.callback(home.spool.delete_files, [analysis.objects[-1].file])
        with home.database.begin_write() as session:
            acquire_lock(session, "intake")  # The patient's other visits must not change until the commit.
            if (claimed := _lock_valid_job(session, job, draft)) is None:
                return False
            store_result(session, claimed)
            visits.add_references(session, analysis, report.results, report.priors)
            priors.reopen_latest_visit(session, draft.visit.exam_id)
            outbox.enqueue_deliveries(session, analysis, home.settings.destination_names, priority)
            file_cleanup.pop_all()  # Before the commit, which may succeed even if its response is lost.
    outbox.create_notifier(home.spool).notify_waiters()
    return True


def _mark_incomplete(home: Home, job: Job) -> None:
    """A report on the remaining files could hide a finding, so the previous report stays in effect."""
    with home.database.begin_write() as session:
        if claimed := queue.lock_claimed_job(session, job):
            queue.mark_job_incomplete(session, claimed)
            log.warning("exam %s is incomplete: %s", job.exam_id, claimed.error, extra={"exam": job.exam_id})


def _lock_valid_job(session: Session, job: Job, draft: ReportDraft) -> Job | None:
    """Lock `job` if `draft` may still be sent. Otherwise delete or release it, and return None."""
    claimed = queue.lock_claimed_job(session, job)
    if claimed is None or (revision := claimed.revision) is None:
        return None
    outcomes = [result.finding.outcome for result in draft.report.results]
    is_clear = {outcome.is_healthy for outcome in outcomes if outcome.is_definite} == {True}
    # The exam changed during the analysis, and its next revision replaces this one. A sign-off, or a result
    # that shows disease, is reported without waiting for it, unless a user has removed one of its inputs.
    is_superseded = revision.exam.changed_at and is_clear and not revision.is_signed
    if is_superseded or revisions.has_removed_instances(session, revision):
        queue.delete_job(session, claimed)
    elif (
        revision.number != draft.report.revision  # A signed revision was inserted before it.
        or not (revision.is_signed or registry.is_active(session, draft.bundle))
        or _has_outdated_priors(session, draft)
    ):
        leases.release_lease(session, claimed, count_attempt=False)
    else:
        return claimed
    return None


def _has_outdated_priors(session: Session, draft: ReportDraft) -> bool:
    """Return whether an earlier visit was reported, signed, held or withdrawn while `draft` was rendered."""
    history = PatientHistory(session, [draft.visit.exam_id])
    return draft.report.priors != priors.list_priors(history, draft.visit)
