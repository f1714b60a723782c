"""Aggregate queries for `ophtha status`, `ophtha doctor` and the metrics."""

import datetime
from collections.abc import Collection, Iterable
from typing import NamedTuple

from sqlalchemy import ColumnElement, exists, func, select
from sqlalchemy.orm import Session

from ophtha_daemon.models.findings import Task
from ophtha_daemon.store import queue, tables
from ophtha_daemon.store.database import get_current_time
from ophtha_daemon.store.rejections import IS_STOPPED
from ophtha_daemon.store.tables import Alert, Analysis, Delivery, Event, Job, JobState

# A delivery on hold is not retried, so its error would outlast the cause.
_HAS_FAILED = (Delivery.error != "") & ~tables.is_on_hold(Delivery.exam_id)


class PendingDeliveries(NamedTuple):
    total_count: int = 0
    failed_count: int = 0
    stopped_count: int = 0
    """Those that reached the retry limit."""
    oldest_created_at: datetime.datetime | None = None


def count_queue_states(session: Session, inactive_tasks: Collection[Task]) -> dict[str, int]:
    """Return the exam count in each queue state, and the number of open holds."""

    def count_rows(*conditions: ColumnElement[bool]) -> int:
        return session.execute(select(func.count()).where(*conditions)).scalar_one()

    is_queued = (Job.state == JobState.QUEUED) & ~exists().where(tables.HeldExam.exam_id == Job.exam_id)
    waiting = count_rows(is_queued, Job.task.in_(inactive_tasks))
    running = count_rows(is_queued, Job.lease.is_not(None), Job.available_at > get_current_time(session))
    return {
        "receiving": count_rows(tables.Exam.changed_at.is_not(None)),
        "waiting": waiting,
        "queued": count_rows(is_queued) - waiting - running,
        "analysing": running,
        "unreleased": count_rows(Job.state == JobState.UNRELEASED),
        "incomplete": count_rows(Job.state == JobState.INCOMPLETE),
        "failed": count_rows(Job.state == JobState.FAILED),
        "holds": count_rows(tables.Hold.open_key.is_not(None)),
    }


def get_oldest_queued_time(session: Session, task: Task) -> datetime.datetime | None:
    """Return the creation time of the oldest runnable revision, excluding backlog exams."""
    query = select(func.min(tables.Revision.created_at)).join(Job)
    return session.scalar(query.where(Job.priority < queue.OLD_EXAM_PENALTY, *queue.is_runnable(task)))


def summarise_outbox(session: Session, destinations: Iterable[str]) -> dict[str, PendingDeliveries]:
    """Return an entry for each of `destinations`, then for any other with pending deliveries."""
    counts = func.count(), func.count().filter(_HAS_FAILED), func.count().filter(IS_STOPPED)
    rows = session.execute(
        select(Delivery.destination, *counts, func.min(Analysis.created_at))
        .join(Delivery.object)
        .join(Analysis, Analysis.id == tables.ReportObject.analysis_id)
        .where(Delivery.state == tables.DeliveryState.PENDING)
        .group_by(Delivery.destination)
    )
    pending = {row.destination: PendingDeliveries._make(row[1:]) for row in rows}
    return dict.fromkeys(destinations, PendingDeliveries()) | pending


def get_last_contact(session: Session, destination: str) -> tables.DestinationStatus | None:
    return session.get(tables.DestinationStatus, destination)


def get_latest_delivery_error(session: Session, destination: str) -> str:
    query = select(Delivery.error).filter_by(state=tables.DeliveryState.PENDING, destination=destination)
    latest_first = Delivery.failed_at.desc().nulls_last(), Delivery.id.desc()
    return session.scalar(query.where(_HAS_FAILED).order_by(*latest_first).limit(1)) or ""


def count_failing_alerts(session: Session) -> int:
    return session.scalar(select(func.count()).where(Alert.due_at.is_not(None), Alert.attempts > 1)) or 0


def iter_events_since(session: Session, since: datetime.datetime) -> Iterable[Event]:
    return session.scalars(select(Event).where(Event.created_at >= since))
