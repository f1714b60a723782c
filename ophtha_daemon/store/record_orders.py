"""Assigning results to orders in the health record, and queueing their messages. Callers lock the exam.

A preliminary order is updated until it is signed. A signed order is updated only by another signature, so a
later model result starts a new order. A cancelled or retracted order gets no further result.
An order from a backup may have been signed since, so only a signature made after the restore updates it.
"""

import base64
import datetime
import logging
import secrets
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from sqlalchemy import func, select, update

from ophtha_daemon.core.record_results import RECORD_RESULT, OrderStatus, RecordResult
from ophtha_daemon.store import audit, leases
from ophtha_daemon.store.database import Session, get_current_time, record_event
from ophtha_daemon.store.patients import STUDY_KEY_PREFIX, get_patient_key
from ophtha_daemon.store.record_messages import select_order_deliveries
from ophtha_daemon.store.record_tables import CANCELLATION, RESULT, RETRACTION, RecordMessage
from ophtha_daemon.store.removals import IS_TRANSMITTED
from ophtha_daemon.store.sign_off_queries import list_current_sign_offs
from ophtha_daemon.store.tables import Analysis, Delivery, DeliveryState, Event, Exam, Instance, ReportObject

log = logging.getLogger(__name__)

_NO_PATIENT_ID = "the patient ID is empty or a placeholder"
_RESTORED = "it was restored from a backup, so its result is sent as a new order"
_WITHHOLD_ACTION = "withhold result"
_MESSAGE_ID_LENGTH = 20  # The limit of MSH-10.
_ORDER_ID_LENGTH = 15  # With its namespace, the limit of OBR-3.
_CLOSING_PRIORITY = 0
_MAX_LEASE_WAIT_SECONDS = 120
_CLOSING_TEXTS = {
    OrderStatus.CANCELLED: "CANCELLED: a later report on this exam replaces this preliminary result.",
    OrderStatus.RETRACTED: "RETRACTED: disregard this result. It may be based on another patient's images.",
}


def enqueue_results(
    session: Session,
    analysis: Analysis,
    results: Sequence[RecordResult],
    destinations: Collection[str],
    priority: int,
) -> None:
    """Queue `results`, one per accession number, and cancel the exam's other preliminary orders."""
    exam = analysis.revision.exam
    if not results:
        return
    if get_patient_key(exam.key).startswith(STUDY_KEY_PREFIX):
        _withhold_result(session, analysis, results[0], destinations)
        return
    signed_at = analysis.revision.created_at if results[0].signer else None
    orders = [item for item in _list_latest_messages(session, exam.id) if _accepts_result(item, signed_at)]
    if analysis.failure and not signed_at:  # A failure does not refute a finding, so it gets its own order.
        orders = [item for item in orders if not RECORD_RESULT.validate_python(item.content).has_finding]
    preliminary = [item for item in orders if not item.may_be_signed]
    signed = [item for item in orders if item.may_be_signed]
    # A correction also reaches a signed order whose accession number the exam no longer yields.
    numbers = {item.accession_number for item in signed} - {result.accession_number for result in results}
    results = [*results, *(replace(results[0], accession_number=number) for number in sorted(numbers))]
    first_status = OrderStatus.FINAL if signed_at else OrderStatus.PRELIMINARY
    for result in results:
        matches = [item for item in signed if item.accession_number == result.accession_number]
        matches = (
            matches or [item for item in preliminary if item.accession_number == result.accession_number][:1]
        )
        preliminary = [item for item in preliminary if item not in matches]
        for previous in matches or (None,):
            status = OrderStatus.CORRECTED if previous and previous.status.is_signed else first_status
            order_id = previous.order_id if previous else _generate_id(_ORDER_ID_LENGTH)
            report = _add_object(session, analysis, RESULT, result, destinations, priority)
            _add_message(session, exam.id, report, order_id, status, result, signed_at)
    for message in preliminary:
        _close_order(session, message, OrderStatus.CANCELLED, analysis)


