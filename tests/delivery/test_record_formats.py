"""The content of HL7 messages and FHIR bundles, checked by libraries that take no part in building them."""

import datetime
import json
import re
from dataclasses import replace
from pathlib import Path
from urllib.parse import parse_qs

import hl7
import pytest
from hl7apy.exceptions import HL7apyException
from pydicom import Dataset

from ophtha_daemon.core.record_results import RECORD_RESULT, OrderStatus, OutgoingMessage
from ophtha_daemon.core.record_settings import FhirDestination, Hl7Destination
from ophtha_daemon.core.sign_offs import ResultStatus
from ophtha_daemon.delivery.fhir_bundles import build_bundle
from ophtha_daemon.delivery.hl7_messages import encode_message
from ophtha_daemon.models.findings import Outcome, Task
from ophtha_daemon.reports import messages
from ophtha_daemon.reports.record_results import build_record_results
from tests.reports import examples
from tests.reports.examples import build_glaucoma, build_header, build_keratitis, build_not_analysed
from tests.reports.test_signed_reports import add_sign_off
from tests.support.record_peers import (
    assert_valid_bundle,
    assert_valid_message,
    get_field,
    get_observations,
    list_segments,
)

MANUAL = Path(__file__).parents[2] / "docs/health-record.md"
CREATED_AT = datetime.datetime(2026, 1, 5, 10, 31, tzinfo=datetime.UTC)
REPORTS = {
    "revision": examples.build_revision,
    "demonstration": examples.build_demonstration,
    "eye not stated": examples.build_eye_not_stated,
    "measured": examples.build_measured,
    "not analysed": build_not_analysed,
    "signed": lambda: add_sign_off(build_keratitis(Outcome.POSITIVE), ["negative"], note="a|b\n*c*"),
}


def build_message(report, **changes):
    result = build_record_results(report)[0]
    status = OrderStatus.FINAL if result.signer else OrderStatus.PRELIMINARY
    message = OutgoingMessage("MFRGGZDFMZTWQ2LKNNWG", "N5ZGIZLSFVXW4ZI", status, CREATED_AT, result)
    return replace(message, **changes)


def encode_hl7(message, **settings):
    return encode_message(message, Hl7Destination(host="127.0.0.1", port=1, **settings)).decode()


def encode_fhir(message, **settings):
    return build_bundle(message, FhirDestination(url="http://127.0.0.1:1", **settings))


def list_resources(message, **settings):
    """Return the observations, then the report."""
    return [entry["resource"] for entry in encode_fhir(message, **settings)["entry"]]


def build_identity_message(**attributes):
    return build_message(build_not_analysed(build_header(**attributes)))


@pytest.mark.parametrize("name", REPORTS)
def test_formats_are_valid_and_state_the_intended_use(name):
    message = build_message(REPORTS[name](), pdf=b"%PDF-1.4")
    text, bundle = encode_hl7(message, pdf=True), encode_fhir(message)
    assert_valid_message(text)
    assert_valid_bundle(bundle)
    assert "Not a certified medical device" in get_observations(text)["55110-1"][0]
    assert "Not a certified medical device" in bundle["entry"][-1]["resource"]["conclusion"]
    assert len({entry["request"]["url"] for entry in bundle["entry"]}) == len(bundle["entry"])


@pytest.mark.parametrize("status", [OrderStatus.CORRECTED, OrderStatus.CANCELLED, OrderStatus.RETRACTED])
def test_removed_observations_are_valid_and_have_no_value_or_flag(status):
    message = build_message(build_keratitis(Outcome.NEGATIVE))
    result = replace(message.result, observations=())
    message = replace(message, status=status, result=result, removed=message.result.observations)
    text = encode_hl7(message, pdf=True)
    assert_valid_message(text)
    assert_valid_bundle(encode_fhir(message))
    expected = ("No longer valid", "", "W" if status is OrderStatus.RETRACTED else "D")
    assert get_observations(text)["FK-L"] == get_observations(text)["PDF"] == expected
    observation = list_resources(message)[0]
    assert observation["status"] == ("cancelled" if status is OrderStatus.CANCELLED else "entered-in-error")
    assert not {"valueCodeableConcept", "interpretation"} & observation.keys()


def test_strict_validation_rejects_a_damaged_message():
    text = encode_hl7(build_identity_message())
    with pytest.raises(HL7apyException):
        assert_valid_message(text.replace("Phantom^Example^^^^^L", ""))


