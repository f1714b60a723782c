"""The interface and errors of a transport to a destination."""

from typing import Protocol

from pydicom import Dataset
from pydicom.uid import UID

_ALREADY_STORED = (0x0111, 0xB00E)
"""Duplicate SOP Instance, and the equivalent status of Azure's DICOM service."""


class RejectedError(Exception):
    """The destination did not store this object, but may accept others."""


class TransientError(RejectedError):
    """A failure that does not count toward the retry limit: a lack of resources, or a local read error."""


class UnconfirmedError(RejectedError):
    """The response neither confirms nor rejects the object, so the destination may have stored it."""


class SopClassRejectedError(RejectedError):
    def __init__(self, sop_class: str) -> None:
        super().__init__(f"it does not accept {UID(sop_class).name}")


class Channel(Protocol):
    def store_report(self, report: Dataset) -> None:
        """Store `report`, or raise `RejectedError` or `PeerUnavailableError`."""


def check_failure_status(status: int, sop_class: str) -> None:
    """Raise for a failing C-STORE status or a STOW-RS failure reason (PS3.4 B.2.3, PS3.18 I.2.2).

    A duplicate is a success: Ophtha generated the UID, so a previous send lost only its response.
    """
    if status in _ALREADY_STORED:
        return
    if status == 0x0122 or 0xA800 <= status <= 0xA9FF:
        raise SopClassRejectedError(sop_class)
    if is_out_of_resources(status):
        raise TransientError(f"it answers status 0x{status:04X} (out of resources)")
    raise RejectedError(f"it answers status 0x{status:04X}")


def is_out_of_resources(status: int) -> bool:
    return status >> 8 == 0xA7 or status == 0x0213
