"""The patient and study attributes that report objects copy from the images."""

import datetime
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from pydicom import Dataset
from pydicom.charset import convert_encodings, decode_bytes, encode_string, python_encoding
from pydicom.valuerep import TEXT_VR_DELIMS

from ophtha_daemon.dicom.datetimes import parse_offset
from ophtha_daemon.dicom.header import get_items, get_text
from ophtha_daemon.dicom.issuer import QUALIFIERS_SEQUENCE
from ophtha_daemon.reports.content_items import replace_control_characters
from ophtha_daemon.reports.referenced_images import ReportEvidence
from ophtha_daemon.reports.references import mark_encoded, set_unvalidated

_UTF8 = "ISO_IR 192"
_LATIN1 = "ISO_IR 100"
# Non-conformant as the first value, but devices write them. They cannot encode the PN delimiters.
_EXTENSIONS_ONLY = ("ISO 2022 IR 87", "ISO 2022 IR 159", "ISO 2022 IR 149", "ISO 2022 IR 58")
_ALWAYS_PRESENT = (
    *("PatientName", "PatientID", "PatientBirthDate", "PatientSex"),
    *("StudyInstanceUID", "StudyDate", "StudyTime", "StudyID", "AccessionNumber", "ReferringPhysicianName"),
)
_OPTIONAL = (
    *("IssuerOfPatientID", "TypeOfPatientID", "PatientAge"),
    *("StudyDescription", "InstitutionName", "TimezoneOffsetFromUTC"),
)
_ENTITY_ATTRIBUTES = ("LocalNamespaceEntityID", "UniversalEntityID", "UniversalEntityIDType")
_CODE_ATTRIBUTES = (
    *("CodeValue", "LongCodeValue", "URNCodeValue"),
    *("CodingSchemeDesignator", "CodingSchemeVersion", "CodeMeaning"),
)
_ISSUER_SEQUENCES = (QUALIFIERS_SEQUENCE, "IssuerOfAccessionNumberSequence")
_ITEM_ATTRIBUTES = {
    QUALIFIERS_SEQUENCE: (
        *("UniversalEntityID", "UniversalEntityIDType", "IdentifierTypeCode", "AssigningFacilitySequence"),
        *("AssigningJurisdictionCodeSequence", "AssigningAgencyOrDepartmentCodeSequence"),
    ),
    "IssuerOfAccessionNumberSequence": _ENTITY_ATTRIBUTES,
    "AssigningFacilitySequence": _ENTITY_ATTRIBUTES,
    "AssigningJurisdictionCodeSequence": _CODE_ATTRIBUTES,
    "AssigningAgencyOrDepartmentCodeSequence": _CODE_ATTRIBUTES,
}
_TEXT_ATTRIBUTES = ("TextValue", "PersonName", "VerifyingObserverName", "VerifyingOrganization")
_SEXES = {"M": "M", "MALE": "M", "F": "F", "FEMALE": "F", "O": "O", "OTHER": "O"}
_TIME_PATTERN = r"([01]\d|2[0-3])([0-5]\d([0-5]\d(\.\d{1,6})?)?)?"
_MAX_HEADERS = 20


@dataclass(frozen=True)
class StudyContext:
    attributes: Mapping[str, str]
    character_set: str
    issuer_sequences: Dataset

    @classmethod
    def from_headers(cls, headers: Sequence[Dataset]) -> StudyContext:
        """Use only the most complete header, so that attributes of two identities are never mixed."""
        candidates = []
        for header in headers[:_MAX_HEADERS]:
            attributes, character_set = _read_attributes(header), get_text(header, "SpecificCharacterSet")
            candidates.append(cls(attributes, character_set, _copy_attributes(header, _ISSUER_SEQUENCES)))
        return max(candidates, key=lambda study: sum(map(bool, study._get_values())))

    @property
    def uid(self) -> str:
        return self.attributes["StudyInstanceUID"]

    @property
    def time_zone(self) -> datetime.tzinfo | None:
        """The UTC offset of all dates and times in this study's documents, if the images state one."""
        return parse_offset(self.attributes["TimezoneOffsetFromUTC"])

    @property
    def issuer_name(self) -> str:
        """IssuerOfPatientID or, if that is empty, the UniversalEntityID that qualifies it."""
        qualifiers = get_items([self.issuer_sequences], QUALIFIERS_SEQUENCE)
        universal_id = get_text(qualifiers[0], "UniversalEntityID") if qualifiers else ""
        return self.attributes["IssuerOfPatientID"] or universal_id

    def _get_values(self) -> list[str]:
        nested = (str(element.value) for element in self.issuer_sequences.iterall() if element.VR != "SQ")
        return [*self.attributes.values(), *nested]

    def apply_to(self, document: Dataset) -> Dataset:
        """Add the patient and study attributes to `document`, whose content must be complete."""
        document.SpecificCharacterSet = self._choose_character_set(document).split("\\")
        for keyword, value in self.attributes.items():
            if value or keyword in _ALWAYS_PRESENT:
                set_unvalidated(document, keyword, value)
        document.update(_copy_attributes(self.issuer_sequences, _ISSUER_SEQUENCES))
        return mark_encoded(document)

    def _choose_character_set(self, document: Dataset) -> str:
        """Prefer the study's character set, because an older PACS compares names as bytes."""
        original = self.character_set or _LATIN1
        parts = [part for value in self._get_values() for part in re.split("[=^]", value)]
        is_single = "2022" not in original  # No code extensions.
        is_usable = (
            all(name in python_encoding for name in original.split("\\"))
            and not original.startswith(_EXTENSIONS_ONLY)
            and all(
                text.isascii() or (is_single and _can_encode(text, original))
                for text in _iter_texts(document)
            )
            and all(_can_encode(part, original) for part in parts)
        )
        return original if is_usable else _UTF8


