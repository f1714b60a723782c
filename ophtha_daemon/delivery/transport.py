"""The interface between the sender and a destination, and the errors of one delivery."""

from contextlib import AbstractContextManager
from typing import NamedTuple, Protocol

from ophtha_daemon.store.tables import Delivery


class RejectedError(Exception):
    """The destination did not store this artifact, but may accept others."""


class TransientError(RejectedError):
    """A failure that does not count toward the retry limit: a lack of resources, or a local read error."""


class UnconfirmedError(RejectedError):
    """The response neither confirms nor rejects the artifact, so the destination may have stored it."""


class FileLostError(TransientError):
    """The artifact's spool file is missing or truncated."""


class DeliveryResult(NamedTuple):
    confirmation_seconds: float | None = None
    """If set, the delivery stays pending, and is sent again unless it is confirmed within this time."""
    error_message: str = ""
    """Is displayed until that confirmation."""


class Transport(Protocol):
    """One instance serves one destination from one thread. Both methods may raise `PeerUnavailableError`."""

    def open_connection(self) -> AbstractContextManager[object]:
        """Return the context of a batch of `send_artifact` calls."""

    def send_artifact(self, delivery: Delivery) -> DeliveryResult:
        """Send the artifact of `delivery`, or raise `RejectedError`. A repeated send must be harmless."""
