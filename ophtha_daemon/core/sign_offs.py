"""A clinician's signed conclusion on an exam, as the store returns it and reports show it."""

import datetime
from collections.abc import Sequence, Set
from dataclasses import dataclass
from enum import StrEnum

from ophtha_daemon.core.results import Eye
from ophtha_daemon.models.findings import Outcome


class ResultStatus(StrEnum):
    """The status of one revision."""

    PRELIMINARY = "preliminary"
    """A model produced the revision. It may quote an earlier sign-off."""
    FINAL = "final"
    """The revision of an exam's first sign-off."""
    CORRECTED = "corrected"
    """The revision of a later sign-off."""


@dataclass(frozen=True)
class SignedEye:
    eye_key: str
    """As `get_eye_key` returns it."""
    outcome: Outcome
    image_ids: tuple[int, ...]
    """The IDs of the instances that the signer was shown."""
    note: str = ""
    is_measurement_rejected: bool = False
    """Applies to the disc and cup outlines in `image_ids`, and to every value derived from them."""

    @property
    def eye(self) -> Eye | None:
        """None if the laterality is not stated."""
        return "R" if self.eye_key == "R" else "L" if self.eye_key == "L" else None


@dataclass(frozen=True)
class SignOff:
    number: int
    """1 for the exam's first sign-off. A higher number is an amendment or another clinician's addendum."""
    account: str
    signer_name: str
    """The full name as entered: plain text, or a DICOM person name such as `Family^Given`."""
    signed_at: datetime.datetime
    """Timezone-aware."""
    revision: int
    """The number of the revision that carries this sign-off."""
    eyes: tuple[SignedEye, ...]
    """The right eye, the left eye, then series without laterality."""

    @property
    def status(self) -> ResultStatus:
        return ResultStatus.FINAL if self.number == 1 else ResultStatus.CORRECTED

    @property
    def image_ids(self) -> set[int]:
        return {image_id for eye in self.eyes for image_id in eye.image_ids}

    def find_eye(self, eye_key: str) -> SignedEye | None:
        return next((eye for eye in self.eyes if eye.eye_key == eye_key), None)


def select_current_sign_offs(history: Sequence[SignOff], image_ids: Set[int]) -> list[SignOff]:
    """Return each account's last sign-off in `history`, newest first, if `image_ids` has its images."""
    latest = {sign_off.account: sign_off for sign_off in history}.values()
    return sorted((item for item in latest if item.image_ids <= image_ids), key=lambda item: -item.number)
