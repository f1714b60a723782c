"""The transactional outbox. A delivery stays pending however long its destination is unreachable."""

from collections.abc import Collection, Sequence
from contextlib import suppress
from functools import cache
from typing import TYPE_CHECKING, Any

from sqlalchemy import Select, bindparam, exists, select, update
from sqlalchemy.exc import IntegrityError
from sqlalchemy.orm import Session, aliased, selectinload

from ophtha_daemon.store import audit, leases, record_orders, removals, tables
from ophtha_daemon.store.database import get_current_time
from ophtha_daemon.store.notifier import WorkNotifier
from ophtha_daemon.store.record_messages import is_behind_message
from ophtha_daemon.store.record_tables import MESSAGE_TYPES, RETRACTION
from ophtha_daemon.store.rejections import resume_deliveries
from ophtha_daemon.store.revisions import has_removed_instances
from ophtha_daemon.store.spool import Spool
from ophtha_daemon.store.tables import Analysis, Delivery, DeliveryState, ReportObject
from ophtha_daemon.store.watch_tables import has_held_files, has_unsent_images

if TYPE_CHECKING:
    from pydicom import Dataset


def create_notifier(spool: Spool) -> WorkNotifier:
    """Notify its waiters after the rows of `enqueue_deliveries` are committed."""
    return WorkNotifier(spool, "outbox")


def save_report(spool: Spool, report: Dataset) -> ReportObject:
    """Write `report` to the spool, durably, and return its transient row."""
    temporary_path = spool.make_temporary_path()
    try:
        report.save_as(temporary_path, enforce_file_format=True)
        file = spool.store_file(temporary_path)
    finally:
        temporary_path.unlink(missing_ok=True)
    return ReportObject(
        report_type=report.Modality,
        study_uid=report.StudyInstanceUID,
        series_uid=report.SeriesInstanceUID,
        sop_class_uid=report.SOPClassUID,
        sop_instance_uid=report.SOPInstanceUID,
        file=file,
    )


def enqueue_deliveries(
    session: Session, analysis: Analysis, destinations: Collection[str], priority: int
) -> None:
    """Queue the DICOM objects of `analysis`. `record_orders.enqueue_results` queues its messages."""
    revision = analysis.revision
    if revision.number > 1:  # The new objects wait for those of previous revisions.
        resume_deliveries(session, exam_id=revision.exam_id)
    session.add_all(
        Delivery(
            object=report,
            exam_id=revision.exam_id,
            revision=revision.number,
            report_type=report.report_type,
            destination=destination,
            priority=priority,
            available_at=analysis.created_at,
        )
        for report in analysis.objects
        if report.report_type not in MESSAGE_TYPES
        for destination in destinations
    )


def has_due_delivery(session: Session, destination: str) -> bool:
    values = {"destination": destination, "current_time": get_current_time(session)}
    return session.scalar(_select_due_id(), values) is not None


def claim_delivery(
    session: Session, destination: str, lease_seconds: float, *, prefer_error_free: bool = False
) -> Delivery | None:
    """Lease the highest-priority delivery to `destination` that is due."""
    values = {"destination": destination, "current_time": get_current_time(session)}
    delivery = session.scalar(_select_next(error_free_only=True), values) if prefer_error_free else None
    if delivery := delivery or session.scalar(_select_next(error_free_only=False), values):
        leases.acquire_lease(session, delivery, lease_seconds)
    return delivery


def mark_delivered(session: Session, delivery: Delivery) -> None:
    """Record that the destination has stored the object, or has committed to one that it stored before."""
    row = update(Delivery).where(Delivery.id == delivery.id, Delivery.state != DeliveryState.DELIVERED)
    stored = row.values(delivered_at=get_current_time(session), sop_class_uid=delivery.sop_class_uid)
    if session.scalar(stored.values(state=DeliveryState.DELIVERED, error="").returning(Delivery.id)):
        audit.record_delivery(session, delivery)


def mark_stored(session: Session, delivery: Delivery, error_message: str, commitment_seconds: float) -> None:
    """Keep `delivery` pending: it is due again unless it is committed within `commitment_seconds`."""
    postpone_delivery(session, delivery, error_message, commitment_seconds)
    current_time = get_current_time(session)
    _update_pending(session, [delivery], delivered_at=current_time, sop_class_uid=delivery.sop_class_uid)


def list_awaiting_commitment(session: Session, destination: str, uids: Collection[str]) -> Sequence[Delivery]:
    object_ids = select(ReportObject.id).where(ReportObject.sop_instance_uid.in_(uids))
    pending = select(Delivery).filter_by(destination=destination, state=DeliveryState.PENDING)
    stored = pending.where(Delivery.object_id.in_(object_ids), Delivery.delivered_at.is_not(None))
    return session.scalars(stored.order_by(Delivery.id).with_for_update()).all()


