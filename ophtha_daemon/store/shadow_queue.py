"""The queue of revisions for shadow models to score."""

from collections.abc import Collection

from sqlalchemy import ColumnElement, delete, exists, insert, literal, select
from sqlalchemy.orm import Session, aliased

from ophtha_daemon.models.findings import Task
from ophtha_daemon.store import leases, registry, tables
from ophtha_daemon.store.database import acquire_lock, get_current_time
from ophtha_daemon.store.tables import Analysis, Exam, Job, Mode, RegisteredBundle, Revision, ShadowJob

_LEASE_SECONDS = 600  # Never renewed: a second process that takes over a long exam only repeats work.


def reset_queue(session: Session, task: Task) -> int:
    """Queue each spooled exam that the shadow model has not scored with its current thresholds."""
    acquire_lock(session, "intake")  # Prevents concurrent changes to revisions.
    session.execute(delete(ShadowJob).where(ShadowJob.task == task))
    bundle = registry.get_active_bundle(session, task, Mode.SHADOW)
    return _enqueue_unscored(session, bundle) if bundle else 0


def requeue_scored_exams(session: Session, bundle: RegisteredBundle) -> None:
    """Queue the exams that `bundle` scored with other thresholds. One that failed gets no new attempts."""
    acquire_lock(session, "intake")
    is_queued = exists().where(ShadowJob.revision_id == Revision.id)
    _enqueue_unscored(session, bundle, _is_scored(Analysis.bundle_id == bundle.id), ~is_queued)


def _enqueue_unscored(session: Session, bundle: RegisteredBundle, *conditions: ColumnElement[bool]) -> int:
    later = aliased(Revision)
    rows = select(Revision.id, Exam.task, literal(get_current_time(session), tables.UtcDateTime)).join(Exam)
    unscored = rows.where(
        Exam.task == bundle.task,
        Exam.id.in_(select(tables.Instance.exam_id).where(tables.Instance.file.is_not(None))),
        ~Revision.is_signed,
        ~exists().where(later.exam_id == Exam.id, later.number > Revision.number, ~later.is_signed),
        ~exists().where(Job.exam_id == Exam.id, Job.state == tables.JobState.UNRELEASED),
        ~_is_scored(Analysis.threshold_set_id == registry.get_current_thresholds(session, bundle).id),
        *conditions,
    )
    queued = insert(ShadowJob).from_select(["revision_id", "task", "available_at"], unscored)
    return len(session.scalars(queued.returning(ShadowJob.revision_id)).all())


def _is_scored(condition: ColumnElement[bool]) -> ColumnElement[bool]:
    return exists().where(Analysis.revision_id == Revision.id, Analysis.mode == Mode.SHADOW, condition)


def enqueue_revision(session: Session, revision: Revision) -> None:
    """Queue `revision`, whose job has just been released, if its task has a shadow model."""
    if registry.get_active_bundle(session, task := revision.exam.task, Mode.SHADOW):
        session.flush()
        session.add(ShadowJob(revision_id=revision.id, task=task, available_at=get_current_time(session)))


def cancel_jobs(session: Session, exam: Exam) -> None:
    revisions = select(Revision.id).where(Revision.exam_id == exam.id)
    session.execute(delete(ShadowJob).where(ShadowJob.revision_id.in_(revisions)))


def claim_job(session: Session, tasks: Collection[Task]) -> ShadowJob | None:
    """Lease the newest job of `tasks` that is due."""
    is_held = exists().where(Revision.id == ShadowJob.revision_id, tables.is_on_hold(Revision.exam_id))
    is_due = ShadowJob.task.in_(tasks), ShadowJob.available_at <= get_current_time(session), ~is_held
    newest = select(ShadowJob).where(*is_due).order_by(ShadowJob.revision_id.desc()).limit(1)
    if job := session.scalar(newest.with_for_update(skip_locked=True)):
        leases.acquire_lease(session, job, _LEASE_SECONDS)
    return job


def release_job(session: Session, job: ShadowJob) -> None:
    """Undo the claim of `job`, unless the job was reset or claimed again meanwhile."""
    query = select(ShadowJob).filter_by(revision_id=job.revision_id, attempts=job.attempts)
    if claimed := session.scalar(query.with_for_update()):
        leases.release_lease(session, claimed, count_attempt=False)


def delete_job(session: Session, job: ShadowJob) -> bool:
    """Return False if `job` was already replaced, or finished by another process."""
    removed = delete(ShadowJob).where(ShadowJob.revision_id == job.revision_id).returning(ShadowJob.task)
    return session.scalar(removed) is not None