def mark_orders_restored(session: Session) -> None:
    """Call in the transaction of a restore. The pending result of each open order moves to a new order."""
    session.execute(update(RecordMessage).values(restored_at=get_current_time(session)))
    pending = select(Delivery).filter_by(state=DeliveryState.PENDING, report_type=RESULT)
    for exam_id in sorted(set(session.scalars(pending.with_only_columns(Delivery.exam_id)))):
        for message in _list_latest_messages(session, exam_id):
            if not message.status.is_closed:
                _move_pending_result(session, message)


def withdraw_orders(session: Session, exam_id: int) -> None:
    """Retract the orders whose images have left the exam. Unsent preliminary results are never sent."""
    image_ids = set(session.scalars(select(Instance.id).filter_by(exam_id=exam_id)))
    retracted_numbers = set()
    for message in _list_latest_messages(session, exam_id):
        analysis = session.get_one(Analysis, message.object.analysis_id)
        is_valid = image_ids.issuperset(analysis.revision.image_ids)
        if is_valid and message.status is not OrderStatus.PRELIMINARY:
            continue  # The next revision replaces only a preliminary result.
        pending = select_order_deliveries(message.order_id).where(Delivery.state == DeliveryState.PENDING)
        deliveries = session.scalars(pending.with_for_update(of=Delivery)).all()
        for delivery in deliveries:
            delivery.state = DeliveryState.WITHDRAWN
        if not is_valid:
            # Another sender may be transmitting one of `deliveries`, and must finish first.
            limit = leases.get_time_after(session, _MAX_LEASE_WAIT_SECONDS)
            due_times = {row.destination: min(row.available_at, limit) for row in deliveries if row.attempts}
            for delivery in _close_order(session, message, OrderStatus.RETRACTED, analysis).deliveries:
                delivery.available_at = due_times.get(delivery.destination, delivery.available_at)
            if message.status.is_signed:
                retracted_numbers.add(message.accession_number)
    if retracted_numbers:
        _resend_valid_sign_off(session, exam_id, retracted_numbers)


def describe_withheld_results(session: Session) -> str | None:
    """Return a clause on the results of the last day that no record received, or None if there are none."""
    is_recent = Event.created_at > get_current_time(session) - datetime.timedelta(days=1)
    exam_ids = select(func.count(Event.exam_id.distinct())).where(Event.action == _WITHHOLD_ACTION, is_recent)
    # An exam of held files is sent once they are assigned, which changes its key.
    exam_ids = exam_ids.join(Exam, Exam.id == Event.exam_id).where(Exam.key.contains(f"|{STUDY_KEY_PREFIX}"))
    if not (count := session.scalar(exam_ids)):
        return None
    return f"{count} exam{'s' * (count > 1)} of the last day not sent: {_NO_PATIENT_ID}"


def _list_latest_messages(session: Session, exam_id: int) -> list[RecordMessage]:
    """Return the latest message of each order that is not retracted."""
    messages = select(RecordMessage).filter_by(exam_id=exam_id).order_by(RecordMessage.object_id)
    latest = {message.order_id: message for message in session.scalars(messages)}
    return [message for message in latest.values() if message.status is not OrderStatus.RETRACTED]


def _accepts_result(latest: RecordMessage, signed_at: datetime.datetime | None) -> bool:
    """Return whether a result may update the order of `latest`. `signed_at` is None for a model's result."""
    if latest.status.is_closed:
        return False
    if signed_at is None:
        return not latest.may_be_signed
    return latest.restored_at is None or signed_at > latest.restored_at


def _move_pending_result(session: Session, latest: RecordMessage) -> None:
    """Withdraw the order's pending deliveries, and queue `latest` in a new order with its original time."""
    pending = select_order_deliveries(latest.order_id).where(Delivery.state == DeliveryState.PENDING)
    deliveries = session.scalars(pending).all()
    for delivery in deliveries:
        delivery.state, delivery.error = DeliveryState.WITHDRAWN, _RESTORED
        delivery.attempts += 1  # It may have been transmitted since the backup, so a retraction must follow.
    if priorities := {row.destination: row.priority for row in deliveries if row.object is latest.object}:
        _copy_to_new_order(session, latest, priorities)


