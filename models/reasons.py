"""Stable codes for display text that explains a result, a rejected image or a skipped object."""

from enum import StrEnum
from typing import Any, Self


class ReasonCode(StrEnum):
    """The values are stored and public, and must not change. `docs/reports.md` defines them."""

    UNKNOWN = "unknown"
    NO_USABLE_IMAGES = "no_usable_images"
    TOO_FEW_FRAMES = "too_few_frames"
    MISSING_EVIDENCE = "missing_evidence"
    OBJECT_NOT_READ = "object_not_read"
    POSSIBLE_DISEASE = "possible_disease"
    CONFLICTING_EVIDENCE = "conflicting_evidence"
    INCONCLUSIVE = "inconclusive"
    NOT_CALIBRATED = "not_calibrated"
    DEVICE_NOT_VALIDATED = "device_not_validated"
    DEVICE_FAILED_VALIDATION = "device_failed_validation"
    AGE_NOT_SUPPORTED = "age_not_supported"
    WRONG_IMAGE_TYPE = "wrong_image_type"
    TOO_SMALL = "too_small"
    LOW_SIGNAL = "low_signal"
    OVEREXPOSED = "overexposed"
    NOISY = "noisy"
    BLURRED = "blurred"
    COMPRESSION_ARTIFACTS = "compression_artifacts"
    WRONG_COLOURS = "wrong_colours"
    OBSCURED = "obscured"
    BAD_FRAMING = "bad_framing"
    OUT_OF_DISTRIBUTION = "out_of_distribution"
    UNSUPPORTED_FUNDUS = "unsupported_fundus"
    UNSUPPORTED_OCT = "unsupported_oct"
    UNSUPPORTED_IVCM = "unsupported_ivcm"
    UNSUPPORTED_MACULA = "unsupported_macula"
    UNSUPPORTED_DISC = "unsupported_disc"
    UNSUPPORTED_WIDE_FIELD = "unsupported_wide_field"
    UNREADABLE = "unreadable"
    UNDECODABLE = "undecodable"
    UNSUPPORTED_EXPORT = "unsupported_export"
    INCOMPLETE_VOLUME = "incomplete_volume"
    FILE_MISSING = "file_missing"
    OVER_LIMIT = "over_limit"
    NOT_STORED = "not_stored"
    BUILT_IN_RULE = "built_in_rule"
    SITE_ROUTE = "site_route"
    IGNORED_BY_ROUTE = "ignored_by_route"
    MODALITY_UNKNOWN = "modality_unknown"
    NOT_DICOM = "not_dicom"
    NO_PIXELS = "no_pixels"
    UNSUPPORTED_SOP_CLASS = "unsupported_sop_class"
    OWN_REPORT = "own_report"
    STUDY_CONFLICT = "study_conflict"
    PATIENT_CONFLICT = "patient_conflict"
    UID_EXAM_CONFLICT = "uid_exam_conflict"
    UID_EYE_CONFLICT = "uid_eye_conflict"
    UID_PIXEL_CONFLICT = "uid_pixel_conflict"
    SUPERSEDED = "superseded"
    UNASSIGNED = "unassigned"


class Reason(str):
    """Display text with a `code`. String operations and JSON drop the code, and `==` ignores it."""

    code: ReasonCode

    def __new__(cls, code: ReasonCode, message: str) -> Self:
        reason = super().__new__(cls, message)
        reason.code = code
        return reason

    def __getnewargs__(self) -> tuple[ReasonCode, str]:  # type: ignore[override]
        return self.code, str(self)


LEGACY_CODES = {
    "unlike the images that the model was trained on; check the device and the kind of image": (
        ReasonCode.OUT_OF_DISTRIBUTION
    ),
    "pixel data is corrupt, truncated or an unsupported export; send it again as standard DICOM": (
        ReasonCode.UNDECODABLE
    ),
    "its file is no longer in the spool; send it again": ReasonCode.FILE_MISSING,
    "the model was trained without photographs": ReasonCode.UNSUPPORTED_FUNDUS,
    "the model was trained without OCT volumes": ReasonCode.UNSUPPORTED_OCT,
    "the model was trained without such images": ReasonCode.UNSUPPORTED_IVCM,
    "the scan covers the macula, and the model knows the optic disc": ReasonCode.UNSUPPORTED_MACULA,
    "the scan covers the macula, and the model knows a wide field": ReasonCode.UNSUPPORTED_MACULA,
    "the scan covers the optic disc, and the model knows the macula": ReasonCode.UNSUPPORTED_DISC,
    "the scan covers the optic disc, and the model knows a wide field": ReasonCode.UNSUPPORTED_DISC,
    "the scan covers a wide field, and the model knows the macula": ReasonCode.UNSUPPORTED_WIDE_FIELD,
    "the scan covers a wide field, and the model knows the optic disc": ReasonCode.UNSUPPORTED_WIDE_FIELD,
    "one of Ophtha's own reports": ReasonCode.OWN_REPORT,
    "one study under two patient IDs": ReasonCode.STUDY_CONFLICT,
    "one patient ID with two names or birth dates": ReasonCode.PATIENT_CONFLICT,
    "one image UID under two patients, studies or dates": ReasonCode.UID_EXAM_CONFLICT,
    "one image UID with two statements of the eye": ReasonCode.UID_EYE_CONFLICT,
    "one image UID with two pictures": ReasonCode.UID_PIXEL_CONFLICT,
}
"""The texts that release 0.1.0 stored without a code and that logic depends on. Never edit them."""


def load_reason(message: str, stored_code: str | None) -> Reason:
    """Rebuild a stored reason. `stored_code` is None in data from release 0.1.0."""
    code = ReasonCode(stored_code) if stored_code else LEGACY_CODES.get(message, ReasonCode.UNKNOWN)
    return Reason(code, message)


def get_reason_code(reason: str | None) -> ReasonCode | None:
    """Return the code of `reason`: `UNKNOWN` for a plain string, and None if `reason` is None or empty."""
    if isinstance(reason, Reason):
        return reason.code
    return ReasonCode.UNKNOWN if reason else None


def load_rejections(stored: dict[str, Any]) -> dict[int, str]:
    """Rebuild the reasons by image index from the keys `rejected` and, if present, `rejected_codes`."""
    codes = stored.get("rejected_codes", {})
    return {int(index): load_reason(text, codes.get(index)) for index, text in stored["rejected"].items()}
