"""Routine events of the audit trail. The metrics are derived from them."""

import datetime

from sqlalchemy import select
from sqlalchemy.orm import Session

from ophtha_daemon.store.database import get_current_time, record_event
from ophtha_daemon.store.record_tables import QUEUED_AT
from ophtha_daemon.store.tables import Analysis, Delivery, Event, Instance, ReportObject

RECEIVE, REPORT, DELIVER = "receive", "report", "deliver"
REJECT_SENDER = "refuse sender"
DAEMON = "daemon"
NOT_ANALYSED = "not analysed"

_MAX_REJECTIONS_PER_HOUR = 20


def record_receipt(
    session: Session, instance: Instance, calling_ae: str, receipt_status: str, seconds: float
) -> None:
    session.flush()
    details = {"image": instance.id, "fate": receipt_status, "seconds": {"receipt": round(seconds, 3)}}
    record_event(session, RECEIVE, details, author=calling_ae or DAEMON, exam=instance.exam_id)


def record_rejected_sender(session: Session, title: str, address: str, called: str) -> None:
    """Record a sender at most hourly, and few senders, so that an unknown peer cannot fill the database."""
    recorded = list_rejected_senders(session, get_current_time(session) - datetime.timedelta(hours=1))
    if (title, address, called) not in recorded and len(recorded) < _MAX_REJECTIONS_PER_HOUR:
        record_event(session, REJECT_SENDER, author=DAEMON, title=title, address=address, called=called)


def list_rejected_senders(session: Session, since: datetime.datetime) -> list[tuple[str, str, str]]:
    """Return the distinct (calling AE title, address, called AE title) that were rejected after `since`."""
    query = select(Event.details).where(Event.action == REJECT_SENDER, Event.created_at > since)
    return sorted({(row["title"], row["address"], row["called"]) for row in session.scalars(query)})


def record_report(session: Session, analysis: Analysis, seconds: dict[str, float]) -> None:
    details = {
        "revision": analysis.revision.number,
        "task": analysis.revision.exam.task,
        "model": str(analysis.bundle),
        "outcomes": list_outcomes(analysis),
        "seconds": {stage: round(value, 3) for stage, value in seconds.items()},
    }
    record_event(session, REPORT, details, author=DAEMON, exam=analysis.revision.exam_id)


def record_delivery(session: Session, delivery: Delivery) -> None:
    written = (
        select(QUEUED_AT)
        .select_from(Analysis)
        .join(ReportObject)
        .where(ReportObject.id == delivery.object_id)
    )
    if written_at := session.scalar(written):  # None if the patient was purged meanwhile.
        details = {
            "revision": delivery.revision,
            "kind": delivery.report_type,
            "destination": delivery.destination,
            "seconds": {"delivery": round((get_current_time(session) - written_at).total_seconds(), 3)},
        }
        record_event(session, DELIVER, details, author=DAEMON, exam=delivery.exam_id)


def list_outcomes(analysis: Analysis) -> list[str]:
    return [result["finding"]["outcome"] for result in analysis.results] or [NOT_ANALYSED]
