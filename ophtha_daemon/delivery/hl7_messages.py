"""The encoding of a result as an HL7 v2.5.1 ORU^R01 message."""

import base64
import re
from collections.abc import Iterator
from itertools import count

import hl7

from ophtha_daemon.core.record_results import (
    Concept,
    Interpretation,
    Observation,
    OrderStatus,
    OutgoingMessage,
    Patient,
)
from ophtha_daemon.core.record_settings import Hl7Destination
from ophtha_daemon.dicom import issuer as issuers

_APPLICATION = "OPHTHA"
_ESCAPER = hl7.parse(r"MSH|^~\&")
_CONTROL_ESCAPES = {chr(code): f"X{code:02X}" for code in range(32)}
# OBR-25 (table 0123), and OBX-11 (table 0085) of the remaining and the removed observations.
_STATUSES = {
    OrderStatus.PRELIMINARY: ("P", "P", "D"),
    OrderStatus.FINAL: ("F", "F", "D"),
    OrderStatus.CORRECTED: ("C", "C", "D"),
    OrderStatus.CANCELLED: ("X", "X", "D"),
    OrderStatus.RETRACTED: ("X", "W", "W"),
}
# Table 0078 has no flag for an unknown result, and a record displays one without a flag like a normal one.
_FLAGS = {
    Interpretation.NORMAL: "N",
    Interpretation.ABNORMAL: "A",
    Interpretation.CRITICAL: "AA",
    Interpretation.UNKNOWN: "A",
    None: "",
}
_REPORT_TEXT = "55110-1^Conclusions^LN"
_PDF = "PDF^PDF report^99OPHTHA"
# A text replaces the old value even in a record that ignores OBX-11.
_REMOVED_VALUE = "No longer valid"

_Fields = dict[int, str]


def encode_message(message: OutgoingMessage, destination: Hl7Destination) -> bytes:
    result, timestamp = message.result, f"{message.created_at.astimezone():%Y%m%d%H%M%S%z}"
    order_number = _join_values("^", message.order_id, _APPLICATION)
    header = {
        2: r"^~\&",
        3: _APPLICATION,
        4: _join_values("^", *destination.sending_facility.split("^")),
        5: _join_values("^", *destination.receiving_application.split("^")),
        6: _join_values("^", *destination.receiving_facility.split("^")),
        7: timestamp,
        9: "ORU^R01^ORU_R01",
        10: message.id,
        11: "T" if result.is_demonstration else "P",
        12: "2.5.1",
        18: "UNICODE UTF-8",
    }
    patient = {
        1: "1",
        3: _format_patient_id(result.patient, destination),
        5: _format_patient_name(result.patient.name),
        7: result.patient.birth_date,
        8: result.patient.sex,
    }
    request = {
        1: "1",
        3: order_number,
        4: _format_concept(result.concept),
        7: f"{result.date:%Y%m%d}" if result.date else "",
        18: _escape_text(result.accession_number),
        22: timestamp,
        25: _STATUSES[message.status][0],
    }
    if signer := result.signer:
        request[32] = _join_values("&", signer.account, *_split_name(signer.name))
    segments = [
        _format_segment("MSH", header),
        _format_segment("PID", patient),
        _format_segment("ORC", {1: "RE", 3: order_number}),
        _format_segment("OBR", request),
        *_iter_observation_segments(message, destination),
    ]
    return "".join(f"{segment}\r" for segment in segments).encode(errors="replace")


