"""An exam's life in the health record, from its images to real receivers."""

import base64
from contextlib import closing
from dataclasses import replace
from urllib.request import urlopen

import pytest
from sqlalchemy import select

from ophtha_daemon.demo.objects import Study
from ophtha_daemon.demo.pacs import LOOPBACK, find_free_port
from ophtha_daemon.maintenance import retention
from ophtha_daemon.models.findings import Outcome
from ophtha_daemon.store import backup, outbox
from ophtha_daemon.store.database import migrate_schema
from ophtha_daemon.store.record_tables import RecordMessage
from ophtha_daemon.store.tables import ReportObject
from tests.reports.examples import build_glaucoma, build_header, build_not_analysed
from tests.reports.test_signed_reports import add_sign_off
from tests.support.exam_lifecycle import PEERS, count_rows, make_frames, shift_timestamps_back
from tests.support.harness import DaemonHarness
from tests.support.measured_visits import analyse_in_turn, build_visit, inject_measurements
from tests.support.mock_peers import (
    MockPacs,
    deliver_batches,
    enqueue_reports,
    list_deliveries,
    list_states,
    make_due,
    run_doctor,
)
from tests.support.record_peers import (
    Hl7Receiver,
    MedplumServer,
    MockFhirServer,
    assert_valid_message,
    enqueue_result,
    get_field,
    get_observations,
)
from tests.support.servers import wait_until
from tests.support.signing import sign_exam

SYSTEM = "https://example.org/mrn"


@pytest.fixture(scope="module")
def medplum():
    with closing(MedplumServer()) as server:
        yield server


@pytest.fixture
def receiver(start_server):
    return start_server(Hl7Receiver())


@pytest.fixture
def make_site(make_harness, bundles, receiver, monkeypatch):
    """A function that returns a glaucoma site whose destination is `receiver`."""
    inject_measurements(monkeypatch)

    def create_harness(**sections):
        return make_harness(**{"hl7": [receiver.settings]} | sections).activate_bundles(bundles["glaucoma"])

    return create_harness


def process_and_send(harness, *images):
    harness.receive_images(*images)
    harness.run_until_idle()
    make_due(harness)
    deliver_batches(harness)


def list_orders(receiver):
    """Return each message as its order, numbered from 1, and its status."""
    orders = [get_field(text, "OBR", 3) for text in receiver.messages]
    numbers = {order: number for number, order in enumerate(dict.fromkeys(orders), 1)}
    return [
        f"{numbers[order]}{get_field(text, 'OBR', 25)}"
        for order, text in zip(orders, receiver.messages, strict=True)
    ]


def reassign_study(harness, image, patient_id, hold_id=1):
    """Receive the study of `image` again under `patient_id`, and resolve the hold in favour of that."""
    harness.receive_images(
        build_visit(2026, 0.5, patient_id=patient_id, StudyInstanceUID=image.StudyInstanceUID)
    )
    return harness.run_command("exams", "resolve", hold_id, "--keep", "new")


def test_sign_off_late_image_and_amendment(make_site, database, receiver, medplum, tmp_path):
    patient_id = tmp_path.name
    patient = {"resourceType": "Patient", "identifier": [{"system": SYSTEM, "value": patient_id}]}
    medplum.session.post(f"{medplum.url}/Patient", json=patient).raise_for_status()
    patients = medplum.list_resources("Patient")
    harness = make_site(database=database, fhir=[{"url": medplum.url, "patient_systems": {"": SYSTEM}}])

    def list_reports():
        return [item["status"] for item in medplum.list_resources("DiagnosticReport", patient_id)]

    def list_valid_observations():
        resources = medplum.list_resources("Observation", patient_id)
        valid = (item for item in resources if item["status"] not in ("entered-in-error", "cancelled"))
        return sorted((item["code"]["coding"][0]["code"], item["status"]) for item in valid)

    process_and_send(harness, build_visit(2026, 0.6, patient_id=patient_id))
    assert list_reports() == ["preliminary"] and ("VCDR-R", "preliminary") in list_valid_observations()
    sign_exam(harness, R="early", rejected=["R"])
    process_and_send(harness)
    assert list_reports() == ["final"] and list_valid_observations() == [("GLAUCOMA-R", "final")]
    process_and_send(harness, build_visit(2026, 0.8, "L", patient_id, "advanced"))
    assert list_reports() == ["final", "preliminary"]
    assert {("GLAUCOMA-R", "final"), ("GLAUCOMA-L", "preliminary")} <= set(list_valid_observations())
    sign_exam(harness, R="early", L="advanced", rejected=["R", "L"])
    process_and_send(harness)
    assert list_reports() == ["corrected", "cancelled"]
    assert list_valid_observations() == [("GLAUCOMA-L", "corrected"), ("GLAUCOMA-R", "corrected")]

    assert list_orders(receiver) == ["1P", "1F", "2P", "1C", "2X"]
    _, final, _, corrected, cancelled = map(get_observations, receiver.messages)
    assert (final["GLAUCOMA-R"], final["VCDR-R"][2]) == (("EARLY", "A", "F"), "D")
    assert "VCDR-R" not in corrected and cancelled["GLAUCOMA-L"][2] == "D"
    assert medplum.list_resources("Patient") == patients and harness.list_exams()[0]["state"] == "delivered"
    assert_valid_message(receiver.messages[-1])


