"""Moving the outbox rows of a destination that was renamed in the settings."""

from sqlalchemy import ColumnElement, delete, exists, select, update
from sqlalchemy.orm import aliased

from ophtha_daemon.core.settings import Settings
from ophtha_daemon.models.errors import OphthaError
from ophtha_daemon.store.database import Session, acquire_lock, get_current_time, record_event
from ophtha_daemon.store.record_tables import MESSAGE_TYPES, RecordMessage
from ophtha_daemon.store.removal_tables import Removal
from ophtha_daemon.store.removals import IS_TRANSMITTED
from ophtha_daemon.store.tables import Delivery, DeliveryState
from ophtha_daemon.store.watch_tables import ImageDelivery


def rename_destination(session: Session, settings: Settings, old_name: str, new_name: str) -> int:
    """Move the rows of `old_name` to `new_name`, and return the count of pending report deliveries moved.

    Finished deliveries move too, because corrections and retractions depend on them.
    """
    acquire_lock(session, "intake")
    _check_names(session, settings, old_name, new_name)
    is_old, other = Delivery.destination == old_name, aliased(Delivery)
    is_duplicate = exists().where(other.object_id == Delivery.object_id, other.destination == new_name)
    pending = update(Delivery).where(is_old, Delivery.state == DeliveryState.PENDING)
    obsolete = pending.where(is_duplicate | _is_overtaken(new_name))
    session.execute(obsolete.values(state=DeliveryState.WITHDRAWN, error=f"{new_name} has it or a later one"))
    due = pending.values(available_at=get_current_time(session), error="")
    delivery_count = len(session.scalars(due.returning(Delivery.id)).all())
    session.execute(update(Delivery).where(is_old, ~is_duplicate).values(destination=new_name))
    for table, key in ((ImageDelivery, ImageDelivery.image_id), (Removal, Removal.sop_instance_uid)):
        existing_keys = select(key).where(table.destination == new_name).correlate(None)
        session.execute(delete(table).where(table.destination == old_name, key.in_(existing_keys)))
        session.execute(update(table).where(table.destination == old_name).values(destination=new_name))
    record_event(session, "rename destination", old_name=old_name, new_name=new_name)
    return delivery_count


def _is_overtaken(destination: str) -> ColumnElement[bool]:
    """The condition that a message would overwrite a later one of its order that `destination` was sent."""
    later = aliased(RecordMessage)
    sent_ids = select(Delivery.object_id).where(Delivery.destination == destination, IS_TRANSMITTED)
    overtaken_ids = select(RecordMessage.object_id).join(later, later.order_id == RecordMessage.order_id)
    is_later = later.object_id > RecordMessage.object_id, later.object_id.in_(sent_ids.correlate(None))
    return Delivery.object_id.in_(overtaken_ids.where(*is_later))


def _check_names(session: Session, settings: Settings, old_name: str, new_name: str) -> None:
    if old_name in settings.destination_names:
        raise OphthaError(f'"{old_name}" is still in the settings. Only a former name can be moved.')
    if new_name not in settings.destination_names:
        raise OphthaError(f'"{new_name}" is not in the settings. `ophtha status` lists the destinations.')
    report_type = session.scalar(select(Delivery.report_type).filter_by(destination=old_name).limit(1))
    if not (report_type or session.scalar(select(exists().where(ImageDelivery.destination == old_name)))):
        raise OphthaError(f'Nothing was queued for "{old_name}". `ophtha status` lists the destinations.')
    is_record = report_type in MESSAGE_TYPES
    if is_record != (new_name in settings.record_destination_names):
        expected = "an hl7 or fhir destination" if is_record else "a peer or a dicomweb destination"
        raise OphthaError(f'The reports for "{old_name}" need {expected}, which "{new_name}" is not.')
