"""Storage commitment (PS3.4 J): a report counts as delivered once the PACS has committed to it."""

import logging
from collections.abc import Sequence

from pydicom import Dataset
from pydicom.uid import generate_uid
from pynetdicom import Association, evt

from ophtha_daemon.core.processes import format_exception_location
from ophtha_daemon.delivery.channel import is_out_of_resources
from ophtha_daemon.dicom.client import get_accepted_classes
from ophtha_daemon.dicom.network import STORAGE_COMMITMENT
from ophtha_daemon.store import outbox
from ophtha_daemon.store.database import Session
from ophtha_daemon.store.home import Home
from ophtha_daemon.store.rejections import record_rejection
from ophtha_daemon.store.tables import Delivery

log = logging.getLogger(__name__)

SOP_CLASS = STORAGE_COMMITMENT
NOT_OFFERED = "it does not offer storage commitment; enable it there, or set its commitment = false"

_SOP_INSTANCE = "1.2.840.10008.1.20.1.1"
_REQUEST_COMMITMENT = 1
_SUCCESS, _PROCESSING_FAILURE = 0x0000, 0x0110


def request_commitment(association: Association, deliveries: Sequence[Delivery]) -> str:
    """Send an N-ACTION request for `deliveries`. Return an error message, or "" on success."""
    if SOP_CLASS not in get_accepted_classes(association):
        return NOT_OFFERED
    action = Dataset()
    action.TransactionUID = generate_uid(prefix=None)
    action.ReferencedSOPSequence = [_build_reference(delivery) for delivery in deliveries]
    response, _ = association.send_n_action(action, _REQUEST_COMMITMENT, SOP_CLASS, _SOP_INSTANCE)
    if "Status" not in response:
        return "no answer to the request for storage commitment"
    return f"it refuses storage commitment with status 0x{response.Status:04X}" if response.Status else ""


def handle_result(event: evt.Event, home: Home, destination: str) -> tuple[int, None]:
    """Handle EVT_N_EVENT_REPORT on any association with `destination`.

    Results are matched by SOP Instance UID, not by Transaction UID, so that a late result still counts.
    """
    try:
        result = event.event_information
        failures = {
            item.ReferencedSOPInstanceUID: item.get("FailureReason") or _PROCESSING_FAILURE
            for item in result.get("FailedSOPSequence", ())
        }
        committed = [item.ReferencedSOPInstanceUID for item in result.get("ReferencedSOPSequence", ())]
        with home.database.begin_write() as session:
            for delivery in outbox.list_awaiting_commitment(session, destination, [*committed, *failures]):
                _record_result(session, home, delivery, failures.get(delivery.object.sop_instance_uid))
    except Exception as error:
        location = format_exception_location(error)
        log.error("cannot process a storage commitment result from %s: %s", destination, location)
        return _PROCESSING_FAILURE, None
    return _SUCCESS, None


def _record_result(session: Session, home: Home, delivery: Delivery, failure_reason: int | None) -> None:
    description, settings = outbox.describe_delivery(delivery), home.settings.delivery
    if not failure_reason:
        log.info("%s committed by %s", description, delivery.destination)
        outbox.mark_delivered(session, delivery)
        return
    message = f"storage commitment failed with reason 0x{failure_reason:04X}"
    log.warning("%s not committed by %s: %s", description, delivery.destination, message)
    delivery.delivered_at = None
    if is_out_of_resources(failure_reason):
        outbox.postpone_delivery(session, delivery, message, settings.compute_backoff(delivery.attempts))
    else:
        record_rejection(session, delivery, message, settings)


def _build_reference(delivery: Delivery) -> Dataset:
    item = Dataset()
    item.ReferencedSOPClassUID = delivery.sop_class_uid
    item.ReferencedSOPInstanceUID = delivery.object.sop_instance_uid
    return item
