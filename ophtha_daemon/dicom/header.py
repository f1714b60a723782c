"""Lenient access to the header of a DICOM file. No pixel data is read."""

import datetime
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, cached_property, lru_cache
from pathlib import Path
from typing import Any

from pydicom import Dataset, config
from pydicom.dataelem import RawDataElement, convert_raw_data_element
from pydicom.multival import MultiValue
from pydicom.sequence import Sequence as ItemSequence
from pydicom.tag import Tag
from pydicom.uid import UID

from ophtha_daemon.dicom.datetimes import DAY_START_HOUR, parse_datetime, to_site_time
from ophtha_daemon.dicom.parsing import parse_header
from ophtha_daemon.models.errors import UnreadableImageError

# pydicom would otherwise quote each invalid value, names included, in a warning.
config.settings.reading_validation_mode = config.IGNORE

MAX_AGE = 120
_AGE_UNITS_PER_YEAR = {"D": 365.25, "W": 365.25 / 7, "M": 12, "Y": 1}
PHANTOM_MARK = "Ophtha phantom"
"""The DeviceSerialNumber of a synthetic image."""

_MAX_TEXT_LENGTH = 256
_NUMBER = re.compile(r"[+-]?\d{1,15}(\.\d*)?")
_CHARSET_INDEPENDENT_VRS = frozenset(("CS", "DA", "DS", "DT", "IS", "TM", "UI", "UL", "US"))
_get_tag = cache(Tag)
_OFFSET = "TimezoneOffsetFromUTC"
_DATES = (
    ("AcquisitionDate", "AcquisitionTime"),
    ("ContentDate", "ContentTime"),
    ("SeriesDate", "SeriesTime"),
    ("StudyDate", "StudyTime"),
)


@dataclass(frozen=True)
class Header:
    path: Path
    dataset: Dataset
    has_pixels: bool

    def get_text(self, attribute: str) -> str:
        return get_text(self.dataset, attribute)

    def get_number(self, attribute: str) -> float | None:
        return get_number(self.dataset, attribute)

    def get_nested_items(self, sequence: str) -> list[Dataset]:
        return get_items([self.dataset], sequence)

    def get_functional_groups(self, attribute: str) -> list[Dataset]:
        """Return the shared items of the functional group `attribute`, then the per-frame ones."""
        sequences = "SharedFunctionalGroupsSequence", "PerFrameFunctionalGroupsSequence"
        return get_items(get_items([self.dataset], *sequences), attribute)

    @property
    def uid(self) -> str:
        return self.get_text("SOPInstanceUID")

    @property
    def frame_count(self) -> int:
        return max(1, int(self.get_number("NumberOfFrames") or 1))

    @property
    def is_colour(self) -> bool:
        is_palette = self.get_text("PhotometricInterpretation") == "PALETTE COLOR"
        return is_palette or self.get_number("SamplesPerPixel") == 3

    @property
    def device(self) -> str:
        """Includes the serial number or station, since two units of one model can drift independently."""
        unit = self.get_text("DeviceSerialNumber") or self.get_text("StationName")
        names = self.get_text("Manufacturer"), self.get_text("ManufacturerModelName"), unit and f"({unit})"
        return " ".join(filter(None, names))

    @property
    def is_phantom(self) -> bool:
        return self.get_text("DeviceSerialNumber") == PHANTOM_MARK

    @property
    def stack_positions(self) -> list[float]:
        """The InStackPositionNumber of each frame; empty unless every frame has one."""
        items = self.get_functional_groups("FrameContentSequence")
        numbers = (get_number(item, "InStackPositionNumber") for item in items)
        positions = [number for number in numbers if number is not None]
        return positions if len(positions) == self.frame_count else []

    @property
    def acquired_at(self) -> datetime.datetime | None:
        """From the acquisition attributes only; the other timestamps may be those of an export."""
        value = self.get_text("AcquisitionDateTime")
        return parse_datetime(value[:8], value[8:], self.get_text(_OFFSET)) or self._read_timestamp(_DATES[0])

    def _read_timestamp(self, attributes: tuple[str, str]) -> datetime.datetime | None:
        return parse_datetime(*map(self.get_text, (*attributes, _OFFSET)))

    @cached_property
    def taken_at(self) -> datetime.datetime | None:
        """The best estimate of the acquisition time, with its UTC offset if one is stated."""
        if acquired_at := self.acquired_at:
            return acquired_at
        timestamps = [timestamp for pair in _DATES[1:] if (timestamp := self._read_timestamp(pair))]
        # A derived or captured image may carry the date of its export, years after the visit.
        is_secondary_capture = "Secondary" in UID(self.get_text("SOPClassUID")).name
        if is_secondary_capture or self.get_text("ImageType").startswith("DERIVED"):
            return min(timestamps, key=datetime.datetime.date, default=None)
        return next(iter(timestamps), None)

    @property
    def exam_date(self) -> datetime.date | None:
        """The acquisition date, or StudyDate for an image from the next day before `DAY_START_HOUR`."""
        timestamps = self.taken_at, self._read_timestamp(_DATES[-1])
        taken_at, study_time = (to_site_time(timestamp, self.get_text(_OFFSET)) for timestamp in timestamps)
        if taken_at and study_time and (taken_at.date() - study_time.date()).days == 1:
            return (study_time if taken_at.hour < DAY_START_HOUR else taken_at).date()
        return taken_at.date() if taken_at else None

    @property
    def patient_age(self) -> float | None:
        """In years, on `exam_date`. Placeholders, which give an age of 0 or above `MAX_AGE`, are ignored."""
        date, birth = self.exam_date, parse_datetime(self.get_text("PatientBirthDate"), "", "")
        ages = []
        if date and birth:  # Whole years are counted by anniversary, so that the 18th birthday is exact.
            months = 12 * (date.year - birth.year) + date.month - birth.month + (date.day - birth.day) / 31
            ages.append(months / 12)
        if match := re.fullmatch(r"(\d{1,3}) ?([DWMY]?)", self.get_text("PatientAge").upper()):
            ages.append(int(match[1]) / _AGE_UNITS_PER_YEAR[match[2] or "Y"])
        return next((age for age in ages if 0 < age <= MAX_AGE), None)


