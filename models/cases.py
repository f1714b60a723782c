"""Model inputs: images, and the labelled cases that group them for training."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from ophtha_daemon.models.findings import Modality, Outcome, Region

Pixels = NDArray[np.uint8]


class Stack(Protocol):
    """A sequence of B-scans that may be decoded lazily. A NumPy array satisfies this protocol."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    def __len__(self) -> int: ...

    def __getitem__(self, indices: NDArray[np.intp], /) -> Pixels:
        """Raises `UnreadableImageError`."""


@dataclass(frozen=True)
class ImageInput:
    """One photograph, OCT volume or confocal frame, decoded on demand.

    `load` is thread-safe, raises `UnreadableImageError`, and returns rows x columns (grey), rows x columns x
    3 (RGB) or B-scans x rows x columns. The model verifies `modality` on the pixels.
    """

    modality: Modality
    load: Callable[[], Pixels]
    run: int = 0
    """Confocal frames are neighbours only within a run: one series or one multi-frame object."""
    region: Region | None = None
    """The retinal region of a volume, if known."""
    name: str = ""
    """The image's origin, for messages about training data. It is never written to a bundle."""
    digest: str = ""
    """The hash of the decoded pixels. Set on every image of a `Case`."""
    open: Callable[[], Stack] | None = None
    """Opens the volume of `load` lazily, where decoding some B-scans costs less than decoding all."""
    preview_key: str = ""
    """Identifies the pixels without decoding them. If set, a model may cache a preview under it."""
    device: str = ""
    """The device's name from a DICOM header or a label sheet; empty if unknown."""
    has_header_device: bool = False
    """Whether `device` is from a DICOM header."""
    pixel_spacing: tuple[float, float] | None = None
    """The width and height of a pixel in millimetres, if the header states them."""
    load_mask: Callable[[], Pixels] | None = None
    """Returns a grader's mask in the photograph's rows and columns: 0 background, 1 disc, 2 cup."""
    mask_digest: str = ""
    """The hash of the mask. Set if `load_mask` is."""
    vcdr: float | None = None
    """A grader's vertical cup-to-disc ratio."""


class Split(StrEnum):
    TRAINING = "training"
    VALIDATION = "validation"
    TEST = "test"


@dataclass(frozen=True)
class Case:
    """One labelled eye on one date. Confocal frames are in acquisition order."""

    source: str
    """The data set, which is the namespace of `patient`."""
    patient: str
    name: str
    label: Outcome
    """`GLAUCOMA` is a partial label: early or advanced. `INDETERMINATE` is no label, as for a suspect."""
    images: tuple[ImageInput, ...] = field(metadata={"alias": "pictures"})
    frame_labels: tuple[bool, ...] = ()
    """Keratitis only: whether each frame shows filaments."""
    is_sequence: bool = True
    """False for a standalone frame from a flat class directory, which trains stage 1 only."""
    split: Split | None = None
    """The split that the data set's layout specifies."""
    is_phantom: bool = False
    eye: str = ""
    """`R`, `L` or empty."""
    age: float | None = None
    """In years, on `date`."""
    sex: str = ""
    """`F`, `M`, `O` or empty."""
    date: str = ""
    """In ISO form, or empty."""
    other_disease: str = ""
    """The name of another disease that was mapped to the healthy label, such as Acanthamoeba."""

    @property
    def is_labelled(self) -> bool:
        """An unlabelled case contributes only its masks and measurements."""
        return self.label is not Outcome.INDETERMINATE

    @property
    def patient_key(self) -> tuple[str, str]:
        return self.source, self.patient


def select_labelled_cases(cases: Iterable[Case]) -> list[Case]:
    return [case for case in cases if case.is_labelled]