@pytest.mark.parametrize(("account", "expected"), [("second", ["3F"]), ("first", [])])
def test_retraction_preserves_the_valid_result_of_another_signer(make_site, receiver, account, expected):
    process_and_send(harness := make_site(), build_visit(2026, 0.6))
    sign_exam(harness, account="first", R="early")
    process_and_send(harness)
    process_and_send(harness, image := build_visit(2026, 0.8, "L"))
    sign_exam(harness, account=account, R="none", L="advanced")
    process_and_send(harness)
    reassign_study(harness, image, "P2")
    deliver_batches(harness)
    assert list_orders(receiver) == ["1P", "1F", "2P", "1C", "2X", "1X", "2X", *expected]
    if account == "second":
        assert get_observations(receiver.messages[-1])["GLAUCOMA-R"] == ("EARLY", "A", "F")
        assert get_field(receiver.messages[-1], "OBR", 32) == get_field(receiver.messages[1], "OBR", 32)


@pytest.mark.parametrize("is_conditional", [False, True])
def test_repeated_transaction_adds_nothing(make_harness, start_server, medplum, is_conditional):
    relay = start_server(MockFhirServer())
    statuses = iter((502, 200))  # A gateway loses the first response.
    relay.get_response = lambda bundle: (
        next(statuses),
        medplum.session.post(medplum.url, json=bundle).json(),
    )
    harness = make_harness(fhir=[relay.settings | {"conditional_update": is_conditional}])
    patient_id = f"repeated-{is_conditional}"
    enqueue_result(harness, build_not_analysed(build_header(PatientID=patient_id, PatientName="a|b=山田")))
    for _ in range(2):
        make_due(harness)
        deliver_batches(harness)
    assert list_states(harness) == ["delivered"] and len(relay.bundles) == 2
    (observation,) = medplum.list_resources("Observation", patient_id)
    (report,) = medplum.list_resources("DiagnosticReport", patient_id)
    assert report["result"] == [{"reference": f"Observation/{observation['id']}"}]
    assert report["subject"]["display"] == "a|b / 山田"
    del relay.bundles[0]["entry"][0]["resource"]["status"]  # The server does validate.
    assert medplum.session.post(medplum.url, json=relay.bundles[0]).status_code == 400


def test_wrong_patient_is_retracted_after_retention(make_site, database, receiver, medplum, tmp_path):
    harness = make_site(database=database, fhir=[{"url": medplum.url}], storage={"retention_days": 1})
    patient_id = tmp_path.name
    process_and_send(harness, image := build_visit(2026, 0.6, patient_id=patient_id))
    shift_timestamps_back(harness, days=2)
    retention.remove_expired(harness.home)
    assert harness.list_spool_files() == []
    assert "No report in the PACS needs to be removed" in reassign_study(harness, image, "P2")
    process_and_send(harness)
    assert list_orders(receiver) == ["1P", "1X", "2P"]
    assert [get_field(text, "PID", 3).split("^")[0] for text in receiver.messages] == [
        patient_id,
        patient_id,
        "P2",
    ]
    sent, retracted = map(get_observations, receiver.messages[:2])
    assert sent.keys() == retracted.keys() and {status for *_, status in retracted.values()} == {"W"}
    resources = [
        *medplum.list_resources("Observation", patient_id),
        *medplum.list_resources("DiagnosticReport", patient_id),
    ]
    assert [item["status"] for item in resources] == ["entered-in-error"] * len(sent)


@pytest.mark.parametrize(("code", "expected"), [("AE", ["P2"]), ("??", ["P1", "P2"]), (None, ["P2"])])
def test_only_a_result_that_may_be_filed_is_retracted(make_site, receiver, start_server, code, expected):
    """With `code` None, the receiver is down."""
    port = receiver.settings["port"] if code else find_free_port()
    harness = make_site(hl7=[{"host": LOOPBACK, "port": port}])
    receiver.get_code = lambda _: code
    process_and_send(harness, image := build_visit(2026, 0.6))
    reassign_study(harness, image, "P2")
    receiver = receiver if code else start_server(Hl7Receiver(port=port))
    receiver.messages, receiver.get_code = [], lambda _: "AA"
    process_and_send(harness)
    assert [get_field(text, "PID", 3)[:2] for text in receiver.messages] == expected
    assert "pending" not in list_states(harness)