@pytest.mark.parametrize(
    ("build_report", "code", "expected_value", "hl7_flag", "fhir_flag"),
    [
        (lambda: build_glaucoma(Outcome.NONE), "GLAUCOMA-R", "NONE", "N", "N"),
        (lambda: build_glaucoma(Outcome.EARLY), "GLAUCOMA-R", "EARLY", "A", "A"),
        (lambda: build_glaucoma(Outcome.INDETERMINATE), "GLAUCOMA-R", "INDETERMINATE", "A", "IND"),
        (lambda: build_glaucoma(Outcome.UNGRADABLE), "GLAUCOMA-R", "UNGRADABLE", "A", "IND"),
        (lambda: build_keratitis(Outcome.POSITIVE), "FK-L", "POSITIVE", "AA", "AA"),
        (build_not_analysed, "FK", "NOT-ANALYSED", "A", "IND"),
    ],
)
def test_each_imaged_eye_has_one_flagged_outcome(build_report, code, expected_value, hl7_flag, fhir_flag):
    message = build_message(build_report())
    flagged = {key: value for key, value in get_observations(encode_hl7(message)).items() if value[1]}
    assert flagged == {code: (expected_value, hl7_flag, "P")}
    (resource,) = (item for item in list_resources(message) if "interpretation" in item)
    assert resource["interpretation"][0]["coding"][0]["code"] == fhir_flag
    assert resource["valueCodeableConcept"]["coding"][0]["code"] == expected_value


def test_measurements_name_their_eye_and_unit():
    right = examples.build_measured_eye("R", Outcome.EARLY, examples.build_disc(0.62, rim_width_mm=0.21))
    left = examples.build_measured_eye("L", Outcome.NONE, examples.build_disc(0.4), series=3)
    message = build_message(examples.build_report(Task.GLAUCOMA, right, left))
    rows = {row[3].split("^")[0]: row for row in list_segments(encode_hl7(message), "OBX")}
    expected = {"VCDR-R": "0.62", "VCDR-L": "0.4", "VCDR-ASYMMETRY": "0.22", "RIM-WIDTH-R": "0.21"}
    assert {code: rows[code][5] for code in expected} == expected
    assert (rows["RIM-WIDTH-R"][6], rows["VCDR-L"][3].split("^")[3::2]) == ("mm^^UCUM", ["131257", "DCM"])
    (vcdr,) = (item for item in list_resources(message) if item["code"]["coding"][0]["code"] == "VCDR-L")
    assert (vcdr["valueQuantity"]["value"], vcdr["bodySite"]["coding"][0]["code"]) == (0.4, "8966001")


def test_series_without_laterality_keep_their_identity_when_their_order_changes():
    def get_outcomes(*outcomes):
        eyes = [examples.build_glaucoma_eye(None, item, series) for series, item in enumerate(outcomes, 1)]
        observations = build_message(examples.build_report(Task.GLAUCOMA, *eyes)).result.observations
        return {item.key: item.value.code for item in observations if item.interpretation}

    before, after = get_outcomes(Outcome.NONE, Outcome.EARLY), get_outcomes(Outcome.ADVANCED, Outcome.EARLY)
    assert sorted((before[key], after[key]) for key in before) == [("EARLY", "EARLY"), ("NONE", "ADVANCED")]


def test_signed_result_has_the_clinicians_outcome_and_quotes_the_models():
    message = build_message(REPORTS["signed"]())
    text, (observation, report) = encode_hl7(message), list_resources(message)
    assert get_observations(text).keys() == {"FK-L", "55110-1"}
    assert get_observations(text)["FK-L"] == ("NEGATIVE", "N", "F")
    assert (get_field(text, "OBR", 25), get_field(text, "OBR", 32)) == ("F", "ada&Example&Ada&&&Dr")
    assert "Result of the model. Left eye: Fungal filaments suspected; overruled" in report["conclusion"]
    assert "Note: a|b\n*c*" in report["conclusion"]
    assert observation["note"][0]["text"] == "Note: a|b\n\\*c\\*"  # An annotation is Markdown.
    assert observation["performer"] == report["resultsInterpreter"] == [{"display": "Example, Dr Ada"}]


def test_overruled_outcome_is_not_repeated_by_a_later_revision():
    signed = add_sign_off(build_glaucoma(Outcome.ADVANCED, Outcome.EARLY), ["none", "none"])
    report = replace(signed, status=ResultStatus.PRELIMINARY, unseen_eye_keys={"L"})
    observations = get_observations(encode_hl7(build_message(report)))
    assert "GLAUCOMA-R" not in observations and observations["GLAUCOMA-L"] == ("EARLY", "A", "P")
    assert observations["55110-1"][0].startswith("NEW FINDING")


def test_demonstration_is_marked_on_every_part():
    message = build_message(examples.build_demonstration())
    text, resources = encode_hl7(message), list_resources(message)
    assert (
        get_field(text, "MSH", 11) == "T" and messages.DEMONSTRATION in get_observations(text)["55110-1"][0]
    )
    assert all("^DEMONSTRATION " in row[3] for row in list_segments(text, "OBX")[:-1])
    assert {item["meta"]["security"][0]["code"] for item in resources} == {"HTEST"}
    assert "Calibrated on only 12 exams." in resources[-1]["conclusion"]