def _resend_valid_sign_off(session: Session, exam_id: int, accession_numbers: set[str]) -> None:
    """Queue the newest current sign-off for each of `accession_numbers` that has no signed order left."""
    signed_orders = (item for item in _list_latest_messages(session, exam_id) if item.status.is_signed)
    missing_numbers = accession_numbers - {item.accession_number for item in signed_orders}
    revision_numbers = {sign_off.revision for sign_off in list_current_sign_offs(session, exam_id)}
    messages = select(RecordMessage).filter_by(exam_id=exam_id)
    newest_first = RecordMessage.created_at.desc(), RecordMessage.object_id
    for message in session.scalars(messages.order_by(*newest_first)).all():
        is_current = session.get_one(Analysis, message.object.analysis_id).revision.number in revision_numbers
        if is_current and message.status.is_signed and message.accession_number in missing_numbers:
            missing_numbers.remove(message.accession_number)
            priorities = {row.destination: row.priority for row in message.object.deliveries}
            _copy_to_new_order(session, message, priorities)


def _copy_to_new_order(session: Session, message: RecordMessage, priorities: Mapping[str, int]) -> None:
    """`priorities` is keyed by destination. The copy has the status and time of `message`."""
    analysis = session.get_one(Analysis, message.object.analysis_id)
    result, order_id = RECORD_RESULT.validate_python(message.content), _generate_id(_ORDER_ID_LENGTH)
    report = _add_object(session, analysis, RESULT, result, priorities, min(priorities.values(), default=0))
    _add_message(session, message.exam_id, report, order_id, message.status, result, message.created_at)


def _close_order(
    session: Session, latest: RecordMessage, status: OrderStatus, analysis: Analysis
) -> ReportObject:
    """Queue a message without observations for each destination that has, or will have, the order."""
    deliveries = select_order_deliveries(latest.order_id).where(
        IS_TRANSMITTED | (Delivery.state == DeliveryState.PENDING)
    )
    destinations = sorted({delivery.destination for delivery in session.scalars(deliveries)})
    result = RECORD_RESULT.validate_python(latest.content)
    result = replace(result, text_lines=(_CLOSING_TEXTS[status],), observations=(), signer=None)
    report_type = RETRACTION if status is OrderStatus.RETRACTED else CANCELLATION
    report = _add_object(session, analysis, report_type, result, destinations, _CLOSING_PRIORITY)
    _add_message(session, latest.exam_id, report, latest.order_id, status, result)
    return report


def _withhold_result(
    session: Session, analysis: Analysis, result: RecordResult, destinations: Collection[str]
) -> None:
    """Add withdrawn deliveries, so that the exam shows the reason and nothing waits."""
    for delivery in _add_object(session, analysis, RESULT, result, destinations, 0).deliveries:
        delivery.state, delivery.error = DeliveryState.WITHDRAWN, _NO_PATIENT_ID
    exam_id, number = analysis.revision.exam_id, analysis.revision.number
    record_event(session, _WITHHOLD_ACTION, {"revision": number}, author=audit.DAEMON, exam=exam_id)
    log.warning(
        "exam %s is not sent to the health record: %s", exam_id, _NO_PATIENT_ID, extra={"exam": exam_id}
    )


def _add_object(
    session: Session,
    analysis: Analysis,
    report_type: str,
    result: RecordResult,
    destinations: Collection[str],
    priority: int,
) -> ReportObject:
    report = ReportObject(
        report_type=report_type,
        study_uid=result.study_uids[0],
        series_uid="",
        sop_class_uid="",
        sop_instance_uid=_generate_id(_MESSAGE_ID_LENGTH),
        deliveries=[
            Delivery(
                exam_id=analysis.revision.exam_id,
                revision=analysis.revision.number,
                report_type=report_type,
                destination=destination,
                priority=priority,
                available_at=get_current_time(session),
            )
            for destination in destinations
        ],
    )
    analysis.objects.append(report)
    return report


def _add_message(
    session: Session,
    exam_id: int,
    report: ReportObject,
    order_id: str,
    status: OrderStatus,
    result: RecordResult,
    created_at: datetime.datetime | None = None,
) -> None:
    message = RecordMessage(object=report, exam_id=exam_id, order_id=order_id, status=status)
    message.content = RECORD_RESULT.dump_python(result, mode="json")
    message.created_at = created_at or get_current_time(session)
    session.add(message)
    session.flush()


def _generate_id(length: int) -> str:
    return base64.b32encode(secrets.token_bytes(length)).decode()[:length]