def test_retraction_is_sent_while_another_hold_is_open(make_site, receiver):
    harness = make_site()
    process_and_send(harness, image := build_visit(2026, 0.6), other := build_visit(2026, 0.6, "L"))
    harness.receive_images(build_visit(2026, 0.5, patient_id="P3", StudyInstanceUID=other.StudyInstanceUID))
    reassign_study(harness, image, "P2", hold_id=2)
    deliver_batches(harness)
    assert harness.list_exams()[0]["state"] == "held" and list_orders(receiver) == ["1P", "1X"]


def test_deliveries_from_before_the_migration_are_due(make_harness, database):
    harness = make_harness(database=database, peers=PEERS)
    with harness.home.database.writer.begin() as connection:
        backup.drop_schema(connection)
        migrate_schema(connection, "0011")
    (report,) = enqueue_reports(harness, kinds=["SR"])
    with harness.home.database.writer.begin() as connection:
        migrate_schema(connection)
    with harness.home.database.begin_write() as session:
        assert outbox.claim_delivery(session, "PACS", 30).object.sop_instance_uid == report.SOPInstanceUID


def test_record_that_rejects_preliminary_results_gets_the_final_one(make_harness, receiver):
    receiver.get_code = lambda text: "AR" if get_field(text, "OBR", 25) == "P" else "AA"
    harness = make_harness(hl7=[receiver.settings])
    enqueue_result(harness, report := build_glaucoma(Outcome.EARLY))
    enqueue_result(harness, add_sign_off(report, ["early"]))
    deliver_batches(harness)
    assert list_orders(receiver) == ["1P", "1F"] and list_states(harness) == ["withdrawn", "delivered"]
    assert get_observations(receiver.messages[1]).keys() == {"GLAUCOMA-R", "55110-1"}


def test_rejected_signature_blocks_a_cancellation_but_no_new_finding(make_harness, receiver):
    receiver.get_code = lambda text: "AA" if get_field(text, "OBR", 25) in "PX" else "AE"
    harness, report = make_harness(hl7=[receiver.settings]), build_glaucoma(Outcome.EARLY)
    for revision in (signed := add_sign_off(report, ["none"]), report, signed):
        enqueue_result(harness, revision)
    deliver_batches(harness)
    assert list_orders(receiver) == ["1F", "2P", "1F"]  # With no final result filed, there is no correction.
    receiver.messages, receiver.get_code = [], lambda _: "AA"
    make_due(harness)
    deliver_batches(harness)
    assert list_orders(receiver) == ["1F", "2X"]


@pytest.mark.parametrize(
    ("outcome", "expected"),
    [(Outcome.EARLY, ["1P", "2P", "2P", "1P", "2X"]), (Outcome.NONE, ["1P"] * 4)],
)
def test_failed_analysis_does_not_delete_a_finding(make_harness, receiver, outcome, expected):
    harness, report = make_harness(hl7=[receiver.settings]), build_glaucoma(outcome)
    failed = replace(report, results=[], illustrations=[], failure="its worker crashed")
    for revision in (report, failed, failed, report):
        enqueue_result(harness, revision)
    deliver_batches(harness)
    assert list_orders(receiver) == expected


def test_late_accession_number_leaves_no_outdated_order(make_harness, receiver):
    harness, report = make_harness(hl7=[receiver.settings]), build_glaucoma(Outcome.EARLY)
    for header in report.evidence:
        header.AccessionNumber = ""
    later = replace(
        report, evidence=[*report.evidence, build_header(9, study="2.25.9", AccessionNumber="A9")]
    )
    revisions = {
        "unsigned": (report, later),
        "signed": (add_sign_off(report, ["none"]), add_sign_off(later, ["early"])),
    }
    for exam_key, reports in revisions.items():
        for revision in reports:
            enqueue_result(harness, revision, exam_key)
        deliver_batches(harness)
    assert list_orders(receiver) == ["1P", "2P", "1X", "3F", "4F", "3C"]
    assert [get_field(text, "OBR", 18) for text in receiver.messages] == ["", "A9", ""] * 2


