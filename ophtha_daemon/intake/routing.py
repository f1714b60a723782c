"""The modality, eye and region of an object, or its skip reason: site routes, then built-in rules."""

from dataclasses import dataclass
from fnmatch import fnmatchcase

from pydicom.uid import UID

from ophtha_daemon.core.results import MANUFACTURER, Eye
from ophtha_daemon.core.settings import LimitSettings, Route, Settings
from ophtha_daemon.dicom.header import Header, get_text
from ophtha_daemon.dicom.image_type import ANALYSED_CLASSES, HeaderClassifier, extract_tokens
from ophtha_daemon.dicom.laterality import get_eye
from ophtha_daemon.models.findings import Modality, Region
from ophtha_daemon.models.reasons import Reason, ReasonCode

OWN_REPORT = Reason(ReasonCode.OWN_REPORT, "one of Ophtha's own reports")
WRAPPED_DEVICE_CODES = {
    Modality.FUNDUS: ("FUNDUS-DEVICE", "99OPHTHA", "Fundus imaging device"),
    Modality.IVCM: ("IVCM-DEVICE", "99OPHTHA", "Corneal confocal microscope"),
}
"""DICOM has no code for the second, and its Fundus Camera requires a PixelSpacing, which plain files lack."""
_VENDOR_DATA = "unsupported export: vendor data; ask for a standard image export"

_REQUIRED = {
    "SOPClassUID": "SOP class",
    "SOPInstanceUID": "SOP instance UID",
    "StudyInstanceUID": "study UID",
    "SeriesInstanceUID": "series UID",
}
_ZEISS_RAW_GROUP = 0x0407


@dataclass(frozen=True)
class Routing:
    modality: Modality | None
    """None for an object that is skipped."""
    reason: str
    eye: Eye | None = None
    region: Region | None = None


def route_object(header: Header, settings: Settings, calling_ae: str = "") -> Routing:
    if reason := get_unusable_reason(header, settings.limits):
        return Routing(None, reason)
    return route_by_type(header, settings, calling_ae)


def route_by_type(header: Header, settings: Settings, calling_ae: str) -> Routing:
    """Route by the image type that `header` states, whether or not the object is usable."""
    wrapped_modality = _get_wrapped_modality(header)
    routes = () if wrapped_modality else settings.routes  # A copy from the PACS must join the same exam.
    matches = (pair for pair in enumerate(routes, 1) if _matches_route(pair[1], header, calling_ae))
    number, rule = next(matches, (0, None))
    classifier = HeaderClassifier(header)
    modality = wrapped_modality or classifier.modality
    reason = Reason(ReasonCode.BUILT_IN_RULE, "built-in rule")
    if rule and rule.treat_as == "ignore":
        return Routing(None, Reason(ReasonCode.IGNORED_BY_ROUTE, f"ignored by route {number}"))
    if rule and rule.treat_as:
        modality, reason = Modality(rule.treat_as), Reason(ReasonCode.SITE_ROUTE, f"route {number}")
    if modality is None:
        name = UID(classifier.sop_class).name.removesuffix(" Storage")
        message = f"{name} whose header does not say what it shows; a route can say so"
        return Routing(None, Reason(ReasonCode.MODALITY_UNKNOWN, message))
    allowed_tokens = extract_tokens(" ".join(rule.tags.values())) if rule and rule.treat_as else set()
    if skip_reason := classifier.get_skip_reason(modality, allowed_tokens):
        return Routing(None, Reason(ReasonCode.WRONG_IMAGE_TYPE, skip_reason))
    region = ((rule and rule.region) or classifier.region) if modality is Modality.OCT else None
    return Routing(modality, reason, get_eye(header, rule.eye_from if rule else None), region)


def _get_wrapped_modality(header: Header) -> Modality | None:
    """Return the modality of a plain file that Ophtha has wrapped, or None for any other object."""
    for item in header.get_nested_items("AcquisitionDeviceTypeCodeSequence"):
        code = get_text(item, "CodeValue"), get_text(item, "CodingSchemeDesignator")
        return next((modality for modality, own in WRAPPED_DEVICE_CODES.items() if own[:2] == code), None)
    return None


def _matches_route(rule: Route, header: Header, calling_ae: str) -> bool:
    pairs = [(header.get_text(tag), pattern) for tag, pattern in rule.tags.items()]
    pairs.append((calling_ae, rule.calling_ae))
    # As in DICOM queries, only * and ? are wildcards.
    return all(fnmatchcase(value.upper(), pattern.upper().replace("[", "[[]")) for value, pattern in pairs)


def get_unusable_reason(header: Header, limits: LimitSettings) -> str | None:
    """Return a skip reason that no route can override, or None."""
    if header.get_text("Manufacturer") == MANUFACTURER and not header.has_pixels:
        return OWN_REPORT
    if missing := [name for attribute, name in _REQUIRED.items() if not header.get_text(attribute)]:
        return Reason(ReasonCode.UNREADABLE, f"no {missing[0]} in the header, so not a complete DICOM object")
    sop_class = UID(header.get_text("SOPClassUID"))
    if is_vendor_data(header):
        return Reason(ReasonCode.UNSUPPORTED_EXPORT, _VENDOR_DATA)
    name = "private class" if sop_class.is_private else sop_class.name.removesuffix(" Storage")
    if not header.has_pixels:
        suffix = ": truncated or an unsupported export" if sop_class in ANALYSED_CLASSES else ""
        return Reason(ReasonCode.NO_PIXELS, f"no pixels ({name}){suffix}")
    if sop_class not in ANALYSED_CLASSES:
        return Reason(ReasonCode.UNSUPPORTED_SOP_CLASS, f"not a kind of image that is analysed ({name})")
    pixel_count = (header.get_number("Rows") or 0) * (header.get_number("Columns") or 0)
    sample_bytes = (header.get_number("BitsAllocated") or 8) / 8 * (3 if header.is_colour else 1)
    byte_count = max(pixel_count * header.frame_count * sample_bytes, header.path.stat().st_size)
    return get_size_limit_reason(limits, pixel_count, header.frame_count, byte_count)


def get_size_limit_reason(
    limits: LimitSettings, pixel_count: float, frame_count: int, byte_count: float
) -> str | None:
    """`pixel_count` is that of one frame."""
    if pixel_count > (megapixels := limits.frame_megapixels) * 1e6:
        return Reason(ReasonCode.OVER_LIMIT, f"over the limit of {megapixels} megapixels a frame")
    if frame_count > limits.frames:
        return Reason(ReasonCode.OVER_LIMIT, f"over the limit of {limits.frames} frames")
    return describe_size_limit(limits) if byte_count > limits.object_megabytes * 2**20 else None


def is_vendor_data(header: Header) -> bool:
    return not header.has_pixels and any(tag.group == _ZEISS_RAW_GROUP for tag in header.dataset.keys())  # noqa: SIM118


def describe_size_limit(limits: LimitSettings) -> str:
    return Reason(ReasonCode.OVER_LIMIT, f"over the limit of {limits.object_megabytes} MB an object")
