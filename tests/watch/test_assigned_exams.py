"""What the health record, reviews and signatures hold before and after files get their patient."""

import json

import pytest

from ophtha_daemon.models.errors import OphthaError
from ophtha_daemon.store import eye_results, reviews
from ophtha_daemon.store.tables import Exam, WorklistPriority
from tests.support.exam_lifecycle import make_frames
from tests.support.mock_peers import deliver_batches, make_due
from tests.support.record_peers import Hl7Receiver, MockFhirServer, get_field, get_observations
from tests.support.records import add_review
from tests.support.signing import sign_exam
from tests.watch.support import PATIENT, TODAY, VISIT


@pytest.fixture
def receiver(start_server):
    return start_server(Hl7Receiver())


@pytest.fixture
def fhir_server(start_server):
    return start_server(MockFhirServer())


@pytest.fixture
def site(make_site, pacs, receiver, fhir_server, bundles):
    fhir = fhir_server.settings | {"patient_systems": {"": "https://example.org/mrn"}}
    site = make_site(pacs, {"modality": "ivcm"}, hl7=[receiver.settings], fhir=[fhir])
    site.harness.activate_bundles(bundles["fk"])
    return site


def process_and_send(site):
    site.harness.run_until_idle()
    make_due(site.harness)
    site.deliver_all()
    return site.harness.list_exams()


def hold_frames(site, numbers=(1, 2)):
    site.write_frames("unnamed", numbers)
    site.poll_directory()
    process_and_send(site)


def assign_group(site, *options, patient_id="12345"):
    (group,) = site.list_held()
    options = "--patient", patient_id, "--date", TODAY, "--eye", "L", *options
    return site.harness.run_command("watch", "assign", group["group"], *options)


def list_results(receiver):
    return [
        (get_field(text, "PID", 3).split("^")[0], get_field(text, "OBR", 25)) for text in receiver.messages
    ]


def test_record_gets_only_the_assigned_patient(site, pacs, receiver, fhir_server):
    site.write_frames(f"12354/{TODAY}/OD")
    site.poll_directory()
    process_and_send(site)
    assert (receiver.messages, fhir_server.bundles, pacs.received) == ([], [], [])
    assert "not sent" in json.dumps(site.harness.run_json("status"))
    assign_group(site)
    site.deliver_all()
    assert (receiver.messages, fhir_server.bundles, pacs.received) == ([], [], [])
    (exam,) = process_and_send(site)
    assert (exam["state"], list_results(receiver)) == ("delivered", [("12345", "P")])
    assert {key[-2:] for key in get_observations(receiver.messages[0])} & {"-L", "-R"} == {"-L"}
    (bundle,) = map(json.dumps, fhir_server.bundles)
    assert '"12345"' in bundle and "ID 12354" not in bundle + receiver.messages[0]
    assert "not sent" not in json.dumps(site.harness.run_json("status"))


def test_result_is_retracted_when_its_file_is_reassigned(site, pacs, receiver):
    pacs.patients = [PATIENT, PATIENT | {"PatientID": "777"}]
    site.write_frames()
    site.poll_until(lambda: not site.list_held())
    process_and_send(site)
    (site.directory / "12345").rename(site.directory / "777")
    site.poll_directory()
    assign_group(site, patient_id="777")
    process_and_send(site)
    assert list_results(receiver) == [("12345", "P"), ("12345", "X"), ("777", "P")]


def test_confirmed_patient_reaches_the_record_while_the_pacs_is_down(site, pacs, receiver, fhir_server):
    site.write_frames(numbers=[1])
    site.poll_until(lambda: not site.list_held())
    pacs.close()
    site.restart_watcher()
    for number, frame in enumerate(make_frames(30, is_positive=True)):
        site.write_file(f"12345/{TODAY}/OS/{number}.bmp", frame)
    site.poll_directory()
    site.harness.run_until_idle()
    deliver_batches(site.harness)
    assert (list_results(receiver), len(fhir_server.bundles)) == ([("12345", "P")], 1)
    assert "POSITIVE" in {value for value, *_ in get_observations(receiver.messages[0]).values()}


@pytest.mark.parametrize("assignment", ["own exam", "existing exam", "file by file"])
def test_review_survives_the_assignment(site, assignment):
    hold_frames(site)
    with site.home.database.begin_read() as session:
        (eye_key,) = eye_results.group_image_ids_by_eye(session, 1)
    add_review(site.harness, 1, marked=[(1, 1)], **{eye_key: "positive"})
    if assignment == "existing exam":
        site.write_frames(VISIT, [9])
        site.poll_until(lambda: len(site.list_held()) == 1)
    if assignment == "file by file":
        assign_group(site, "--file", site.list_held()[0]["files"][0]["id"])
    assign_group(site)
    (exam_id,) = [exam["id"] for exam in process_and_send(site) if exam["images"]]
    with site.home.database.begin_read() as session:
        assert [review.outcome for review in reviews.list_reviews(session, exam_id)] == ["positive"]
        assert session.get(Exam, exam_id).worklist_priority == WorklistPriority.KERATITIS


def test_report_with_the_provisional_patient_cannot_be_signed(site, pacs, receiver):
    site.write_frames(f"12354/{TODAY}/OD")
    site.poll_directory()
    process_and_send(site)
    assign_group(site)
    with pytest.raises(OphthaError, match="assigned after its report"):
        sign_exam(site.harness, L="positive")
    process_and_send(site)
    sign_exam(site.harness, L="positive")
    process_and_send(site)
    assert list_results(receiver) == [("12345", "P"), ("12345", "F")]
    assert {dataset.PatientID for dataset in pacs.received} == {"12345"}