def read_header(path: Path) -> Header:
    """Raise `UnreadableImageError` for a file that is not DICOM, or whose header is corrupt or too large."""
    with path.open("rb") as file:
        if not _has_dicom_prefix(file.read(132)):
            raise UnreadableImageError("not a DICOM file")
        return Header(path, *parse_header(file))


def try_read_header(path: Path) -> Header | None:
    """Return None if the file at `path` is missing or unreadable."""
    try:
        return read_header(path)
    except FileNotFoundError, IsADirectoryError, UnreadableImageError:
        return None


def is_dicom(path: Path) -> bool:
    with path.open("rb") as file:
        return _has_dicom_prefix(file.read(132))


def get_text(dataset: Dataset, attribute: str) -> str:
    """Return the value of a keyword or tag, multiple values joined by backslashes; "" if unreadable."""
    with suppress(Exception):  # As in `_get_value`; a person name is decoded by `str`.
        if (element := dataset.get_item(_get_tag(attribute), keep_deferred=True)) is None:
            return ""
        is_cacheable = element.VR in _CHARSET_INDEPENDENT_VRS and element.value is not None
        if isinstance(element, RawDataElement) and is_cacheable and element.length <= _MAX_TEXT_LENGTH:
            return _convert_raw_text(element._replace(value_tell=0))
        return _format_value(dataset[element.tag].value)
    return ""


def get_items(parents: Sequence[Dataset], *sequences: str) -> list[Dataset]:
    """Return the items of all `sequences` in all `parents`. A malformed sequence has none."""
    values = (_get_value(parent, sequence) for parent in parents for sequence in sequences)
    return [item for value in values if isinstance(value, ItemSequence) for item in value]


def get_number(dataset: Dataset, attribute: str) -> float | None:
    text = get_text(dataset, attribute)
    return float(text) if text and _NUMBER.fullmatch(text) else None


@lru_cache(maxsize=256)
def _convert_raw_text(element: RawDataElement) -> str:
    """Cached, because the frames of a series share most values and pydicom converts them slowly."""
    return _format_value(convert_raw_data_element(element).value)


def _format_value(value: Any) -> str:
    if isinstance(value, bytes):
        value = value.decode("latin-1")
    elif isinstance(value, MultiValue | ItemSequence):
        value = "\\".join(map(str, value))
    # pydicom leaves the escape sequence of ISO 2022 IR 58 in the text.
    return "" if value is None else re.sub(r"\0|\x1b\$\)A", "", str(value)).strip()[:_MAX_TEXT_LENGTH]


def _get_value(dataset: Dataset, attribute: str) -> Any:
    if (tag := _get_tag(attribute)) not in dataset:
        return None
    try:
        return dataset[tag].value
    except Exception:  # pydicom parses a value on first access. A malformed one counts as absent.
        return None


def _has_dicom_prefix(prefix: bytes) -> bool:
    """Accept a preamble or, as in legacy exports, a first element of group 2 or 8 at offset 0."""
    return prefix[128:132] == b"DICM" or (prefix[:2] in (b"\x02\x00", b"\x08\x00") and prefix[3:4] == b"\x00")
