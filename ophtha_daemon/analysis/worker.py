"""The worker: claims jobs, renews their leases, and ensures that each job terminates."""

import errno
import logging
import os
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager

from ophtha_daemon.analysis.features import get_features
from ophtha_daemon.analysis.model_service import LoadedModel, ModelService
from ophtha_daemon.analysis.prefetch import FeaturePrefetcher
from ophtha_daemon.analysis.revision import process_revision
from ophtha_daemon.analysis.shadow import ShadowProcess
from ophtha_daemon.analysis.signed_revision import process_signed_revision
from ophtha_daemon.analysis.stored_images import StoredImages
from ophtha_daemon.core.backoff import compute_backoff_seconds
from ophtha_daemon.core.processes import format_exception_location, run_polling_loop
from ophtha_daemon.intake.duplicates import compare_duplicate
from ophtha_daemon.models.findings import Task
from ophtha_daemon.models.task_registry import TASK_SPECS
from ophtha_daemon.reports.pdf.text_layout import load_fonts
from ophtha_daemon.store import queue, revisions
from ophtha_daemon.store.database import OUTAGE_ERRORS, StoreError
from ophtha_daemon.store.home import Home
from ophtha_daemon.store.tables import Job

log = logging.getLogger(__name__)

_FAILURE_REASON = "the analysis failed each time that it was tried"
_FAILURE_REPORT_ATTEMPTS = 2
_GPU_BATCH_SIZE = 8
_MAX_BACKOFF_SECONDS = 32


class Worker:
    def __init__(self, home: Home) -> None:
        self._home, self._database, self._settings = home, home.database, home.settings.analysis
        self.models = ModelService(home)
        self._prefetcher = FeaturePrefetcher(home)
        self._failed: list[tuple[Job, Exception]] = []

    def run(self, stop: threading.Event) -> None:
        load_fonts()
        with closing(ShadowProcess(self._home)) as shadow:

            def run_step() -> bool:
                shadow.ensure_running()
                return self.process_next_batch()

            run_polling_loop(run_step, stop)

    def process_next_batch(self) -> bool:
        """Run the highest-priority jobs or prefetch features. Return False if no work is due."""
        self._requeue_failed_jobs()
        models = self.models.refresh_models()
        prefetch_batch = self._prefetcher.find_next_batch(models)
        if jobs := self._claim_jobs(models, only_urgent=prefetch_batch is not None):
            with self._renew_leases(jobs):
                self._run_jobs(jobs, models)
        elif prefetch_batch:
            self._prefetcher.mark_attempted(prefetch_batch)
            with self._renew_leases([]):
                self._prefetch_features(models[prefetch_batch.task], prefetch_batch.instance_ids)
        return bool(jobs or prefetch_batch)

    def _claim_jobs(self, models: dict[Task, LoadedModel], *, only_urgent: bool) -> list[Job]:
        lease_seconds = self._settings.lease_seconds
        with self._database.begin_write() as session:
            job = queue.claim_job(session, list(models), lease_seconds, only_urgent=only_urgent)
            if not (job and job.task) or TASK_SPECS[job.task].has_frame_sequences:  # Those fill a batch.
                return [job] if job else []
            count = self._settings.batch_size or (1 if models[job.task].device == "cpu" else _GPU_BATCH_SIZE)
            return [job, *queue.claim_similar_jobs(session, job, count - 1, lease_seconds)]

    def _run_jobs(self, jobs: list[Job], models: dict[Task, LoadedModel]) -> None:
        if len(jobs) > 1 and (task := jobs[0].task):
            instance_ids = [image_id for job in jobs if job.revision for image_id in job.revision.image_ids]
            self._prefetch_features(models[task], instance_ids)
        for job in jobs:
            excess = job.attempts - job.uncounted_attempts - self._settings.max_attempts
            log_fields = {"job": job.id, "exam": job.exam_id}
            try:
                if excess > _FAILURE_REPORT_ATTEMPTS:
                    with self._database.begin_write() as session:
                        if claimed := queue.lock_claimed_job(session, job):
                            queue.mark_job_failed(session, claimed)
                    log.error("job %d failed, and so did its failure report", job.id, extra=log_fields)
                elif job.revision_id is None:
                    compare_duplicate(self._home, job, may_decode=excess <= 0)
                elif job.task is None:
                    process_signed_revision(self._home, job, self.models, may_decode=excess <= 0)
                else:
                    failure = _FAILURE_REASON if excess > 0 else None
                    process_revision(self._home, job, models[job.task], failure)
            except Exception as error:
                values = job.id, job.exam_id, job.attempts, format_exception_location(error)
                log.error("job %d (exam %s), attempt %d: %s", *values, extra=log_fields)
                self._failed.append((job, error))
        self._requeue_failed_jobs()

    def _prefetch_features(self, model: LoadedModel, instance_ids: Sequence[int]) -> None:
        """Store features for `instance_ids`. Errors are only logged: each exam's job repeats the work."""
        try:
            with self._database.begin_read() as session:
                instances = [row for row in revisions.list_instances(session, instance_ids) if row.exam_id]
            images = StoredImages(self._home, instances, group_by_exam=True)
            get_features(self._database, model, images, images.sources)
        except Exception as error:
            log.warning("feature prefetch failed: %s", format_exception_location(error))

    def _requeue_failed_jobs(self) -> None:
        """If the database is unavailable this raises too, and is repeated before any other work."""
        for job, error in self._failed:
            with self._database.begin_write() as session:
                if claimed := queue.lock_claimed_job(session, job):
                    location = format_exception_location(error)
                    delay = compute_backoff_seconds(job.attempts, _MAX_BACKOFF_SECONDS)
                    queue.retry_job(session, claimed, location, delay, count_attempt=not _is_outage(error))
        if any(type(error).__name__ == "AcceleratorError" for _, error in self._failed):
            log.error("the GPU context is corrupted and would fail every later job; exiting")
            os._exit(1)
        self._failed.clear()

    @contextmanager
    def _renew_leases(self, jobs: Sequence[Job]) -> Iterator[None]:
        """Renew the leases of `jobs` during the block, and exit after `analysis.deadline_seconds`."""
        done = threading.Event()
        deadline = time.monotonic() + self._settings.deadline_seconds

        def run_renewals() -> None:
            while not done.wait(self._settings.lease_seconds / 3):
                if time.monotonic() > deadline:
                    # A thread stuck in native code cannot be stopped. The supervisor starts a new worker.
                    log.error("jobs %s exceeded analysis.deadline_seconds", [job.id for job in jobs])
                    os._exit(1)
                try:
                    for job in jobs:
                        with self._database.begin_write() as session:
                            queue.renew_lease(session, job, self._settings.lease_seconds)
                except StoreError as error:
                    log.warning("lease renewal failed: %s", format_exception_location(error))

        renewer = threading.Thread(target=run_renewals, daemon=True)
        renewer.start()
        try:
            yield
        finally:
            done.set()
            renewer.join()


def _is_outage(error: BaseException | None) -> bool:
    """Return whether `error` comes from the database or the disk, and so must not count as an attempt."""
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.ESTALE):
        return True
    # pydicom wraps a failed write.
    return isinstance(error, OUTAGE_ERRORS) or (error is not None and _is_outage(error.__cause__))