def _iter_observation_segments(message: OutgoingMessage, destination: Hl7Destination) -> Iterator[str]:
    result, (_, status, removed_status), numbers = message.result, _STATUSES[message.status], count(1)
    removed = {2: "ST", 5: _REMOVED_VALUE, 11: removed_status}

    def format_observation(fields: _Fields) -> str:
        return _format_segment("OBX", {1: str(next(numbers)), 4: "1", 11: status} | fields)

    for observation in result.observations:
        if isinstance(observation.value, Concept):
            value = {2: "CWE", 5: _format_concept(observation.value), 8: _FLAGS[observation.interpretation]}
        else:
            value = {2: "NM", 5: f"{observation.value:g}", 6: _join_values("^", observation.unit, "", "UCUM")}
        yield format_observation(_build_identity_fields(observation) | value)
        for number, note in enumerate(observation.notes, 1):
            yield _format_segment("NTE", {1: str(number), 3: _escape_text(note)})
    for observation in message.removed:
        yield format_observation(_build_identity_fields(observation) | removed)
    yield format_observation({2: "TX", 3: _REPORT_TEXT, 5: _join_values("~", *result.text_lines)})
    if message.pdf:
        data = f"{_APPLICATION}^AP^PDF^Base64^{base64.b64encode(message.pdf).decode()}"
        yield format_observation({2: "ED", 3: _PDF, 5: data})
    elif destination.pdf:
        yield format_observation({3: _PDF} | removed)


def _build_identity_fields(observation: Observation) -> _Fields:
    concepts = filter(None, (observation.concept, observation.standard_concept))
    return {3: "^".join(map(_format_concept, concepts)), 4: observation.sub_id}


def _format_concept(concept: Concept) -> str:
    return _join_values("^", concept.code, concept.text, concept.scheme)


def _format_patient_id(patient: Patient, destination: Hl7Destination) -> str:
    """Return a CX value. The qualifiers of a DICOM issuer are modelled on its components."""
    parts = issuers.parse_issuer(patient.issuer)

    def format_designator(*keys: str) -> str:
        return _join_values("&", *(parts.get(key, "") for key in keys))

    def format_code(key: str) -> str:
        code = parts.get(key) or parts.get(f"{key}_long") or parts.get(f"{key}_urn", "")
        return _join_values("&", code, "", parts.get(f"{key}_scheme", ""))

    default_authority = _join_values("&", *destination.assigning_authority.split("^"))
    components = (
        *(_escape_text(patient.id), "", ""),
        format_designator("name", "universal_id", "universal_id_type") or default_authority,
        _escape_text(parts.get("identifier_type", "MR")),
        format_designator("facility", "facility_id", "facility_id_type"),
        *("", "", format_code("jurisdiction"), format_code("agency")),
    )
    return "^".join(components).rstrip("^")


def _format_patient_name(name: str) -> str:
    """Return one XPN repetition for each component group: alphabetic, ideographic and phonetic."""
    groups = zip(name.split("=", 2), ("", "I", "P"), strict=False)
    repetitions = (
        _join_values("^", *_split_name(text), "", "L", code) for text, code in groups if text.strip("^")
    )
    return "~".join(repetitions) or "^^^^^^U"  # PID-5 is required, so only its type is sent: unspecified.


def _split_name(name: str) -> list[str]:
    """Return the components of a DICOM name in HL7's order, where the suffix precedes the prefix."""
    family, given, middle, prefix, suffix = [*name.split("^", 4), "", "", "", ""][:5]
    return [family, given, middle, suffix, prefix]


def _format_segment(name: str, fields: _Fields) -> str:
    first = 2 if name == "MSH" else 1  # MSH-1 is the separator itself.
    return "|".join([name, *(fields.get(number, "") for number in range(first, max(fields) + 1))]).rstrip("|")


def _join_values(separator: str, *values: str) -> str:
    return separator.join(map(_escape_text, values)).rstrip(separator)


def _escape_text(text: str) -> str:
    """Escape delimiters and control characters, which include MLLP's frame markers.

    Only ASCII is passed to the library, which would escape other characters as Latin-1 bytes.
    """
    escapes = _CONTROL_ESCAPES | ({'"': "X22"} if text == '""' else {})  # Two quotes would delete the field.
    return re.sub(r"[\x00-\x7f]+", lambda match: _ESCAPER.escape(match[0], escapes), text)
