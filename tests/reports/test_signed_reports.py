"""The DICOM objects and the page of a report that quotes sign-offs."""

import datetime
import subprocess
from dataclasses import replace

import pytest

from ophtha_daemon.core.sign_offs import ResultStatus, SignedEye, SignOff
from ophtha_daemon.models.findings import Outcome
from ophtha_daemon.reports.content import ReplacedRevision
from ophtha_daemon.reports.objects import build_objects
from tests.conftest import find_system_tool
from tests.reports import examples
from tests.reports.examples import extract_text, find_items, render_documents, save_datasets
from tests.reports.validators import assert_valid_objects
from tests.support.signing import list_values

SIGNED_AT = datetime.datetime(2026, 1, 5, 11, 2, tzinfo=datetime.UTC)


def add_sign_off(report, outcomes, name="Example^Ada^^Dr", note="", **changes):
    """Return the signed revision of `report`. `outcomes` is parallel to its results."""
    ids = {item.SOPInstanceUID: number for number, item in enumerate(report.evidence)}
    eyes = [
        SignedEye(
            result.eye_key,
            Outcome(outcome),
            tuple({ids[images[0].sop_instance_uid] for images in result.sources}),
            note,
        )
        for result, outcome in zip(report.results, outcomes, strict=True)
    ]
    signed = replace(
        report,
        revision=2,
        replaces=ReplacedRevision(1, report.results, [], "a clinician signed the exam"),
        status=ResultStatus.FINAL,
        sign_off=SignOff(1, "ada", name, SIGNED_AT, 2, tuple(eyes)),
        instance_uids={number: uid for uid, number in ids.items()},
    )
    return replace(signed, **changes)


def build_crowded():
    """Two signers disagree on many series, with notes of the maximum length, and there is a new finding."""
    report = examples.build_crowded()
    signed = add_sign_off(report, ["none"] * len(report.results), "W" * 64, "A long note. " * 76 + "The end.")
    other = add_sign_off(report, ["early"] * len(report.results), "Bo Example").sign_off
    unseen_keys = {report.results[-1].eye_key}
    changes = {"status": ResultStatus.PRELIMINARY, "replaces": report.replaces, "revision": report.revision}
    return replace(signed, other_sign_offs=[other], unseen_eye_keys=unseen_keys, **changes)


@pytest.mark.parametrize(
    ("name", "character_set", "expected_set", "expected_text"),
    [
        ("Yamada^Taro=山田^太郎", "ISO_IR 100", "ISO_IR 192", "Yamada, Taro / 山田, 太郎"),
        ("Müller^Zoë", "ISO_IR 100", "ISO_IR 100", "Müller, Zoë"),
        ("王^小明", "GB18030", "GB18030", "王, 小明"),
        ("Ada Example", "", "ISO_IR 100", "Ada Example"),
    ],
)
def test_the_signer_name_stays_intact(name, character_set, expected_set, expected_text, tmp_path):
    report = add_sign_off(examples.build_glaucoma(Outcome.EARLY), ["none"], name, "a^b | c\nd")
    for header in report.evidence:
        header.SpecificCharacterSet, header.InstitutionName = character_set, "Eye Clinic"
    documents = render_documents(report)
    sr, (observer,) = documents["SR"], documents["SR"].VerifyingObserverSequence
    assert (sr.SpecificCharacterSet, observer.VerifyingOrganization) == (expected_set, "Eye Clinic")
    assert datetime.datetime.strptime(observer.VerificationDateTime, "%Y%m%d%H%M%S%z") == SIGNED_AT
    assert [observer.VerifyingObserverName, *(item.PersonName for item in find_items(sr, "121008"))] == [
        name
    ] * 3
    assert list_values(sr, "VERDICT")[0] == "Right eye: No signs of glaucoma. Note: a^b | c d"
    assert expected_text in extract_text(documents["DOC"])
    paths = save_datasets(build_objects(report), tmp_path)
    assert_valid_objects(paths)
    subprocess.run([find_system_tool("dsrdump"), paths[0]], check=True, capture_output=True)


@pytest.mark.parametrize(
    ("outcome", "signed_outcome", "expected_finding", "has_key_images"),
    [
        ("early", "none", "OVERRULED", False),
        ("early", "advanced", "OVERRULED", True),
        ("early", "early", "EARLY", True),
        ("glaucoma", "early", "GLAUCOMA", True),
        ("ungradable", "none", "OVERRULED", False),
    ],
)
def test_an_overruled_outcome_is_not_a_finding(outcome, signed_outcome, expected_finding, has_key_images):
    documents = render_documents(add_sign_off(examples.build_glaucoma(Outcome(outcome)), [signed_outcome]))
    assert list_values(documents["SR"], "121071")[:2] == [signed_outcome.upper(), expected_finding]
    assert ("KO" in documents) is has_key_images
    assert documents["DOC"].VerificationFlag == "VERIFIED"
    assert "UNVERIFIED" not in extract_text(documents["DOC"]) + str(examples.list_texts(documents["SR"]))


@pytest.mark.parametrize(
    ("outcome", "signed_outcome", "is_new"),
    [
        ("advanced", "early", True),
        ("early", "ungradable", True),
        ("early", "advanced", False),
        ("indeterminate", "none", False),
    ],
)
def test_a_new_finding_is_more_disease_than_was_signed(outcome, signed_outcome, is_new):
    changes = {"status": ResultStatus.PRELIMINARY, "unseen_eye_keys": {"R"}}
    report = add_sign_off(examples.build_glaucoma(Outcome(outcome)), [signed_outcome], **changes)
    assert ("NEW FINDING" in render_documents(report)["SR"].SeriesDescription) is is_new


def test_a_full_page_keeps_the_conclusion_and_the_new_finding():
    documents = render_documents(build_crowded())
    page = extract_text(documents["DOC"])
    for phrase in ("Conclusion signed by", "conclusions differ", "NEW FINDING", "on the next page"):
        assert phrase in page
    assert all(text.endswith("The end.") for text in list_values(documents["SR"], "VERDICT"))