def serialize_study_attributes(headers: Sequence[Dataset]) -> dict[str, Any]:
    """Return the `StudyContext` of each study in `headers` as JSON, by Study Instance UID."""
    studies = map(StudyContext.from_headers, ReportEvidence(headers).studies.values())
    return {
        study.uid: {"SpecificCharacterSet": study.character_set, **study.attributes}
        | _serialize_item(study.issuer_sequences)
        for study in studies
    }


def restore_study_attributes(header: Dataset, serialized: Mapping[str, Any]) -> None:
    """Copy the attributes of its study from the result of `serialize_study_attributes` to `header`."""
    header.update(_deserialize_item(serialized.get(get_text(header, "StudyInstanceUID"), {})))


def _serialize_item(item: Dataset) -> dict[str, Any]:
    return {
        element.keyword: _serialize_item(element[0])
        if element.VR == "SQ"
        else get_text(item, element.keyword)
        for element in item
    }


def _deserialize_item(values: Mapping[str, Any]) -> Dataset:
    item = Dataset()
    for keyword, value in values.items():
        if isinstance(value, str):
            set_unvalidated(item, keyword, value)
        else:
            setattr(item, keyword, [_deserialize_item(value)])
    return item


def _read_attributes(header: Dataset) -> dict[str, str]:
    """Copy identifiers verbatim, even if too long, as the PACS matches on them. Normalise other values."""
    values = {keyword: _read_text(header, keyword) for keyword in _ALWAYS_PRESENT + _OPTIONAL}
    for keyword in ("PatientBirthDate", "StudyDate"):
        values[keyword] = _normalise_date(values[keyword])
    for keyword in ("StudyDescription", "InstitutionName"):
        values[keyword] = values[keyword].replace("\\", "/")[:64]
    values["StudyTime"] = _match_or_empty(_TIME_PATTERN, values["StudyTime"].replace(":", ""))
    values["PatientAge"] = _match_or_empty(r"\d{3}[DWMY]", values["PatientAge"])
    values["PatientSex"] = _SEXES.get(values["PatientSex"].upper(), "")
    values["TypeOfPatientID"] = _match_or_empty("TEXT|RFID|BARCODE", values["TypeOfPatientID"])
    offset = values["TimezoneOffsetFromUTC"].replace(":", "").replace("-0000", "+0000")
    values["TimezoneOffsetFromUTC"] = offset if parse_offset(offset) else ""
    return values


def _read_text(dataset: Dataset, keyword: str) -> str:
    return replace_control_characters(get_text(dataset, keyword))


def _copy_attributes(source: Dataset, keywords: Sequence[str]) -> Dataset:
    """Copy the non-empty attributes in `keywords` as decoded text, with the first item of each sequence."""
    target = Dataset()
    for keyword in keywords:
        if keyword in _ITEM_ATTRIBUTES:
            items = get_items([source], keyword)
            if items and (item := _copy_attributes(items[0], _ITEM_ATTRIBUTES[keyword])):
                setattr(target, keyword, [item])
        elif value := _read_text(source, keyword):
            set_unvalidated(target, keyword, value)
    return target


def _match_or_empty(pattern: str, value: str) -> str:
    return value if re.fullmatch(pattern, value, re.ASCII) else ""


def _normalise_date(value: str) -> str:
    """Accept only year-first dates. An ambiguous `value`, such as 03/04/1961, returns ""."""
    digits = re.sub(r"[-./]", "", _match_or_empty(r"[12]\d{3}[-./]?\d\d[-./]?\d\d", value))
    try:
        datetime.date.fromisoformat(digits)
    except ValueError:
        return ""
    return digits


def _iter_texts(item: Dataset) -> Iterator[str]:
    yield from (str(item.get(keyword, "")) for keyword in _TEXT_ATTRIBUTES)
    for child in (*item.get("ContentSequence", ()), *item.get("VerifyingObserverSequence", ())):
        yield from _iter_texts(child)


def _can_encode(value: str, character_set: str) -> bool:
    if value.isascii():
        return True
    encodings = convert_encodings(character_set.split("\\"))
    # Check this first, because pydicom logs a warning for a character that no encoding contains.
    if not all(any(letter.encode(encoding, "ignore") for encoding in encodings) for letter in value):
        return False
    return decode_bytes(encode_string(value, encodings), encodings, TEXT_VR_DELIMS) == value
