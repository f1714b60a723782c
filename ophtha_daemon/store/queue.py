"""Closing exams into revisions, and the state transitions of their jobs."""

import datetime
from collections.abc import Collection, Sequence
from functools import cache

from sqlalchemy import ColumnElement, Select, bindparam, exists, false, func, select, update
from sqlalchemy.orm import Session, aliased, selectinload

from ophtha_daemon.core.processes import ExitReason
from ophtha_daemon.core.settings import BacklogSettings, Settings
from ophtha_daemon.models.findings import Task
from ophtha_daemon.models.task_registry import TASK_SPECS, URGENT_TASKS
from ophtha_daemon.store import eye_results, leases, shadow_queue
from ophtha_daemon.store.database import Database, acquire_lock, get_current_time, is_among, record_event
from ophtha_daemon.store.missing_objects import list_missing_objects
from ophtha_daemon.store.patients import STUDY_KEY_PREFIX
from ophtha_daemon.store.tables import Exam, Instance, Job, JobState, Revision, is_on_hold

_COMPARISON_PRIORITY = 0  # A comparison may put an exam on hold, so it precedes every analysis.
_SIGN_OFF_PRIORITY = 0  # The exam's next analysis waits for it, and may be urgent.
_MAX_URGENT_PRIORITY = max(TASK_SPECS[task].queue_priority for task in URGENT_TASKS)
OLD_EXAM_PENALTY = 10
# A user-space OOM killer is indistinguishable from an operator's SIGKILL, and its job must still terminate.
_MAX_UNCOUNTED_ATTEMPTS = 10


def close_quiet_exams(database: Database, settings: Settings, deferred_ids: Collection[int] = ()) -> int:
    """Add a revision to each exam that is unchanged for `grouping.quiet_seconds`. Return their count."""
    # A duplicate that awaits comparison may repair an instance of the exam, or put the exam on hold.
    copy = aliased(Instance)
    comparing_ids = (
        select(Instance.exam_id)
        .join(copy, copy.sop_instance_uid == Instance.sop_instance_uid)
        .join(Job, Job.image_id == copy.id)
        .where(Job.state == JobState.QUEUED, Job.task.is_(None), Instance.exam_id.is_not(None))
    )
    with database.begin_read() as session:
        is_due = (
            Exam.changed_at <= leases.get_time_after(session, -settings.grouping.quiet_seconds),
            ~is_on_hold(Exam.id),
            Exam.id.not_in(comparing_ids),
            ~is_among(Exam.id, deferred_ids),
        )
        urgent_first = Exam.task.not_in(URGENT_TASKS), Exam.date.desc(), Exam.id
        due = session.scalars(select(Exam.id).where(*is_due).order_by(*urgent_first).limit(500)).all()
    for exam_id in due:
        with database.begin_write() as session:
            acquire_lock(session, "intake")  # For an exact count of old exams.
            if exam := session.scalar(select(Exam).where(Exam.id == exam_id, *is_due).with_for_update()):
                add_revision(session, exam, settings.backlog)
    return len(due)


def add_revision(
    session: Session, exam: Exam, backlog: BacklogSettings, *, is_requested: bool = False
) -> None:
    """Freeze a locked exam's instances as a queued revision, replacing one that was never reported."""
    is_unreleased = any(job.state is JobState.UNRELEASED for old in exam.revisions for job in old.jobs)
    if _find_pending_analysis(exam):
        is_requested |= exam.revisions.pop().is_requested
    _reset_failed_jobs(session, exam)
    shadow_queue.cancel_jobs(session, exam)
    exam.changed_at = None
    if image_ids := sorted(session.scalars(select(Instance.id).where(Instance.exam_id == exam.id))):
        current_time, priority = get_current_time(session), TASK_SPECS[exam.task].queue_priority
        job = Job(task=exam.task, exam_id=exam.id, priority=priority, available_at=current_time)
        if exam.date and exam.date < get_backlog_cutoff(current_time, backlog):
            job.priority += OLD_EXAM_PENALTY
            if is_unreleased and not is_requested:
                job.state = JobState.UNRELEASED
            elif not (is_requested or exam.revisions or exam.backlog_admitted_at):
                _apply_daily_limit(session, exam, job, backlog)
        revision = Revision(
            number=len(exam.revisions) + 1,
            image_ids=image_ids,
            missing_objects=list_missing_objects(session, exam),
            is_requested=is_requested,
            created_at=current_time,
            jobs=[job],
        )
        exam.revisions.append(revision)
        if job.state is not JobState.UNRELEASED:
            shadow_queue.enqueue_revision(session, revision)
    eye_results.update_worklist_fields(session, exam)


