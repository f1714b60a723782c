"""Releasing the spool files of finished work, and resuming jobs whose files are back."""

from collections.abc import Iterator, Sequence
from datetime import datetime, timedelta
from itertools import batched

from sqlalchemy import ColumnElement, delete, exists, func, select, update
from sqlalchemy.orm import Session

from ophtha_daemon.store import audit, tables
from ophtha_daemon.store.database import acquire_lock, get_current_time, record_event
from ophtha_daemon.store.home import Home
from ophtha_daemon.store.tables import Delivery, Exam, Instance, InstanceState, Job, JobState, ReportObject

_PAGE_SIZE = 500
_IS_INCOMPLETE = Job.state == JobState.INCOMPLETE


def find_protected_cutoff(session: Session, protected_bytes: int) -> datetime | None:
    """Return the latest receipt time outside the newest `protected_bytes` of files, if there is one."""
    query = select(Instance.received_at, Instance.size).where(Instance.file.is_not(None))
    for received_at, size in session.execute(query.order_by(Instance.received_at.desc())):
        if protected_bytes <= 0:
            return received_at
        protected_bytes -= size
    return None


def release_finished(home: Home, received_by: datetime, delivered_by: datetime) -> Iterator[list[str]]:
    """Release skipped instances, then exams, oldest first. Yield the file names after each short commit."""
    is_expired = Instance.file.is_not(None), Instance.received_at <= received_by
    # NOT IN: with `=`, the query planner would scan every instance that was ever skipped.
    is_skipped = Instance.state.not_in([state for state in InstanceState if state != InstanceState.SKIPPED])
    skipped = select(Instance.id).where(*is_expired, is_skipped).order_by(Instance.received_at)
    while True:
        with home.database.begin_read() as session:
            if not (instance_ids := session.scalars(skipped.limit(_PAGE_SIZE)).all()):
                break
        with home.database.begin_write() as session:
            acquire_lock(session, "intake")  # A new route may be assigning one of them to an exam.
            files = _release_files(session, Instance, Instance.id.in_(instance_ids) & is_skipped)
            record_event(session, "remove files", {"files": len(files)}, author=audit.DAEMON)
        yield files
    with home.database.begin_read() as session:
        query = select(Instance.exam_id).where(*is_expired).order_by(Instance.received_at)
        exam_ids = dict.fromkeys(filter(None, session.scalars(query)))
    is_finished = _build_finished_conditions(received_by, delivered_by)
    for page in batched(exam_ids, _PAGE_SIZE, strict=False):
        with home.database.begin_read() as session:
            finished_ids = set(session.scalars(select(Exam.id).where(Exam.id.in_(page), *is_finished)))
        for exam_id in filter(finished_ids.__contains__, page):
            with home.database.begin_write() as session:
                files = _release_exam(session, exam_id, is_finished)
            yield files


def _build_finished_conditions(received_by: datetime, delivered_by: datetime) -> list[ColumnElement[bool]]:
    """The last revision was delivered by `delivered_by`, and the exam has no job, hold or review."""
    of_exam, revision, state = Delivery.exam_id == Exam.id, tables.Revision, tables.DeliveryState
    last = select(func.max(revision.number)).where(revision.exam_id == Exam.id).correlate(Exam)
    is_last_revision = Delivery.revision == last.scalar_subquery()
    is_pending = Delivery.state.not_in([state.DELIVERED, state.WITHDRAWN])  # NOT IN selects the exam index.
    return [
        Exam.changed_at.is_(None),
        ~exists().where(Instance.exam_id == Exam.id, Instance.received_at > received_by),
        *(~exists().where(table.exam_id == Exam.id) for table in (Job, tables.HeldExam, tables.Review)),
        ~exists().where(of_exam, is_pending | (Delivery.delivered_at > delivered_by)),
        exists().where(of_exam, Delivery.delivered_at.is_not(None), is_last_revision),
    ]


def _release_exam(session: Session, exam_id: int, is_finished: list[ColumnElement[bool]]) -> list[str]:
    acquire_lock(session, "intake")
    session.get(Exam, exam_id, with_for_update=True)
    if not session.scalar(select(Exam.id).where(Exam.id == exam_id, *is_finished)):
        return []
    analysis_ids = select(tables.Analysis.id).join(tables.Revision).filter_by(exam_id=exam_id)
    files = _release_files(session, Instance, Instance.exam_id == exam_id)
    files += _release_files(session, ReportObject, ReportObject.analysis_id.in_(analysis_ids))
    instance_ids = select(Instance.id).filter_by(exam_id=exam_id)
    session.execute(delete(tables.StoredFeatures).where(tables.StoredFeatures.image_id.in_(instance_ids)))
    if files:
        record_event(session, "remove files", {"files": len(files)}, author=audit.DAEMON, exam=exam_id)
    return files


def _release_files(session: Session, table: type[Instance | ReportObject], where: ColumnElement) -> list[str]:
    files = [file for file in session.scalars(select(table.file).where(where)) if file]
    session.execute(update(table).where(where).values(file=None))
    return files


def delete_unreferenced_files(home: Home, names: Sequence[str]) -> int:
    """Delete the spool files among `names` that no row references. Return their count."""
    count = 0
    for page in batched(names, _PAGE_SIZE, strict=False):
        with home.database.begin_read() as session:
            candidates = _filter_unreferenced(session, set(page))
        if candidates:
            with home.database.begin_write() as session:
                acquire_lock(session, "intake")  # Receipt checks under this lock that its file still exists.
                home.spool.delete_files(orphans := _filter_unreferenced(session, candidates))
            count += len(orphans)
    return count


def _filter_unreferenced(session: Session, names: set[str]) -> set[str]:
    for column in (Instance.file, ReportObject.file):
        names = names - set(session.scalars(select(column).where(column.is_not(None), column.in_(names))))
    return names


def claim_incomplete_job(session: Session, retry_delay: timedelta) -> Job | None:
    """Return the oldest due job that lacks files, and postpone it by `retry_delay`."""
    query = select(Job).where(_IS_INCOMPLETE, Job.available_at <= get_current_time(session))
    if job := session.scalar(query.order_by(Job.available_at).limit(1).with_for_update(skip_locked=True)):
        job.available_at = get_current_time(session) + retry_delay
    return job


def list_restored_jobs(session: Session) -> Sequence[Job]:
    """Return the incomplete jobs in whose exams every instance references a file again."""
    has_gap = exists().where(Instance.exam_id == Job.exam_id, Instance.file.is_(None))
    return session.scalars(select(Job).where(_IS_INCOMPLETE, ~has_gap)).all()


def requeue_incomplete_jobs(session: Session, job_ids: Sequence[int]) -> None:
    statement = update(Job).where(_IS_INCOMPLETE, Job.id.in_(job_ids))
    session.execute(statement.values(state=JobState.QUEUED, available_at=get_current_time(session), error=""))
