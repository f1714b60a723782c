"""The patient, date, eye, modality and frame number that a file's path states."""

import contextlib
import datetime
import posixpath
import re
import unicodedata
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

from ophtha_daemon.core.watch_settings import PLACEHOLDER
from ophtha_daemon.datasets.name_parsing import parse_eye
from ophtha_daemon.models.findings import Modality

MAX_ID_LENGTH = 64

_MONTHS = "jan feb mar apr may jun jul aug sep oct nov dec".split()  # noqa: SIM905
_MODALITIES = dict.fromkeys(("fundus", "cfp"), Modality.FUNDUS) | dict.fromkeys(
    ("ivcm", "confocal", "rcm"), Modality.IVCM
)
_YEAR, _SEPARATOR = r"(?:19|20)\d\d", r"[-_. /]"
_MONTH_NAME = rf"(?:{'|'.join(_MONTHS)})[a-z]*"
_ISO_DATE = rf"{_YEAR}(?:[01]\d[0-3]\d|{_SEPARATOR}\d\d?{_SEPARATOR}\d\d?)"
_TIME = r"[0-2]\d[-_.:]?[0-5]\d[-_.:]?[0-5]\d"
_FIELDS = {
    "patient": r"[^/]+?",
    "date": rf"{_ISO_DATE}|\d\d?[-_. ]\d\d?[-_. ]{_YEAR}|\d\d?[-_. ]?{_MONTH_NAME}[-_. ]?{_YEAR}",
    "year": _YEAR,
    "month": r"\d\d",
    "day": r"\d\d",
    "eye": r"(?:right|left)(?:[-_ ]?eye)?|o\.?[ds]\.?|[rl]e?",
    "modality": "|".join(_MODALITIES),
}
_EYE_TOKEN = re.compile(r"(?<![a-z])(?:right|left|od|os)(?![a-z])")
_COPY_MARK = re.compile(r"^copy (?:\(\d+\) )?of |[-_ ]+\(?(?:copy|kopie|copie|copia)\b[ (\d)]*$")
_TIMESTAMP = re.compile(rf"(?<!\d){_ISO_DATE}(?:[-_ t]?({_TIME}))?(?!\d)")
_DEPTH = re.compile(r"\d+(?:\.\d+)? ?[uμ]m(?![a-z])")
_NUMBER_RANGE = 10**9  # InstanceNumber is a signed 32-bit integer.


@dataclass(frozen=True)
class PathFields:
    """`patient_id` and `date` are either both stated or both absent."""

    patient_id: str = ""
    date: datetime.date | None = None
    eye: str | None = None
    modality: Modality | None = None


class FramePosition(NamedTuple):
    series_name: str
    series_number: int
    frame_number: int


def parse_path(pattern: str, path: str) -> PathFields:
    """Match the start of `path`. If only the components up to the patient and date match, return those."""
    path = unicodedata.normalize("NFC", path)
    match = next(filter(None, (expression.fullmatch(path) for expression in _compile_pattern(pattern))), None)
    values = match.groupdict() if match else {}
    patient_id = values.get("patient", "").strip()
    if not (match and is_valid_patient_id(patient_id) and (date := _parse_date(values))):
        return PathFields()
    eye = parse_eye(values.get("eye", ""))
    if any(parse_eye(token) != eye for token in _EYE_TOKEN.findall(values["remainder"].casefold())):
        eye = None
    return PathFields(patient_id, date, eye, _MODALITIES.get(values.get("modality", "").casefold()))


def is_valid_patient_id(text: str) -> bool:
    return 0 < len(text) <= MAX_ID_LENGTH and text.isprintable() and not {"\\", "\ufffd"} & set(text)


def parse_frame_position(path: str) -> FramePosition:
    """Use the name's last number as the frame number, and the path without that number as the series.

    The result depends on no other file, so frames sort in natural order whatever their order of arrival.
    A time of day precedes that number in significance, and a depth counts only if there is no other number.
    """
    parent, name = posixpath.split(path)
    stem, seconds = _COPY_MARK.sub("", posixpath.splitext(name)[0].casefold()), 0
    if timestamp := _TIMESTAMP.search(stem):
        stem = f"{stem[: timestamp.start()]}_{stem[timestamp.end() :]}"
        digits = re.findall(r"\d\d", timestamp[1] or "")
        seconds = sum(int(value) * unit for value, unit in zip(digits, (3600, 60, 1), strict=False))
    if re.search(r"\d", without_depth := _DEPTH.sub("", stem)):
        stem = without_depth
    pieces = re.split(r"(\d+)", stem)
    *other_numbers, last_number = [int(piece) for piece in pieces[1::2]] or [0]
    series_name = f"{parent}/{''.join(pieces[:-2])}*{pieces[-1]}"
    frame_number = seconds * 10_000 + last_number
    return FramePosition(series_name, sum(other_numbers) % _NUMBER_RANGE, frame_number % _NUMBER_RANGE)


@cache
def _compile_pattern(pattern: str) -> list[re.Pattern[str]]:
    """Return an expression for `pattern`, then one for each prefix that has the patient and date."""
    expressions, components = [], pattern.split("/")
    required = set(PLACEHOLDER.findall(pattern)) - {"eye", "modality"}
    while required <= set(PLACEHOLDER.findall(prefix := "/".join(components))):
        text = ""
        for index, piece in enumerate(PLACEHOLDER.split(prefix)):
            if index % 2 == 0:
                text += re.sub(r"(\\\*)+", "[^/]*", re.escape(piece))
            else:
                text += f"(?P<{piece}>{_FIELDS[piece]})"
                text += {"date": rf"(?:[-_ t]?{_TIME})??(?!\d)", "eye": "(?![a-z])"}.get(piece, "")
        expressions.append(re.compile(text + r"(?P<remainder>(?:/.*|\.\w+)?)", re.IGNORECASE | re.DOTALL))
        components.pop()
    return expressions


def _parse_date(values: dict[str, str]) -> datetime.date | None:
    """Return None unless there is exactly one valid interpretation, which is not in the future."""
    text = values.get("date") or "{year}{month}{day}".format_map(values)
    if re.fullmatch(r"\d{8}", text):
        text = f"{text[:4]}-{text[4:6]}-{text[6:]}"
    first, second, third = re.findall(r"\d+|[a-z]+", text.casefold())
    if not second.isdecimal():
        orders = [(third, str(_MONTHS.index(second[:3]) + 1), first)]
    elif len(first) == 4:
        orders = [(first, second, third)]
    else:
        orders = [(third, second, first), (third, first, second)]
    dates = set()
    for order in orders:
        with contextlib.suppress(ValueError):
            dates.add(datetime.date(*map(int, order)))
    tomorrow = datetime.date.today() + datetime.timedelta(days=1)
    return dates.pop() if len(dates) == 1 and max(dates) <= tomorrow else None
