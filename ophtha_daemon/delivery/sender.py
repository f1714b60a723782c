"""The sender role: delivers the outbox, with one thread and one back-off per destination."""

import logging
import threading
from contextlib import AbstractContextManager

from pydicom import Dataset, dcmread
from pydicom.dataelem import RawDataElement
from pydicom.errors import InvalidDicomError

from ophtha_daemon.core.processes import format_exception_location, run_polling_loop
from ophtha_daemon.core.settings import Peer, WebDestination
from ophtha_daemon.delivery import sop_classes
from ophtha_daemon.delivery.channel import (
    Channel,
    RejectedError,
    SopClassRejectedError,
    TransientError,
    UnconfirmedError,
)
from ophtha_daemon.delivery.dicomweb import open_dicomweb
from ophtha_daemon.delivery.dimse import DimseChannel, open_dimse
from ophtha_daemon.dicom.client import PeerUnavailableError, PeerUnreachableError
from ophtha_daemon.store import outbox, removals
from ophtha_daemon.store.home import Home
from ophtha_daemon.store.rejections import record_rejection
from ophtha_daemon.store.tables import Delivery

log = logging.getLogger(__name__)

_BATCH_SIZE = 48
_COMMITMENT_TIMEOUT_MESSAGE = "no storage commitment result in time; check that it can call Ophtha's listener"


class _FileLostError(TransientError):
    """The report's spool file is missing or truncated."""


class Sender:
    def __init__(self, home: Home) -> None:
        self._workers = [DestinationWorker(home, destination) for destination in home.settings.destinations]

    def run(self, stop: threading.Event) -> None:
        threads = [threading.Thread(target=worker.run, args=(stop,)) for worker in self._workers]
        for thread in threads:
            thread.start()
        stop.wait()
        for thread in threads:
            thread.join()


