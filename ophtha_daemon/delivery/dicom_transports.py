"""The transports of DICOM objects: SR class fallback on any channel, and storage commitment on DIMSE."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from pydicom import Dataset, dcmread
from pydicom.dataelem import RawDataElement
from pydicom.errors import InvalidDicomError

from ophtha_daemon.core.processes import format_exception_location
from ophtha_daemon.core.settings import Peer, WebDestination
from ophtha_daemon.delivery import sop_classes
from ophtha_daemon.delivery.channel import Channel, SopClassRejectedError
from ophtha_daemon.delivery.dicomweb import open_dicomweb
from ophtha_daemon.delivery.dimse import open_dimse
from ophtha_daemon.delivery.transport import DeliveryResult, FileLostError, RejectedError, TransientError
from ophtha_daemon.store import outbox
from ophtha_daemon.store.home import Home
from ophtha_daemon.store.tables import Delivery

log = logging.getLogger(__name__)

_COMMITMENT_TIMEOUT_MESSAGE = "no storage commitment result in time; check that it can call Ophtha's listener"


class DimseTransport:
    def __init__(self, home: Home, peer: Peer) -> None:
        self._home, self._peer = home, peer
        self._awaiting_request: list[Delivery] = []
        """Stored, with commitment not yet requested. After a restart they are sent again."""

    @contextmanager
    def open_connection(self) -> Iterator[None]:
        with open_dimse(self._home, self._peer) as self._channel:
            self._request_commitment()  # For objects stored before a connection failure.
            yield
            self._request_commitment()

    def send_artifact(self, delivery: Delivery) -> DeliveryResult:
        was_stored = bool(delivery.sop_class_uid)  # The class is recorded only after a successful store.
        _store_object(self._home, self._peer, self._channel, delivery)
        if not self._peer.commitment:
            return DeliveryResult()
        # A second store means that commitment failed. Its error stays visible until a result arrives.
        error_message = delivery.error if was_stored else ""
        if delivery.delivered_at:
            error_message, description = _COMMITMENT_TIMEOUT_MESSAGE, outbox.describe_delivery(delivery)
            log.warning("%s sent again to %s: %s", description, self._peer.name, error_message)
        self._awaiting_request.append(delivery)
        return DeliveryResult(self._home.settings.delivery.commitment_seconds, error_message)

    def _request_commitment(self) -> None:
        stored, self._awaiting_request = self._awaiting_request, []
        if stored and (message := self._channel.request_commitment(stored)):
            log.warning("%s: %s; its reports will be sent again", self._peer, message)
            with self._home.database.begin_write() as session:
                outbox.record_error(session, stored, message)


class WebTransport:
    def __init__(self, home: Home, destination: WebDestination) -> None:
        self._home, self._destination = home, destination

    @contextmanager
    def open_connection(self) -> Iterator[None]:
        with open_dicomweb(self._home, self._destination) as self._channel:
            yield

    def send_artifact(self, delivery: Delivery) -> DeliveryResult:
        _store_object(self._home, self._destination, self._channel, delivery)
        return DeliveryResult()


def _store_object(
    home: Home, destination: Peer | WebDestination, channel: Channel, delivery: Delivery
) -> None:
    """Set `delivery.sop_class_uid` to the SOP class that `destination` accepted."""
    report, rejections = _read_report(home, delivery), []
    original_class = delivery.object.sop_class_uid
    for sop_class in sop_classes.list_candidates(
        original_class, destination.sr_class, delivery.sop_class_uid
    ):
        sop_classes.set_sop_class(report, sop_class)
        try:
            channel.store_report(report)
        except SopClassRejectedError as error:
            rejections.append(str(error))
        else:
            if rejections:
                log.info("%s: %s; sent as %s", destination.name, rejections[0], report.SOPClassUID.name)
            delivery.sop_class_uid = sop_class
            return
    raise RejectedError(rejections[0] + ", nor any other SR class" * (len(rejections) > 1))


def _read_report(home: Home, delivery: Delivery) -> Dataset:
    """Load the report, and set its predecessors' SOP classes to those sent to this destination."""
    try:
        report = dcmread(home.spool.get_path(delivery.object.file or ""))
        _check_not_truncated(report)
        predecessors = sop_classes.list_predecessors(report)
    except FileNotFoundError, IsADirectoryError, InvalidDicomError, EOFError:
        raise FileLostError("its file is lost from the spool; reprocess the study") from None
    except Exception as error:
        log.error("%s: %s", outbox.describe_delivery(delivery), format_exception_location(error))
        raise TransientError("its file in the spool cannot be read; run `ophtha doctor`") from None
    for item in predecessors:
        with home.database.begin_read() as session:
            sent_as = outbox.get_sent_sop_class(session, delivery.destination, item.ReferencedSOPInstanceUID)
        item.ReferencedSOPClassUID = sent_as or item.ReferencedSOPClassUID
    return report


def _check_not_truncated(report: Dataset) -> None:
    """pydicom reads a truncated file without an error, so an SR could silently lose its second eye."""
    last = report.get_item("EncapsulatedDocument") or report.get_item("ContentSequence")
    if not isinstance(last, RawDataElement) or len(last.value or b"") != last.length:
        raise EOFError
