"""Delivery of HL7 v2 messages over MLLP. A receiver's free text may quote patient data, so none is kept."""

import re
import socket
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext, suppress

import hl7

from ophtha_daemon.core.record_settings import Hl7Destination
from ophtha_daemon.delivery.hl7_messages import encode_message
from ophtha_daemon.delivery.record_transport import open_message
from ophtha_daemon.delivery.transport import DeliveryResult, RejectedError
from ophtha_daemon.dicom import client
from ophtha_daemon.dicom.client import PeerUnavailableError, PeerUnreachableError
from ophtha_daemon.store.home import Home
from ophtha_daemon.store.tables import Delivery

_START_BLOCK, _END_BLOCK = b"\x0b", b"\x1c"
_MAX_REPLY_BYTES = 2**20
_NEXT_REPLY_TIMEOUT_SECONDS = 2
_ACCEPT_CODES, _REJECT_CODES = ("AA", "CA"), ("AE", "AR", "CE", "CR")


class MllpTransport:
    """Uses one connection per message, so that a late reply cannot be read as the next message's."""

    def __init__(self, home: Home, destination: Hl7Destination) -> None:
        self._home, self._destination = home, destination

    def open_connection(self) -> AbstractContextManager[None]:
        return nullcontext()

    def open_socket(self) -> socket.socket:
        settings, directory = self._home.settings, self._home.directory
        try:
            return client.open_socket(
                settings.tls, directory, self._destination, settings.delivery.timeout_seconds
            )
        except PeerUnavailableError as error:
            raise PeerUnreachableError(str(error)) from None

    def send_artifact(self, delivery: Delivery) -> DeliveryResult:
        with (
            self.open_socket() as connection,
            open_message(self._home, delivery, with_pdf=self._destination.pdf) as message,
        ):
            deadline = time.monotonic() + self._home.settings.delivery.timeout_seconds
            try:
                connection.sendall(
                    _START_BLOCK + encode_message(message, self._destination) + _END_BLOCK + b"\r"
                )
                _wait_for_acknowledgement(connection, message.id, deadline)
            except OSError as error:
                raise PeerUnavailableError(client.describe_failure(error)) from None
        return DeliveryResult()


def _wait_for_acknowledgement(connection: socket.socket, control_id: str, deadline: float) -> None:
    """Return only after AA or CA for `control_id`. Other replies may precede it."""
    error_message = "no acknowledgement; check its port, and that both ends agree on TLS"
    for reply in _iter_replies(connection, deadline):
        code, acknowledged_id, error_code = _parse_acknowledgement(reply)
        if code not in _ACCEPT_CODES + _REJECT_CODES:
            error_message = "its reply is not an HL7 acknowledgement; check its port"
        elif acknowledged_id != control_id:
            error_message = f"it answers {code} for another message; MSA-2 must repeat MSH-10"
        elif code in _REJECT_CODES:
            condition = f" with error {error_code}" if re.fullmatch(r"[12]0[0-7]", error_code) else ""
            raise RejectedError(f"it answers {code}{condition} to message {control_id}; see its log")
        else:
            return
    raise PeerUnavailableError(error_message)


def _iter_replies(connection: socket.socket, deadline: float) -> Iterator[bytes]:
    """Yield frames until the connection closes or `deadline` passes, then any unframed remainder."""
    buffer, byte_count = b"", 0
    with suppress(TimeoutError):
        while (remaining_seconds := deadline - time.monotonic()) > 0:
            connection.settimeout(remaining_seconds)
            if not (data := connection.recv(65536)):
                break
            if (byte_count := byte_count + len(data)) > _MAX_REPLY_BYTES:
                raise PeerUnavailableError(f"its reply exceeds {_MAX_REPLY_BYTES} bytes; check its port")
            *frames, buffer = (buffer + data).split(_END_BLOCK)
            for frame in frames:
                deadline = min(deadline, time.monotonic() + _NEXT_REPLY_TIMEOUT_SECONDS)
                yield frame.rpartition(_START_BLOCK)[2]
    if buffer.strip():
        yield b""  # Its MSA-2 could be truncated.


def _parse_acknowledgement(reply: bytes) -> tuple[str, str, str]:
    """Return MSA-1, MSA-2 and ERR-3 (table 0357). A missing or unparsable value is empty."""
    values = dict.fromkeys(("MSA.F1", "MSA.F2", "ERR.F3"), "")
    with suppress(Exception):  # The parser raises many types for malformed input.
        # The three values are ASCII in every character set that a receiver may reply in.
        parsed = hl7.parse(re.sub(r"[\r\n]+", "\r", reply.decode("ascii", errors="ignore")))
        for key in values:
            values[key] = parsed[key].strip()
    code, control_id, error_code = values.values()
    return code, control_id, error_code
