"""Report delivery by C-STORE."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from pydicom import Dataset
from pynetdicom import Association, evt
from pynetdicom.status import code_to_category

from ophtha_daemon.core.settings import Peer
from ophtha_daemon.delivery import commitment
from ophtha_daemon.delivery.channel import SopClassRejectedError, check_failure_status
from ophtha_daemon.delivery.sop_classes import REPORT_CLASSES
from ophtha_daemon.dicom import client
from ophtha_daemon.dicom.client import PeerUnavailableError
from ophtha_daemon.store.home import Home
from ophtha_daemon.store.tables import Delivery

_RESULT_TIMEOUT_SECONDS = 1


class DimseChannel:
    def __init__(self, home: Home, peer: Peer, association: Association) -> None:
        self._home, self._peer, self.association = home, peer, association

    def store_report(self, report: Dataset) -> None:
        if report.SOPClassUID not in client.get_accepted_classes(self.association):
            raise SopClassRejectedError(report.SOPClassUID)
        if not self.association.is_established:
            raise PeerUnavailableError("it closed the connection")
        status = self.association.send_c_store(report).get("Status")
        if status is None:
            raise PeerUnavailableError("no answer to the C-STORE")
        if code_to_category(status) not in ("Success", "Warning"):
            check_failure_status(status, report.SOPClassUID)

    def request_commitment(self, deliveries: Sequence[Delivery]) -> str:
        """Return an error message or "". Results after `_RESULT_TIMEOUT_SECONDS` go to the listener."""
        result_received = threading.Event()

        def handle_result(event: evt.Event) -> tuple[int, None]:
            result_received.set()
            return commitment.handle_result(event, self._home, self._peer.name)

        self.association.bind(evt.EVT_N_EVENT_REPORT, handle_result)
        if not (error_message := commitment.request_commitment(self.association, deliveries)):
            result_received.wait(_RESULT_TIMEOUT_SECONDS)
        return error_message


@contextmanager
def open_dimse(home: Home, peer: Peer, *extra_classes: str) -> Iterator[DimseChannel]:
    sop_classes = *extra_classes, *REPORT_CLASSES, *[commitment.SOP_CLASS] * peer.commitment
    contexts, timeout = client.build_default_contexts(*sop_classes), home.settings.delivery.timeout_seconds
    with client.open_association(home.settings, home.directory, peer, contexts, timeout) as association:
        yield DimseChannel(home, peer, association)