def add_signed_revision(session: Session, exam: Exam) -> Revision:
    """Queue a revision of a locked exam that repeats its latest report. It precedes a pending analysis."""
    reported = next(revision for revision in reversed(exam.revisions) if revision.reported_analysis)
    current_time, number = get_current_time(session), len(exam.revisions) + 1
    if pending := _find_pending_analysis(exam):
        number, pending.number = pending.number, number
    _reset_failed_jobs(session, exam)
    revision = Revision(
        number=number,
        image_ids=reported.image_ids,
        missing_objects=reported.missing_objects,
        is_requested=False,
        is_signed=True,
        created_at=current_time,
        jobs=[Job(exam_id=exam.id, priority=_SIGN_OFF_PRIORITY, available_at=current_time)],
    )
    exam.revisions.insert(number - 1, revision)
    session.flush()
    update_held_flags(session, [exam.id])
    return revision


def is_behind_signed_revision(revision: Revision) -> bool:
    """Return whether a signed revision before `revision` is still queued."""
    signed = (row for row in revision.exam.revisions if row.is_signed and row.number < revision.number)
    return any(job.state is JobState.QUEUED for row in signed for job in row.jobs)


def _reset_failed_jobs(session: Session, exam: Exam) -> None:
    """Call before adding a revision, which supersedes failed jobs. A failed sign-off is queued again.

    One that a later report has overtaken is not, since it would then hide that report.
    """
    reported_number = max((row.number for row in exam.revisions if row.reported_analysis), default=0)
    for revision in exam.revisions:
        if revision.number <= reported_number:
            revision.jobs.clear()
        for job in revision.jobs if revision.is_signed else ():
            if job.state is JobState.FAILED:
                job.state, job.available_at = JobState.QUEUED, get_current_time(session)
                job.attempts = job.uncounted_attempts = 0
    session.flush()


def _find_pending_analysis(exam: Exam) -> Revision | None:
    """Return the last revision if it awaits a model. A signed revision is never replaced."""
    last = exam.revisions[-1] if exam.revisions else None
    return last if last and not (last.is_signed or last.reported_analysis) else None


def get_backlog_cutoff(current_time: datetime.datetime, backlog: BacklogSettings) -> datetime.date:
    """Return the earliest acquisition date of a current exam. Exams before it are old."""
    today = current_time.astimezone().date()
    return datetime.date.fromordinal(max(1, today.toordinal() - backlog.age_days))


def is_current(session: Session, table: type[Exam | Instance], settings: Settings) -> ColumnElement[bool]:
    """The condition that a row of `table` is not old. A row without a date is current."""
    cutoff = get_backlog_cutoff(get_current_time(session), settings.backlog)
    return func.coalesce(table.date, cutoff) >= cutoff


def _apply_daily_limit(session: Session, exam: Exam, job: Job, backlog: BacklogSettings) -> None:
    midnight = job.available_at.astimezone().replace(hour=0, minute=0, second=0, microsecond=0)
    admitted = session.execute(select(func.count()).where(Exam.backlog_admitted_at >= midnight)).scalar_one()
    if admitted < backlog.daily_limit:
        exam.backlog_admitted_at = job.available_at
    else:
        job.state = JobState.UNRELEASED


def release_old_exams(session: Session, count: int | None) -> int:
    """Queue up to `count` unreleased exams, the most recent first. Return their count."""
    acquire_lock(session, "intake")
    waiting = select(Job, Exam).join(Exam).where(Job.state == JobState.UNRELEASED).order_by(Exam.date.desc())
    rows, current_time = session.execute(waiting.limit(count)).all(), get_current_time(session)
    for job, exam in rows:
        job.state, exam.backlog_admitted_at = JobState.QUEUED, current_time
        shadow_queue.enqueue_revision(session, exam.revisions[-1])
    record_event(session, "release old exams", count=len(rows))
    return len(rows)


def list_prefetch_exams(session: Session, settings: Settings, tasks: Collection[Task]) -> dict[int, Task]:
    """Return the task by ID of each open, current exam of `tasks` whose features are extracted on receipt."""
    is_open = Exam.changed_at.is_not(None), is_current(session, Exam, settings), ~is_on_hold(Exam.id)
    has_task = Exam.task.in_([task for task in tasks if TASK_SPECS[task].prefetch_on_receipt])
    return dict(sorted(session.execute(select(Exam.id, Exam.task).where(*is_open, has_task)).all()))


def list_permitted_tasks(settings: Settings) -> Sequence[Task]:
    """Return the tasks that `analysis.glaucoma_window` lets run now."""
    local_time = datetime.datetime.now().time()
    return list(Task) if settings.analysis.allows_glaucoma_at(local_time) else URGENT_TASKS


def enqueue_comparison(session: Session, instance: Instance) -> None:
    current_time = get_current_time(session)
    session.add(Job(image_id=instance.id, priority=_COMPARISON_PRIORITY, available_at=current_time))


def claim_job(
    session: Session, tasks: Collection[Task], lease_seconds: float, *, only_urgent: bool = False
) -> Job | None:
    """Lease the highest-priority job that is due, among comparisons, sign-offs and the jobs of `tasks`."""
    parameters = {"current_time": get_current_time(session)}
    # One index range per task, so the jobs of a task without a model are never scanned.
    heads = [session.scalar(_select_next_job(task), parameters) for task in (None, *tasks)]
    job = min(filter(None, heads), key=lambda head: (head.priority, head.id), default=None)
    if job is None or (only_urgent and job.priority > _MAX_URGENT_PRIORITY):
        return None
    job = _find_earliest_visit_job(session, job)
    leases.acquire_lease(session, job, lease_seconds)
    return job