class DestinationWorker:
    def __init__(self, home: Home, destination: Peer | WebDestination) -> None:
        self._home, self._destination, self._database = home, destination, home.database
        self._name, self._settings = destination.name, home.settings.delivery
        self._needs_commitment = isinstance(destination, Peer) and destination.commitment
        self._stop = threading.Event()
        self._failure_count = 0
        self._awaiting_request: list[Delivery] = []
        """Stored, with commitment not yet requested. After a restart they are sent again."""

    def run(self, stop: threading.Event) -> None:
        notifier = outbox.create_notifier(self._home.spool)

        def run_step() -> bool:
            if not self.deliver_batch():
                notifier.wait_for_work(stop)
            elif self._failure_count:
                stop.wait(self._settings.compute_backoff(self._failure_count))
            return True

        self._stop = stop
        run_polling_loop(run_step, stop)

    def deliver_batch(self) -> bool:
        """Send up to `_BATCH_SIZE` due objects over one connection. Return False if none was due."""
        with self._database.begin_read() as session:  # An idle sender must not take the write lock.
            if not outbox.has_due_delivery(session, self._name):
                return False
        if not (delivery := self._claim_delivery(0)):
            return False
        error_message, is_connected, has_stored, is_unsent = "", False, False, False
        try:
            with self._open_channel() as channel:
                is_connected = True
                self._request_commitment(channel)  # For objects stored before a connection failure.
                for index in range(1, _BATCH_SIZE + 1):
                    has_stored |= self._deliver_report(channel, delivery)
                    is_last = index == _BATCH_SIZE or self._stop.is_set()
                    if is_last or not (next_delivery := self._claim_delivery(index)):
                        break
                    delivery = next_delivery
                self._request_commitment(channel)
        except PeerUnavailableError as error:
            error_message = str(error)
            is_unsent = not is_connected or isinstance(error, PeerUnreachableError)
            log.warning("%s: %s; its reports will be sent again", self._destination, error_message)
        self._failure_count = (1 if has_stored else self._failure_count + 1) if error_message else 0
        with self._database.begin_write() as session:
            if error_message:
                # A failure after connecting may be caused by this object, so it is delayed.
                seconds = self._settings.compute_backoff(delivery.attempts) if is_connected else 0
                outbox.postpone_delivery(session, delivery, error_message, seconds)
            if is_unsent:
                removals.record_unstored_attempt(session, delivery)
            outbox.record_contact(session, self._name, error_message)
        return True

    def _open_channel(self) -> AbstractContextManager[Channel]:
        if isinstance(self._destination, Peer):
            return open_dimse(self._home, self._destination)
        return open_dicomweb(self._home, self._destination)

    def _claim_delivery(self, index: int) -> Delivery | None:
        """Claim one delivery at a time, so that a hold or a more urgent report takes effect immediately.

        Deliveries without errors are preferred at odd `index` values and after a connection failure.
        """
        lease_seconds = 2 * self._settings.timeout_seconds
        error_free = bool(self._failure_count or index % 2)
        with self._database.begin_write() as session:
            return outbox.claim_delivery(session, self._name, lease_seconds, prefer_error_free=error_free)

    def _deliver_report(self, channel: Channel, delivery: Delivery) -> bool:
        description = outbox.describe_delivery(delivery)
        fields = {"exam": delivery.exam_id, "peer": self._name}
        was_stored = bool(delivery.sop_class_uid)  # The class is recorded only after a successful store.
        try:
            delivery.sop_class_uid = self._store_report(channel, delivery)
        except RejectedError as error:
            log.warning("%s not delivered to %s: %s", description, self._name, error, extra=fields)
            self._record_failure(delivery, error)
            return False
        with self._database.begin_write() as session:
            if not self._needs_commitment:
                outbox.mark_delivered(session, delivery)
            else:
                # A second store means that commitment failed. Its error stays visible until a result arrives.
                error_message = delivery.error if was_stored else ""
                if delivery.delivered_at:
                    error_message = _COMMITMENT_TIMEOUT_MESSAGE
                    log.warning("%s sent again to %s: %s", description, self._name, error_message)
                outbox.mark_stored(session, delivery, error_message, self._settings.commitment_seconds)
                if delivery.delivered_at:  # A result may never arrive, so the retry limit applies.
                    min_seconds = self._settings.commitment_seconds
                    record_rejection(session, delivery, error_message, self._settings, min_seconds)
                self._awaiting_request.append(delivery)
        action = "stored in" if self._needs_commitment else "delivered to"
        log.info("%s %s %s", description, action, self._name, extra=fields)
        return True

    def _record_failure(self, delivery: Delivery, error: RejectedError) -> None:
        with self._database.begin_write() as session:
            if not isinstance(error, UnconfirmedError):
                removals.record_unstored_attempt(session, delivery)
            if isinstance(error, TransientError):
                seconds = self._settings.compute_backoff(delivery.attempts)
                outbox.postpone_delivery(session, delivery, str(error), seconds)
            else:
                record_rejection(session, delivery, str(error), self._settings)
            # A lost file would block every later revision permanently.
            files = outbox.list_later_files(session, delivery) if isinstance(error, _FileLostError) else ()
            if any(map(self._home.spool.has_file, files)):
                outbox.cancel_delivery(session, delivery, "its file was lost; a later revision replaces it")

    def _store_report(self, channel: Channel, delivery: Delivery) -> str:
        """Return the SOP class that the destination accepted."""
        report, rejections = self._read_report(delivery), []
        original_class, sr_class = delivery.object.sop_class_uid, self._destination.sr_class
        for sop_class in sop_classes.list_candidates(original_class, sr_class, delivery.sop_class_uid):
            sop_classes.set_sop_class(report, sop_class)
            try:
                channel.store_report(report)
            except SopClassRejectedError as error:
                rejections.append(str(error))
            else:
                if rejections:
                    log.info("%s: %s; sent as %s", self._name, rejections[0], report.SOPClassUID.name)
                return sop_class
        raise RejectedError(rejections[0] + ", nor any other SR class" * (len(rejections) > 1))

    def _read_report(self, delivery: Delivery) -> Dataset:
        """Load the report, and set its predecessors' SOP classes to those sent to this destination."""
        try:
            report = dcmread(self._home.spool.get_path(delivery.object.file or ""))
            _check_not_truncated(report)
            predecessors = sop_classes.list_predecessors(report)
        except FileNotFoundError, IsADirectoryError, InvalidDicomError, EOFError:
            raise _FileLostError("its file is lost from the spool; reprocess the study") from None
        except Exception as error:
            log.error("%s: %s", outbox.describe_delivery(delivery), format_exception_location(error))
            raise TransientError("its file in the spool cannot be read; run `ophtha doctor`") from None
        for item in predecessors:
            with self._database.begin_read() as session:
                sent_as = outbox.get_sent_sop_class(session, self._name, item.ReferencedSOPInstanceUID)
            item.ReferencedSOPClassUID = sent_as or item.ReferencedSOPClassUID
        return report

    def _request_commitment(self, channel: Channel) -> None:
        stored, self._awaiting_request = self._awaiting_request, []
        if stored and isinstance(channel, DimseChannel) and (message := channel.request_commitment(stored)):
            log.warning("%s: %s; its reports will be sent again", self._destination, message)
            with self._database.begin_write() as session:
                outbox.record_error(session, stored, message)


def _check_not_truncated(report: Dataset) -> None:
    """pydicom reads a truncated file without an error, so an SR could silently lose its second eye."""
    last = report.get_item("EncapsulatedDocument") or report.get_item("ContentSequence")
    if not isinstance(last, RawDataElement) or len(last.value or b"") != last.length:
        raise EOFError
