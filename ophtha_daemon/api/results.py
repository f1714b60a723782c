"""Typed forms of the output of `analyze --json` and `exams list --json`. Attributes are named as its keys."""

import datetime
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict

from ophtha_daemon.core.sign_offs import ResultStatus
from ophtha_daemon.models.findings import Modality, Outcome, Task
from ophtha_daemon.models.reasons import ReasonCode


class Record(BaseModel):
    """An immutable JSON object. An undeclared key is retained as an attribute."""

    model_config = ConfigDict(extra="allow", frozen=True, defer_build=True, hide_input_in_errors=True)

    def to_dict(self) -> dict[str, Any]:
        """Return the keys that `--json` prints. Dates and paths remain Python objects."""
        return self.model_dump(by_alias=True, exclude_unset=True)


class Measurement(Record):
    value: int | float
    low: float | None = None
    high: float | None = None


class Measurements(Record):
    vcdr: Measurement | None = None
    """The vertical cup-to-disc ratio; None if the disc was not measured."""
    area_ratio: Measurement | None = None
    rim_ratio: Measurement | None = None
    rim_clock_hour: Measurement | None = None
    disc_diameter_mm: Measurement | None = None
    rim_width_mm: Measurement | None = None


class Prior(Record):
    """The same eye's result at a previous visit."""

    date: datetime.date
    outcome: Outcome
    is_signed: bool = False
    """Whether `outcome` is a clinician's conclusion."""
    measurements: Measurements = Measurements()
    exam: int | None = None
    flagged_count: int = 0
    vcdr_change: float | None = None
    is_changed: bool | None = None
    incomparable_reason: str | None = None


class ImageReference(Record):
    sop_instance_uid: str
    frame: int | None
    """1-based; None for an entire object."""
    path: Path | None = None
    """The input file. Only `analyze_files` sets it."""


class FlaggedImage(ImageReference):
    score: float | None


class RejectedImage(ImageReference):
    reason: str
    reason_code: ReasonCode | None


class EyeResult(Record):
    eye: Literal["R", "L"] | None
    series_uid: str | None
    outcome: Outcome
    """The model's."""
    signed_outcome: Outcome | None = None
    """From the newest current sign-off."""
    label: str
    verdict: str
    reasons: list[str]
    reason_codes: list[ReasonCode | None]
    notes: list[str]
    flagged: list[FlaggedImage]
    rejected: list[RejectedImage]
    measurements: Measurements = Measurements()
    priors: list[Prior] = []
    """Newest first."""


class SignedEye(Record):
    eye: Literal["R", "L"] | None
    eye_key: str
    outcome: Outcome
    note: str
    is_measurement_rejected: bool
    images: int


class SignOff(Record):
    number: int
    revision: int
    account: str
    signer_name: str
    signed_at: str
    """ISO 8601, with the UTC offset."""
    is_current: bool
    """False once its author has amended it, or one of its images was withdrawn."""
    eyes: list[SignedEye]


class Exam(Record):
    id: int
    patient_id: str
    issuer: str
    date: datetime.date | None
    task: Task
    revision: int
    state: str
    images: int
    results: list[EyeResult]
    vcdr_asymmetry: float | None = None
    failure: str | None
    result_status: ResultStatus = ResultStatus.PRELIMINARY
    sign_offs: list[SignOff] = []
    """Newest first."""


class UnassignedObject(Record):
    """An object or file that belongs to no exam."""

    id: int
    sop_instance_uid: str
    study_uid: str | None
    patient_id: str | None
    modality: Modality | None
    eye: str | None
    calling_ae: str
    reason: str | None
    reason_code: ReasonCode | None
    hold: int | None
    path: Path | None = None
    """The input file. Only `analyze_files` sets it."""


class ReportFile(Record):
    exam: int
    """The `id` of the reported exam."""
    path: Path


class ExamListing(Record):
    exams: list[Exam]
    skipped: list[UnassignedObject]
    held: list[UnassignedObject]
    comparing: list[UnassignedObject]
    report_files: list[ReportFile] = []
    """The files that `analyze_files` wrote to `output_path`."""
