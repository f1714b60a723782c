"""The encoding of a result as a FHIR R4 transaction. Every entry is an update, so it is idempotent."""

import base64
import re
import uuid
from typing import Any
from urllib.parse import quote

from ophtha_daemon.core.record_results import (
    Concept,
    Interpretation,
    Observation,
    OrderStatus,
    OutgoingMessage,
    Patient,
    RecordResult,
)
from ophtha_daemon.core.record_settings import FhirDestination
from ophtha_daemon.dicom import issuer as issuers

Json = dict[str, Any]

_NAMESPACE = uuid.UUID("7d0c5f6e-3b1a-4c58-9e42-6f2b8a91d3c7")
_IDENTIFIER_SYSTEM = f"urn:oid:2.25.{_NAMESPACE.int}.1"
_TERMINOLOGY = "http://terminology.hl7.org/CodeSystem"
_SYSTEMS = {
    "99OPHTHA": f"urn:oid:2.25.{_NAMESPACE.int}.2",
    "DCM": "http://dicom.nema.org/resources/ontology/DCM",
    "SCT": "http://snomed.info/sct",
}
_UNIVERSAL_ID_PREFIXES = {"ISO": "urn:oid:", "UUID": "urn:uuid:", "URI": ""}
_BODY_SITES = {
    "R": Concept("18944008", "SCT", "Right eye structure"),
    "L": Concept("8966001", "SCT", "Left eye structure"),
}
_INTERPRETATIONS = {
    Interpretation.NORMAL: "N",
    Interpretation.ABNORMAL: "A",
    Interpretation.CRITICAL: "AA",
    Interpretation.UNKNOWN: "IND",
}
_ENTERED_IN_ERROR = "entered-in-error"


def build_bundle(message: OutgoingMessage, destination: FhirDestination) -> Json:
    result = message.result
    status = _ENTERED_IN_ERROR if message.status is OrderStatus.RETRACTED else message.status.value
    removed_status = status if message.status.is_closed else _ENTERED_IN_ERROR
    accession = {"type": _build_term("v2-0203", "ACSN"), "value": result.accession_number}
    signers = [{"display": result.signer.display_name}] if result.signer else []
    common = {
        "meta": result.is_demonstration and {"security": _build_term("v3-ActReason", "HTEST")["coding"]},
        "basedOn": result.accession_number and [{"type": "ServiceRequest", "identifier": accession}],
        "subject": _build_subject(result.patient, destination),
        "effectiveDateTime": result.date and result.date.isoformat(),
        "issued": message.created_at.isoformat(timespec="seconds"),
    }

    def build_observation(observation: Observation, fields: Json) -> Json:
        identity = {
            "category": [_build_term("observation-category", "imaging")],
            "code": _build_concept(observation.concept, observation.standard_concept),
            "bodySite": observation.eye and _build_concept(_BODY_SITES[observation.eye]),
        }
        return _build_entry(
            "Observation", f"{message.order_id}-{observation.key}", common | identity | fields, destination
        )

    entries = [
        build_observation(item, {"status": status} | _build_value(item, result))
        for item in result.observations
    ]
    attachment = message.pdf and {
        "contentType": "application/pdf",
        "data": base64.b64encode(message.pdf).decode(),
    }
    report = {
        "status": status,
        "code": _build_concept(result.concept),
        "resultsInterpreter": signers,
        "result": [{"reference": entry["fullUrl"]} for entry in entries],
        "imagingStudy": [
            {"identifier": {"system": "urn:dicom:uid", "value": f"urn:oid:{uid}"}}
            for uid in result.study_uids
        ],
        "conclusion": _replace_control_characters("\n".join(result.text_lines)),
        "presentedForm": attachment and [attachment],
    }
    entries += [build_observation(item, {"status": removed_status}) for item in message.removed]
    entries.append(_build_entry("DiagnosticReport", message.order_id, common | report, destination))
    return {"resourceType": "Bundle", "type": "transaction", "entry": entries}


def _build_entry(resource_type: str, identifier: str, fields: Json, destination: FhirDestination) -> Json:
    resource_id = uuid.uuid5(_NAMESPACE, identifier)
    resource = {"resourceType": resource_type, "id": str(resource_id)}
    url = f"{resource_type}/{resource_id}"
    if destination.conditional_update:
        resource["id"], url = "", _format_search(resource_type, _IDENTIFIER_SYSTEM, identifier)
    identifiers = {"identifier": [{"system": _IDENTIFIER_SYSTEM, "value": identifier}]}
    return {
        "fullUrl": resource_id.urn,
        "resource": _drop_empty_values(resource | identifiers | fields),
        "request": {"method": "PUT", "url": url},
    }


def _drop_empty_values(element: Json) -> Json:
    return {name: value for name, value in element.items() if value}


def _build_value(observation: Observation, result: RecordResult) -> Json:
    fields: Json = {"note": [{"text": _escape_markdown(note)} for note in observation.notes]}
    if isinstance(observation.value, Concept):
        fields["valueCodeableConcept"] = _build_concept(observation.value)
    else:
        unit = {"unit": observation.unit.strip("{}"), "system": "http://unitsofmeasure.org"}
        fields["valueQuantity"] = {"value": observation.value, **unit, "code": observation.unit}
    if observation.interpretation:
        code = _INTERPRETATIONS[observation.interpretation]
        fields["interpretation"] = [_build_term("v3-ObservationInterpretation", code)]
    if result.signer and observation.interpretation:
        return fields | {"performer": [{"display": result.signer.display_name}]}
    return fields | {"device": {"display": result.algorithm}}


def _build_subject(patient: Patient, destination: FhirDestination) -> Json:
    """Ask the server to resolve the ID only within a known system: elsewhere it may be another patient's."""
    parts, systems = issuers.parse_issuer(patient.issuer), destination.patient_systems
    name, universal_id = parts.get("name"), parts.get("universal_id")
    system = next((systems[key] for key in (patient.issuer, name, universal_id) if key in systems), None)
    prefix = _UNIVERSAL_ID_PREFIXES.get(parts.get("universal_id_type", ""))
    if not system and universal_id and prefix is not None:
        system = prefix + universal_id
    identifier = {
        "system": system,
        "value": patient.id,
        "assigner": patient.issuer and {"display": patient.issuer},
    }
    subject = {
        "reference": system and _format_search("Patient", system, patient.id),
        "type": "Patient",
        "identifier": _drop_empty_values(identifier),
        "display": _replace_control_characters(patient.display_name).strip(),
    }
    return _drop_empty_values(subject)


def _format_search(resource_type: str, system: str, value: str) -> str:
    """Escape the search syntax, in which a comma in a patient ID would mean "or"."""
    system, value = (quote(re.sub(r"[\\$,|]", r"\\\g<0>", text), safe=":/") for text in (system, value))
    return f"{resource_type}?identifier={system}%7C{value}"


def _build_concept(concept: Concept, alternative: Concept | None = None) -> Json:
    codings = [
        {"system": _SYSTEMS[item.scheme], "code": item.code} for item in (concept, alternative) if item
    ]
    return {"coding": codings, "text": concept.text}


def _build_term(code_system: str, code: str) -> Json:
    return {"coding": [{"system": f"{_TERMINOLOGY}/{code_system}", "code": code}]}


def _escape_markdown(text: str) -> str:
    return re.sub(r"[\\`*_\[\]<&#]", r"\\\g<0>", _replace_control_characters(text))


def _replace_control_characters(text: str) -> str:
    """A FHIR string may contain no control character but tab, CR and LF."""
    return re.sub(r"[\x00-\x08\x0b\x0c\x0e-\x1f]", " ", text)