def postpone_delivery(session: Session, delivery: Delivery, error_message: str, seconds: float) -> None:
    due_at = leases.get_time_after(session, seconds)
    _update_pending(session, [delivery], available_at=due_at, error=error_message)


def record_error(session: Session, deliveries: Collection[Delivery], error_message: str) -> None:
    _update_pending(session, deliveries, error=error_message)


def get_sent_sop_class(session: Session, destination: str, uid: str) -> str | None:
    sent = select(Delivery.sop_class_uid).join(ReportObject).where(ReportObject.sop_instance_uid == uid)
    return session.scalar(sent.where(Delivery.destination == destination))


def list_later_files(session: Session, delivery: Delivery) -> Sequence[str | None]:
    """Return the files of the exam's later revisions for the destination of `delivery`."""
    later = select(ReportObject.file).join(Delivery).where(Delivery.revision > delivery.revision)
    return session.scalars(later.filter_by(exam_id=delivery.exam_id, destination=delivery.destination)).all()


def cancel_delivery(session: Session, delivery: Delivery, error_message: str) -> None:
    _update_pending(session, [delivery], state=DeliveryState.WITHDRAWN, error=error_message)


def describe_delivery(delivery: Delivery) -> str:
    return f"exam {delivery.exam_id} revision {delivery.revision}: {delivery.report_type}"


def record_contact(session: Session, destination: str, error: str) -> None:
    status = tables.DestinationStatus(name=destination, tried_at=get_current_time(session), error=error)
    with suppress(IntegrityError), session.begin_nested():  # Another sender may insert the row concurrently.
        session.merge(status)


def withdraw_reports(session: Session, exam_ids: Collection[int]) -> None:
    """Withdraw the pending deliveries of `exam_ids`, and add removal records for the transmitted ones.

    A signed revision is exempt while all of its images are in the exam. A health record is sent a retraction.
    """
    for exam_id in exam_ids:
        record_orders.withdraw_orders(session, exam_id)
    reports = select(ReportObject, tables.Revision).join_from(ReportObject, Analysis).join(tables.Revision)
    reports = reports.where(tables.Revision.exam_id.in_(exam_ids)).order_by(ReportObject.id)
    reports = reports.where(ReportObject.report_type.not_in(MESSAGE_TYPES))
    withdrawn = [
        report
        for report, revision in session.execute(reports).all()
        if not revision.is_signed or has_removed_instances(session, revision)
    ]
    for report in withdrawn:
        for delivery in report.deliveries:
            if delivery.state is DeliveryState.PENDING:
                delivery.state = DeliveryState.WITHDRAWN
    removals.add_removals(session, exam_ids, withdrawn)


def _select_due() -> Select[Delivery]:
    """Only an earlier revision of the same `report_type` blocks an object: a rejected PDF blocks no SR."""
    previous = aliased(Delivery)
    is_behind = exists().where(
        previous.exam_id == Delivery.exam_id,
        previous.destination == Delivery.destination,
        previous.report_type == Delivery.report_type,
        previous.report_type.not_in(MESSAGE_TYPES),
        previous.revision < Delivery.revision,
        previous.delivered_at.is_(None),
        # Not "= pending", with which the planner may scan the whole outbox for each row.
        previous.state != DeliveryState.WITHDRAWN,
    )
    pending = select(Delivery).filter_by(state=DeliveryState.PENDING, destination=bindparam("destination"))
    is_due = Delivery.available_at <= bindparam("current_time")
    is_held = tables.is_on_hold(Delivery.exam_id) | has_held_files(Delivery.exam_id)
    is_released = ~is_held | (Delivery.report_type == RETRACTION)
    due = pending.where(is_due, ~is_behind, ~is_behind_message(), is_released)
    due = due.where(~has_unsent_images(Delivery.exam_id, Delivery.destination))
    return due.order_by(Delivery.priority, Delivery.id).limit(1)


@cache  # Building these takes longer than running them.
def _select_due_id() -> Select[int]:
    return _select_due().with_only_columns(Delivery.id)


@cache
def _select_next(*, error_free_only: bool) -> Select[Delivery]:
    due = _select_due().with_for_update(skip_locked=True).options(selectinload(Delivery.object))
    return due.where(Delivery.error == "") if error_free_only else due


def _update_pending(session: Session, deliveries: Collection[Delivery], **values: Any) -> None:
    if values.get("error"):
        values["failed_at"] = get_current_time(session)
    rows = update(Delivery).where(Delivery.id.in_([delivery.id for delivery in deliveries]))
    session.execute(rows.filter_by(state=DeliveryState.PENDING).values(**values))