@pytest.mark.parametrize("patient_id", ["", "Emergency"])
def test_placeholder_id_is_not_sent_and_is_reported(make_site, receiver, patient_id):
    harness = make_site()
    process_and_send(harness, build_visit(2026, 0.6, patient_id=patient_id))
    assert receiver.messages == [] and harness.list_exams()[0]["state"] == "reported"
    outputs = harness.run_command("status", "--json"), harness.run_command("exams", "show", 1, "--json")
    for output in (*outputs, run_doctor(harness, "--json").stdout):
        assert "the patient ID is empty or a placeholder" in output


def test_pdf_is_attached_unless_it_is_lost(make_site, receiver, start_server):
    server = start_server(MockFhirServer())
    harness = make_site(hl7=[receiver.settings | {"pdf": True}], fhir=[server.settings | {"pdf": True}])
    process_and_send(harness, build_visit(2026, 0.6))
    (document,) = harness.read_reports("DOC")
    expected = base64.b64encode(document.EncapsulatedDocument.rstrip(b"\0")).decode()
    assert f"^AP^PDF^Base64^{expected}|" in receiver.messages[0]
    assert server.bundles[0]["entry"][-1]["resource"]["presentedForm"][0]["data"] == expected
    analyse_in_turn(harness, build_visit(2026, 0.6, "L"))
    with harness.home.database.begin_read() as session:
        harness.home.spool.delete_files(session.scalars(select(ReportObject.file)))
    deliver_batches(harness)
    assert get_observations(receiver.messages[1])["PDF"][2] == "D" and set(list_states(harness)) == {
        "delivered"
    }


def test_backup_keeps_messages_and_purge_removes_them(make_site, database, receiver, tmp_path):
    harness = make_site(database=database)
    process_and_send(harness, image := build_visit(2026, 0.6))
    image.save_as(tmp_path / "image.dcm", enforce_file_format=True)
    harness.run_command("analyze", tmp_path / "image.dcm", "--out", tmp_path / "output")
    assert {path.suffix for path in (tmp_path / "output").iterdir()} == {".dcm", ".pdf"}
    sign_exam(harness, R="early")
    harness.run_until_idle()
    harness.run_command("backup", tmp_path / "backup")
    restored = DaemonHarness(tmp_path / "restored", hl7=[receiver.settings])
    restored.run_command("restore", tmp_path / "backup")
    deliver_batches(restored)
    assert list_orders(receiver) == ["1P", "2F"]
    harness.run_command("purge", "--patient", "P1")
    assert [count_rows(harness, table) for table in (RecordMessage, ReportObject)] == [0, 0]


def test_daemon_serves_the_record_and_the_pacs_independently(make_harness, bundles, start_server):
    ports = {name: find_free_port() for name in ("pacs", "hl7", "fhir", "metrics")}
    records = start_server(Hl7Receiver(port=ports["hl7"])), start_server(MockFhirServer(port=ports["fhir"]))
    harness = make_harness(
        peers=[{"ae_title": "PACS", "host": LOOPBACK, "port": ports["pacs"]}],
        hl7=[records[0].settings],
        fhir=[records[1].settings],
        monitoring={"port": ports["metrics"]},
        delivery={"longest_backoff_seconds": 0.5},
    ).activate_bundles(bundles["fk"])

    def count_undelivered():
        """Return the counts of the PACS, HL7 and FHIR, and the count of all deliveries."""
        rows = list_deliveries(harness)
        pending = [row.destination for row in rows if row.state == "pending"]
        return [*map(pending.count, ("PACS", "hl7", "fhir")), len(rows)]

    frames = make_frames(40, is_positive=True)
    harness.receive_images(Study("P1").build_confocal(frames))
    with harness.run_daemon("scheduler", "worker", "sender"):
        wait_until(lambda: count_undelivered() == [3, 0, 0, 5])
        assert get_observations(records[0].messages[0])["FK-R"] == ("POSITIVE", "AA", "P")
        assert len(records[1].bundles) == 1 and harness.list_exams()[0]["state"] == "delivering"
        for record in records:
            record.close()
        pacs = start_server(MockPacs(port=ports["pacs"]))
        harness.receive_images(Study("P2").build_confocal(frames))
        wait_until(lambda: count_undelivered() == [0, 1, 1, 10])
        assert {report.PatientID for report in pacs.received} == {"P1", "P2"}
        with urlopen(f"http://{LOOPBACK}:{ports['metrics']}/metrics") as response:
            assert 'ophtha_deliveries_pending{destination="hl7"} 1' in response.read().decode()
        receiver = start_server(Hl7Receiver(port=ports["hl7"]))
        start_server(MockFhirServer(port=ports["fhir"]))
        wait_until(lambda: count_undelivered() == [0, 0, 0, 10])
    assert {exam["state"] for exam in harness.list_exams()} == {"delivered"}
    assert len(receiver.messages) == 1 and "Phantom" not in harness.log_path.read_text()