def claim_similar_jobs(session: Session, job: Job, count: int, lease_seconds: float) -> Sequence[Job]:
    """Lease up to `count` jobs to batch with `job`. A job that was attempted before is never batched."""
    if job.attempts > 1 or count < 1:
        return []
    query = _select_next_job(job.task).where(Job.priority == job.priority, Job.attempts == 0)
    similar_jobs: list[Job] = []
    for _ in range(count):
        head = session.scalar(query, {"current_time": get_current_time(session)})
        if head is None or (earliest := _find_earliest_visit_job(session, head)).attempts:
            break
        leases.acquire_lease(session, earliest, lease_seconds)
        similar_jobs.append(earliest)
    return similar_jobs


def _find_earliest_visit_job(session: Session, job: Job) -> Job:
    """Return the due job of the patient's earliest visit, so that the reports of later visits can quote it.

    An urgent job does not wait for one of a lower priority.
    """
    exam = session.get(Exam, job.exam_id) if job.task else None
    if not (exam and exam.date) or STUDY_KEY_PREFIX in exam.key:
        return job
    # Only the patient ID is filtered in SQL, since any other condition could select a far larger index.
    query = (
        select(Exam.date, Job.id, Job.priority, Exam.task).join(Job).where(Exam.patient_id == exam.patient_id)
    )
    for row in sorted(row for row in session.execute(query) if row.date and row.date < exam.date):
        if row.task is exam.task and (row.task not in URGENT_TASKS or row.priority <= job.priority):
            by_id = _select_next_job(exam.task).where(Job.id == row.id)
            if previous := session.scalar(by_id, {"current_time": get_current_time(session)}):
                return previous
    return job


def is_runnable(task: Task | None) -> list[ColumnElement[bool]]:
    return [Job.state == JobState.QUEUED, Job.is_held == false(), Job.task == task, ~is_on_hold(Job.exam_id)]


@cache
def _select_next_job(task: Task | None) -> Select[Job]:
    due = select(Job).where(*is_runnable(task), Job.available_at <= bindparam("current_time"))
    first = due.order_by(Job.priority, Job.id).limit(1)
    return first.with_for_update(skip_locked=True).options(selectinload(Job.revision))


def has_running_job(session: Session) -> bool:
    is_running = exists().where(Job.lease.is_not(None), Job.available_at > get_current_time(session))
    return bool(session.scalar(select(is_running)))


def update_held_flags(session: Session, exam_ids: Collection[int]) -> None:
    """Call after adding or deleting the `HeldExam` rows of `exam_ids`."""
    session.execute(update(Job).where(Job.exam_id.in_(exam_ids)).values(is_held=is_on_hold(Job.exam_id)))


def requeue_worker_jobs(session: Session, process: str, exit_reason: ExitReason) -> None:
    """Release the jobs that the exited worker `process` had leased."""
    leased = select(Job).where(Job.lease.is_not(None), Job.lease.startswith(f"{process} ", autoescape=True))
    for job in session.scalars(leased.with_for_update()):
        job.error = f"its worker {exit_reason}"
        if exit_reason is ExitReason.STOPPED:
            leases.release_lease(session, job, count_attempt=False)
        elif exit_reason is ExitReason.KILLED and job.uncounted_attempts < _MAX_UNCOUNTED_ATTEMPTS:
            job.uncounted_attempts += 1
            leases.release_lease(session, job, count_attempt=True)
        else:
            job.lease = None  # The job may be the cause, so other jobs run first until its lease expires.


def renew_lease(session: Session, job: Job, lease_seconds: float) -> None:
    until = leases.get_time_after(session, lease_seconds)
    session.execute(update(Job).where(Job.id == job.id, Job.lease == job.lease).values(available_at=until))


def lock_claimed_job(session: Session, job: Job) -> Job | None:
    """Lock the exam and row of `job` for a transition below. Return None if `job` has lost its lease."""
    if job.exam_id:
        session.get(Exam, job.exam_id, with_for_update=True)
    return session.scalar(select(Job).where(Job.id == job.id, Job.lease == job.lease).with_for_update())


def delete_job(session: Session, job: Job) -> None:
    session.delete(job)


def retry_job(session: Session, job: Job, error: str, delay_seconds: float, *, count_attempt: bool) -> None:
    job.error = error
    leases.release_lease(session, job, count_attempt=count_attempt, retry_delay_seconds=delay_seconds)


def mark_job_incomplete(session: Session, job: Job) -> None:
    job.state = JobState.INCOMPLETE
    job.error = "earlier images have left the spool; send the study again, or reprocess it"
    leases.release_lease(session, job, count_attempt=False)


def mark_job_failed(session: Session, job: Job) -> None:
    job.state, job.lease = JobState.FAILED, None
    if job.revision:
        eye_results.update_worklist_fields(session, job.revision.exam)