@pytest.mark.filterwarnings("ignore:Invalid value")
@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("O|B&r~i\\en^Zoë", r"O\F\B\T\r\R\i\E\en^Zoë^^^^^L"),
        ("Line\r\nbreak^A\x0bB\x1cC", r"Line\X0D\\X0A\break^A\X0B\B\X1C\C^^^^^L"),
        ("Yamada^Taro=山田^太郎=やまだ^たろう", "Yamada^Taro^^^^^L~山田^太郎^^^^^L^I~やまだ^たろう^^^^^L^P"),
        ("=𠮷田^功", "𠮷田^功^^^^^L^I"),
        ("A^B^C^Dr^Jr^II", r"A^B^C^Jr\S\II^Dr^^L"),
        ('""', r"\X22\\X22\^^^^^^L"),
        ("^^", "^^^^^^U"),
    ],
)
def test_names_are_escaped_and_split_into_components(name, expected):
    message = build_identity_message(PatientName=name, PatientID="1^2|3", AccessionNumber="A&1")
    text = encode_hl7(message)
    assert_valid_message(text)
    assert get_field(text, "PID", 5) == expected and not re.search(r"[\x00-\x0c\x0e-\x1f]", text)
    assert (hl7.parse(text)["PID.F3"], hl7.parse(text)["OBR.F18"]) == ("1^2|3", "A&1")
    subject = list_resources(message)[-1]["subject"]
    assert subject.get("display", "") == re.sub("[\x0b\x1c]", " ", messages.format_person_name(name))


def build_qualifiers(**attributes):
    item, facility = Dataset(), Dataset()
    item.update({"UniversalEntityID": "2.25.9", "UniversalEntityIDType": "ISO"} | attributes)
    facility.LocalNamespaceEntityID = "EAST"
    item.AssigningFacilitySequence = [facility]
    return {"IssuerOfPatientIDQualifiersSequence": [item]}


@pytest.mark.parametrize(
    ("attributes", "expected_id", "expected_system"),
    [
        ({}, "P-40172^^^CLINIC^MR", "urn:clinic"),
        ({"IssuerOfPatientID": ""}, "P-40172^^^SITE&2.25.1&ISO^MR", "urn:default"),
        ({"IssuerOfPatientID": "OTHER"}, "P-40172^^^OTHER^MR", None),
        (
            {"IssuerOfPatientID": "", **build_qualifiers(IdentifierTypeCode="PI")},
            "P-40172^^^&2.25.9&ISO^PI^EAST",
            "urn:oid:2.25.9",
        ),
    ],
)
def test_patient_id_is_never_attributed_to_another_issuer(attributes, expected_id, expected_system):
    message = build_identity_message(**attributes)
    assert get_field(encode_hl7(message, assigning_authority="SITE^2.25.1^ISO"), "PID", 3) == expected_id
    resources = list_resources(message, patient_systems={"": "urn:default", "CLINIC": "urn:clinic"})
    subject = resources[-1]["subject"]
    assert subject["identifier"].get("system") == expected_system
    assert subject.get("reference") == (expected_system and f"Patient?identifier={expected_system}%7CP-40172")
    assert {item["resourceType"] for item in resources} == {"Observation", "DiagnosticReport"}


def test_patient_id_cannot_widen_the_search():
    message = build_identity_message(PatientID="1,2|3&a=$ +")
    reference = list_resources(message, patient_systems={"CLINIC": "urn:clinic"})[-1]["subject"]["reference"]
    assert parse_qs(reference.removeprefix("Patient?")) == {"identifier": [r"urn:clinic|1\,2\|3&a=\$ +"]}


@pytest.mark.parametrize(
    ("numbers", "expected"),
    [(("A", "B", "A"), ["A", "B"]), (("", "B"), ["B"]), (("", ""), [""])],
)
def test_each_accession_number_gets_the_result(numbers, expected):
    headers = [
        build_header(study=f"2.25.{index}", AccessionNumber=item) for index, item in enumerate(numbers)
    ]
    results = build_record_results(build_not_analysed(*headers))
    assert [result.accession_number for result in results] == expected


def test_stored_content_keeps_its_keys():
    result = build_message(REPORTS["signed"]()).result
    content = RECORD_RESULT.dump_python(result, mode="json")
    assert RECORD_RESULT.validate_python(content) == result
    assert " ".join(dict.fromkeys(re.findall(r'"(\w+)": ', json.dumps(content)))) == (
        "concept code scheme text patient id issuer name display_name birth_date sex accession_number "
        "study_uids date text_lines observations sub_id eye value unit standard_concept interpretation "
        "notes algorithm signer account is_demonstration"
    )


def test_manual_has_current_samples_and_every_code():
    manual, message = MANUAL.read_text(), build_message(build_not_analysed())
    sample_paths = re.findall(r"\]\((samples/[^)]+)\)", manual)
    hl7_sample, fhir_sample = ((MANUAL.parent / path).read_text() for path in sample_paths)
    timestamp = f"{CREATED_AT.astimezone():%Y%m%d%H%M%S%z}"
    assert hl7_sample.replace("\n", "\r") == encode_hl7(message).replace(timestamp, "20260105103100+0000")
    assert json.loads(fhir_sample) == encode_fhir(
        message, patient_systems={"CLINIC": "https://example.org/mrn"}
    )
    results = (build_message(build_report()).result for build_report in REPORTS.values())
    codes = {re.sub("-[RLU]$", "", item.concept.code) for result in results for item in result.observations}
    assert [code for code in codes if f"`{code}`" not in manual] == []
