"""Findings with references to their DICOM images, as analysis stores them and reports show them."""

import datetime
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from itertools import starmap, zip_longest
from typing import Any, Literal

from pydantic import TypeAdapter

from ophtha_daemon.models.findings import Finding, Measurement, Modality, Outcome
from ophtha_daemon.models.reasons import get_reason_code, load_reason, load_rejections

Eye = Literal["R", "L"]

MANUFACTURER = "Ophtha"
"""The Manufacturer of every object that Ophtha writes. Intake recognises its own reports by it."""


@dataclass(frozen=True)
class ImageReference:
    sop_instance_uid: str
    frame: int | None = None
    """1-based. None means the entire object: a single-frame image or a volume."""


@dataclass(frozen=True)
class EyeResult:
    eye: Eye | None
    """None if laterality is unknown. Such images give one result per series."""
    finding: Finding
    sources: tuple[tuple[ImageReference, ...], ...]
    """For each image index in `finding`: one reference, or one per B-scan of a split volume."""
    series_uid: str | None = None
    """Set only if `eye` is None."""
    contradicted_eye: Eye | None = None
    """The eye that the headers state, if `eye` is None because the anatomy contradicts them."""

    @property
    def eye_key(self) -> str:
        return get_eye_key(self.eye, self.series_uid, self.contradicted_eye)


@dataclass(frozen=True)
class Prior:
    """The same eye's result at an earlier visit."""

    date: datetime.date
    outcome: Outcome
    vcdr: Measurement | None = None
    """With the current visit's `vcdr_offset`, if one bundle measured both."""
    flagged_count: int = 0
    vcdr_change: float | None = None
    """The current vCDR minus this visit's. None if the two visits cannot be compared."""
    is_changed: bool = False
    """Whether `vcdr_change` exceeds the measured repeatability."""
    incomparable_reason: str | None = None
    """Why `vcdr_change` is None although both visits have a vCDR, as a lower-case phrase."""
    exam_id: int | None = None
    analysis_id: int | None = None
    is_signed: bool = False
    """Whether `outcome` is a clinician's conclusion."""


@dataclass(frozen=True)
class MissingObject:
    """An object that could be evidence for an exam and is not among its inputs. None means unknown."""

    sop_instance_uid: str
    reason: str
    modality: Modality | None
    eye: Eye | None
    series_uid: str | None
    frame_count: int | None


_RESULTS = TypeAdapter(list[EyeResult])
MISSING_OBJECTS = TypeAdapter(list[MissingObject])


def get_eye_key(eye: str | None, series_uid: str | None, contradicted_eye: str | None) -> str:
    """Return the key of an eye within its exam: R, L or, if the eye is not stated, the series UID.

    The two eyes of one series whose labels the anatomy contradicts get separate keys.
    """
    return f"{series_uid}-{contradicted_eye}" if contradicted_eye else eye or series_uid or ""


def remove_measurements(result: EyeResult, sop_instance_uids: Collection[str]) -> EyeResult:
    """Return `result` without the disc measurements of the photographs with `sop_instance_uids`."""
    retained = tuple(
        disc
        for disc in result.finding.measurements
        if result.sources[disc.image_index][0].sop_instance_uid not in sop_instance_uids
    )
    return replace(result, finding=replace(result.finding, measurements=retained))


def serialize_results(results: Sequence[EyeResult]) -> list[Any]:
    values: list[Any] = _RESULTS.dump_python(list(results), mode="json", by_alias=True)
    for value, result in zip(values, results, strict=True):
        value["finding"]["reason_codes"] = list(map(get_reason_code, result.finding.reasons))
        value["finding"]["rejected_codes"] = {
            str(index): get_reason_code(reason) for index, reason in result.finding.rejected.items()
        }
    return values


def deserialize_results(values: list[Any]) -> list[EyeResult]:
    results = []
    for value, result in zip(values, _RESULTS.validate_python(values), strict=True):
        pairs = zip_longest(result.finding.reasons, value["finding"].get("reason_codes", ()))
        finding = replace(
            result.finding,
            reasons=tuple(starmap(load_reason, pairs)),
            rejected=load_rejections(value["finding"]),
        )
        results.append(replace(result, finding=finding))
    return results
