"""The retry limit for report objects that a destination rejects or never commits to.

Rejections are counted in the audit trail, because `Delivery.attempts` also counts failed connections.
"""

import datetime

from sqlalchemy import ColumnElement, exists, func, select, update
from sqlalchemy.orm import Session

from ophtha_daemon.core.settings import DeliverySettings
from ophtha_daemon.store import audit, leases
from ophtha_daemon.store.database import get_current_time, record_event
from ophtha_daemon.store.tables import Delivery, DeliveryState, Event

MAX_REJECTIONS = 20
MAX_PROMPT_REJECTIONS = 10
"""After more rejections than this, the retry interval doubles beyond `delivery.longest_backoff_seconds`."""

_ACTION = "report rejected"
_NEVER = datetime.datetime(9000, 1, 1, tzinfo=datetime.UTC)
_IS_PENDING = Delivery.state == DeliveryState.PENDING
IS_STOPPED = Delivery.available_at == _NEVER


def record_rejection(
    session: Session, delivery: Delivery, reason: str, retry: DeliverySettings, min_seconds: float = 0
) -> None:
    """Schedule the next attempt, or none after `MAX_REJECTIONS`. The delivery stays pending either way."""
    is_this_delivery = Delivery.id == delivery.id
    count = 1 + (session.scalar(select(func.count()).where(is_this_delivery, _match_events())) or 0)
    details = {"delivery": delivery.id, "destination": delivery.destination, "count": count}
    record_event(session, _ACTION, details, author=audit.DAEMON, exam=delivery.exam_id)
    seconds = retry.compute_backoff(delivery.attempts)
    if count > MAX_PROMPT_REJECTIONS:
        seconds = retry.max_backoff_seconds * 2 ** (min(count, MAX_REJECTIONS) - MAX_PROMPT_REJECTIONS)
        schedule = "stopped" if count >= MAX_REJECTIONS else "slowed"
        reason += f"; retries {schedule} after {count} rejections, so run `ophtha resend` once that is fixed"
    due_at = _NEVER if count >= MAX_REJECTIONS else leases.get_time_after(session, max(seconds, min_seconds))
    row = update(Delivery).where(is_this_delivery, _IS_PENDING)
    session.execute(row.values(available_at=due_at, error=reason, failed_at=get_current_time(session)))


def is_deferred() -> ColumnElement[bool]:
    """The condition that a delivery's retries have been slowed or stopped."""
    return exists().where(_match_events(), Event.details["count"].as_integer() > MAX_PROMPT_REJECTIONS)


def resume_deliveries(session: Session, *, exam_id: int | None = None) -> int:
    """Make deferred deliveries due now, only those of `exam_id` if it is given. Return their count."""
    rows = update(Delivery).where(_IS_PENDING, is_deferred()).returning(Delivery.id)
    if exam_id is not None:
        rows = rows.where(Delivery.exam_id == exam_id)
    return len(session.scalars(rows.values(available_at=get_current_time(session))).all())


def _match_events() -> ColumnElement[bool]:
    is_same_delivery = Event.details["delivery"].as_integer() == Delivery.id
    return (Event.exam_id == Delivery.exam_id) & (Event.action == _ACTION) & is_same_delivery
