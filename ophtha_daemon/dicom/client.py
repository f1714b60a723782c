"""Outgoing associations. Each is used by one thread only."""

import socket
import ssl
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NoReturn, cast

from pydicom.uid import ExplicitVRLittleEndian, ImplicitVRLittleEndian
from pynetdicom import AE, Association, build_context, build_role
from pynetdicom.pdu_primitives import A_ASSOCIATE
from pynetdicom.presentation import PresentationContext
from pynetdicom.transport import T_CONNECT, AddressInformation

from ophtha_daemon.core.record_settings import Hl7Destination
from ophtha_daemon.core.settings import DicomServer, Settings, TlsSettings
from ophtha_daemon.dicom import tls
from ophtha_daemon.dicom.network import PDU_BYTES, POLL_SECONDS, BoundedSocket, create_application_entity
from ophtha_daemon.dicom.storage_scp import install_storage_scp
from ophtha_daemon.dicom.upper_layer import ProtocolError
from ophtha_daemon.models.errors import OphthaError

DEFAULT_SYNTAXES = (ExplicitVRLittleEndian, ImplicitVRLittleEndian)

_MAX_QUEUED_MESSAGES = 16
_MAX_NEGOTIATION_BYTES = 2**19


class PeerUnavailableError(OphthaError):
    """The peer is temporarily unusable. The message is a clause that follows the peer's name."""


class PeerUnreachableError(PeerUnavailableError):
    """The request did not reach the peer's service, so nothing was stored."""


def build_default_contexts(*sop_classes: str) -> list[PresentationContext]:
    return [build_context(sop_class, list(DEFAULT_SYNTAXES)) for sop_class in sop_classes]


def get_accepted_classes(association: Association) -> set[str]:
    return {str(context.abstract_syntax) for context in association.accepted_contexts}


@contextmanager
def open_association(
    settings: Settings,
    home_directory: Path,
    peer: DicomServer,
    contexts: list[PresentationContext],
    timeout: float,
    scp_classes: Sequence[str] = (),
) -> Iterator[Association]:
    """Yield an association, possibly with no accepted context. `scp_classes` are received by C-GET."""
    entity = create_application_entity(settings.listener.ae_title, timeout, _ClientEntity)
    assert isinstance(entity, _ClientEntity)
    with open_socket(settings.tls, home_directory, peer, entity.connection_timeout) as entity.connection:
        association = entity.associate(
            "127.0.0.1",  # Unused: the socket is already connected.
            peer.port,
            contexts,
            peer.ae_title,
            max_pdu=PDU_BYTES,
            ext_neg=[build_role(sop_class, scp_role=True) for sop_class in scp_classes],
        )
        try:
            if not association.is_established and not association.rejected_contexts:
                raise PeerUnavailableError(_describe_association_failure(association))
            install_storage_scp(association, _reject_store_request)  # It limits the size of every message.
            yield association
            association.release()
        finally:
            if association.is_established:
                association.abort()
            with suppress(OSError):  # Ends the reader thread before the socket is closed.
                socket.socket.shutdown(entity.connection, socket.SHUT_RDWR)
            association.dul.join(timeout)


def describe_failure(error: BaseException) -> str:
    """Return the cause of a connection failure, with a hint."""
    if isinstance(error, ssl.SSLError):
        return tls.describe_failure(error)
    if isinstance(error, socket.gaierror | UnicodeError):
        return "its host name cannot be resolved; check the name and the DNS"
    cause = "no answer in time" if isinstance(error, TimeoutError) else getattr(error, "strerror", None)
    return f"no connection ({(cause or 'closed').lower()}); check that it runs, its address and the firewall"


def get_received_byte_count(association: Association) -> int:
    return cast(_ConnectedSocket, association.dul.socket).received_byte_count


def _reject_store_request(_uid: str) -> NoReturn:
    raise ProtocolError("a C-STORE request arrived outside a retrieval")


def open_socket(
    files: TlsSettings, directory: Path, peer: DicomServer | Hl7Destination, timeout: float | None
) -> socket.socket:
    """Connect to `peer`. pynetdicom would try only one of its addresses, and discard the error."""
    try:
        context = tls.build_client_context(files, directory) if peer.tls else None
        connection = socket.create_connection((peer.host, peer.port), timeout)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if context:
            return context.wrap_socket(connection, server_hostname=peer.certificate_name or peer.host)
    except OphthaError as error:
        raise PeerUnavailableError(str(error).rstrip(".")) from None
    except (OSError, UnicodeError) as error:
        raise PeerUnavailableError(describe_failure(error)) from None
    return connection


def _describe_association_failure(association: Association) -> str:
    # pynetdicom misses a rejection if the connection closes immediately after it.
    response = association.acceptor.primitive or association.dul.peek_next_pdu()
    if isinstance(response, A_ASSOCIATE) and response.result:
        return (
            f"it rejects the association ({response.reason_str.lower()}); "
            f"check its AE title, and that it knows {association.ae.ae_title} at this machine's address"
        )
    if isinstance(failure := cast(BoundedSocket, association.dul.socket).failure, ssl.SSLError):
        return describe_failure(failure)
    return "no answer to the association request; check its port, and that both ends agree on TLS"


class _ClientEntity(AE):
    connection: socket.socket

    def _create_socket(self, assoc: Association, address: AddressInformation, tls_args: Any) -> BoundedSocket:
        assoc.__class__ = _ClientAssociation
        cast(_ClientAssociation, assoc).request_lock = threading.Lock()
        return _ConnectedSocket(assoc, address=address)


class _ConnectedSocket(BoundedSocket):
    received_byte_count = 0

    @property
    def ready(self) -> bool:
        """Apply back-pressure: read nothing while `_MAX_QUEUED_MESSAGES` responses are unconsumed."""
        if self.assoc.dimse.msg_queue.qsize() >= _MAX_QUEUED_MESSAGES:
            time.sleep(POLL_SECONDS)
            return False
        return super().ready

    def recv(self, nr_bytes: int) -> bytearray:
        self.received_byte_count += nr_bytes
        if self.assoc.acceptor.primitive is None and self.received_byte_count > _MAX_NEGOTIATION_BYTES:
            return bytearray()
        return super().recv(nr_bytes)

    def _create_socket(self, address: AddressInformation) -> socket.socket:
        return cast(_ClientEntity, self.assoc.ae).connection

    def connect(self, primitive: T_CONNECT) -> None:
        self._is_connected, primitive.result = True, "Evt2"
        self.provider_queue.put(primitive)
        self._ready.set()


class _ClientAssociation(Association):
    """Runs no reactor thread, which under load can consume a response that the caller waits for."""

    request_lock: threading.Lock
    _is_paused = property(lambda _: True, lambda *_: None)

    def start(self) -> None:
        pass

    def _serve_request(self, *request: Any) -> None:
        """An N-EVENT-REPORT is served on another thread, and its response must precede the release."""
        with self.request_lock:
            super()._serve_request(*request)

    def release(self) -> None:
        with self.request_lock:
            super().release()
