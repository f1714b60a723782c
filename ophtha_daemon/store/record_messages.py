"""Queued messages to the health record, from the sender's side: their order, and what a destination has."""

from sqlalchemy import ColumnElement, Select, exists, select
from sqlalchemy.orm import aliased

from ophtha_daemon.core.record_results import RECORD_RESULT, Observation, OrderStatus, OutgoingMessage
from ophtha_daemon.store.database import Session
from ophtha_daemon.store.record_tables import CANCELLATION, RecordMessage
from ophtha_daemon.store.removals import IS_TRANSMITTED
from ophtha_daemon.store.tables import Delivery, DeliveryState, ReportObject

_HAS_MESSAGE = RecordMessage.object_id == Delivery.object_id


def select_order_deliveries(order_id: str) -> Select[Delivery]:
    return select(Delivery).join(RecordMessage, _HAS_MESSAGE).where(RecordMessage.order_id == order_id)


def is_behind_message() -> ColumnElement[bool]:
    """The condition that a message waits for an earlier one of its order.

    A cancellation waits for every earlier message of its exam, since those replace the cancelled result.
    """
    previous, previous_message = aliased(Delivery), aliased(RecordMessage)
    return exists().where(
        _HAS_MESSAGE,
        previous_message.object_id == previous.object_id,
        (previous_message.order_id == RecordMessage.order_id) | (Delivery.report_type == CANCELLATION),
        previous.exam_id == Delivery.exam_id,
        previous.destination == Delivery.destination,
        previous.id < Delivery.id,
        previous.state.not_in([DeliveryState.DELIVERED, DeliveryState.WITHDRAWN]),  # Selects the exam index.
    )


def prepare_message(session: Session, delivery: Delivery) -> OutgoingMessage | None:
    """Lock `delivery` and return its message. Return None if it is no longer pending, or has no effect."""
    row = session.get(Delivery, delivery.id, with_for_update=True)
    if row is None or row.state is not DeliveryState.PENDING:
        return None
    message = session.get_one(RecordMessage, row.object_id)
    sent = select_order_deliveries(message.order_id).where(IS_TRANSMITTED)
    sent = sent.where(Delivery.destination == row.destination, Delivery.id < row.id).order_by(Delivery.id)
    history = session.execute(sent.add_columns(RecordMessage)).all()
    if message.status.is_closed and not history:
        row.state, row.error = DeliveryState.WITHDRAWN, "it never received the result"
        return None
    filed: dict[str, Observation] = {}
    for previous, previous_message in history:
        if previous.state is DeliveryState.DELIVERED:
            filed.clear()  # That message removed every other observation.
        observations = RECORD_RESULT.validate_python(previous_message.content).observations
        filed |= {observation.key: observation for observation in observations}
    result, status = RECORD_RESULT.validate_python(message.content), message.status
    for observation in result.observations:
        filed.pop(observation.key, None)
    if status is OrderStatus.CORRECTED and not any(previous.status.is_signed for _, previous in history):
        status = OrderStatus.FINAL  # This destination has nothing to correct.
    message_id = row.object.sop_instance_uid
    return OutgoingMessage(
        message_id, message.order_id, status, message.created_at, result, (*filed.values(),)
    )


def has_later_message(session: Session, delivery: Delivery) -> bool:
    """Return whether a later message of the same order waits for the destination of `delivery`."""
    order_id = session.scalar(select(RecordMessage.order_id).filter_by(object_id=delivery.object_id))
    later = select_order_deliveries(order_id or "").where(
        Delivery.id > delivery.id,
        Delivery.destination == delivery.destination,
        Delivery.state != DeliveryState.WITHDRAWN,
    )
    return bool(session.scalar(select(later.exists())))


def find_pdf_file(session: Session, message: ReportObject) -> str | None:
    """Return the spool file of the encapsulated PDF with the revision and study of `message`."""
    files = select(ReportObject.file).filter_by(analysis_id=message.analysis_id, study_uid=message.study_uid)
    return session.scalar(files.filter_by(report_type="DOC"))
