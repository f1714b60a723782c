"""Confirmation by C-FIND, held files, their assignment, the order of delivery, and purging."""

import logging
import shutil

import numpy as np
import pytest
from pydicom import uid
from sqlalchemy import select

from ophtha_daemon.maintenance import retention
from ophtha_daemon.models.errors import OphthaError
from ophtha_daemon.store import backup
from ophtha_daemon.store.database import migrate_schema
from ophtha_daemon.store.sign_offs import sign_exam
from ophtha_daemon.store.tables import Alert, Event, Exam, InstanceState, Role
from ophtha_daemon.watch import confirmation
from tests.console.clients import create_user_client
from tests.console.conftest import fast_password_hasher as fast_password_hasher
from tests.store.test_missing_evidence_migration import INSERT_IMAGE
from tests.support.encodings import make_dcmtk_converter
from tests.support.exam_lifecycle import build_frame, count_rows, make_frames
from tests.support.harness import get_outcomes, get_sr_text, make_noise
from tests.watch.support import PATIENT, TODAY, VISIT, QueryPacs

IVCM = {"modality": "ivcm"}
OTHER_PATIENT = PATIENT | {"PatientName": "Other^Person", "PatientBirthDate": "19990909"}


@pytest.fixture
def site(make_site, pacs):
    return make_site(pacs, IVCM)


@pytest.fixture
def analysing_site(site, bundles):
    site.harness.activate_bundles(bundles["fk"])
    return site


def get_reasons(site):
    return [reason for group in site.list_held() for reason in group["reasons"]]


@pytest.mark.parametrize(
    ("patient_id", "patients", "expected"),
    [
        ("12345", [], "neither the PACS nor the worklist"),
        ("012345", [PATIENT], "neither"),
        ("123*", [PATIENT | {"PatientID": "123*"}], "neither"),
        ("12345", [PATIENT, OTHER_PATIENT], "several patients"),
        ("12345", [PATIENT | {"IssuerOfPatientID": name} for name in "AB"], "several patients"),
        ("TEST", [PATIENT | {"PatientID": "TEST"}], "placeholder"),
    ],
)
def test_unconfirmed_id_is_held(site, pacs, patient_id, patients, expected, caplog):
    pacs.patients = patients
    site.write_frames(f"{patient_id}/{TODAY}/OD", [1])
    with caplog.at_level(logging.INFO, "ophtha_daemon"):
        site.poll_until(lambda: expected in get_reasons(site)[0] and "is held" in caplog.text)
    assert [exam["state"] for exam in site.harness.list_exams()] == ["unidentified"]
    assert all("*" not in query.PatientID for query in pacs.queries)
    assert patient_id not in "".join(row.getMessage() for row in caplog.records if "ophtha" in row.name)


@pytest.mark.parametrize("failure", ["error", "silence"])
def test_failing_peer_is_retried_and_delays_no_alert(make_site, pacs, bundles, failure, monkeypatch):
    monkeypatch.setattr(confirmation, "_FIRST_QUERY_WAIT_SECONDS", 0.1)
    site = make_site(pacs, monitoring={"webhook_url": "http://127.0.0.1:1/"})
    site.harness.activate_bundles(bundles["fk"])
    pacs.get_find_status = pacs.wait_until_unblocked if failure == "silence" else lambda: 0xA700
    for number, frame in enumerate(make_frames(30, is_positive=True)):
        site.write_file(f"{VISIT}/{number}.bmp", frame)
    site.poll_directory()
    (exam,) = site.harness.run_until_idle()
    site.deliver_all()
    assert (exam["state"], exam["patient_id"], get_outcomes(exam)) == ("unidentified", "", {"R": "positive"})
    assert (count_rows(site.harness, Alert), pacs.received) == (1, [])
    with pytest.raises(OphthaError, match="not confirmed"), site.home.database.begin_write() as session:
        sign_exam(
            session,
            exam["id"],
            [],
            account="a",
            signer_name="A",
            displayed_revision=1,
            displayed_sign_off_count=0,
        )
    page = create_user_client(site.home).get("/?group=urgent").text
    assert "Unconfirmed ID 12345" in page and "patient not confirmed" in page

    pacs.get_find_status = lambda: 0
    pacs.unblock.set()
    site.poll_until(lambda: not site.list_held())
    site.deliver_all()
    assert pacs.received == []  # The provisional report is never sent.
    (confirmed,) = site.harness.run_until_idle()
    site.deliver_all()
    assert (confirmed["id"], confirmed["patient_id"], count_rows(site.harness, Alert)) == (
        exam["id"],
        "12345",
        1,
    )
    assert pacs.list_modalities() == [*["OP"] * 30, "SR", "KO", "DOC"]
    assert {(item.PatientID, str(item.PatientName)) for item in pacs.received} == {("12345", "Müller^Anna")}
    assert "the patient was identified" in get_sr_text(pacs.received[30])


def test_assigned_files_join_the_patients_exam(make_site, pacs, bundles, database):
    site = make_site(pacs, IVCM, database=database)
    site.harness.activate_bundles(bundles["fk"])
    site.write_frames(VISIT, [1])
    site.write_frames("Mueller", [2, 3])
    site.write_file("Mueller/frame4.bmp", b"BM truncated")
    site.poll_until(lambda: len(site.list_held()) == 1)
    assert [exam["images"] for exam in site.harness.run_until_idle()] == [1, 2]
    (group,) = site.list_held()
    command = "watch", "assign", group["group"], "--date", TODAY
    for options, expected in [
        (("--patient", "12345"), "no eye"),
        (("--patient", "999", "--eye", "R"), "also specify the patient's name"),
        (("--patient", "12345", "--eye", "R", "--name", "Other^Person"), "belongs to: Müller\\^Anna"),
        (("--patient", "UNKNOWN", "--eye", "R"), "placeholder"),
    ]:
        with pytest.raises(OphthaError, match=expected):
            site.harness.run_command(*command, *options)
    assert "Müller^Anna" in site.harness.run_command(*command, "--patient", "12345", "--eye", "R")
    exam, emptied = site.harness.run_until_idle()
    site.deliver_all()
    assert (exam["images"], emptied["state"], site.list_held()) == (3, "withdrawn", [])
    assert "was not read" in get_sr_text(pacs.received[-2])
    assert {dataset.PatientID for dataset in pacs.received} == {"12345"}
    assert pacs.list_modalities()[:3] == ["OP"] * 3
    site.harness.run_command("purge", "--patient", "12345")
    assert (count_rows(site.harness, Exam), site.harness.list_spool_files()) == (0, [])


def test_reviewer_assigns_and_dismisses_in_the_console(make_site, pacs):
    pacs.patients = [PATIENT, OTHER_PATIENT]
    site = make_site(pacs)
    for number in (1, 2, 3):
        site.write_file(f"<b>/{number}.png", make_noise(number))
    site.poll_directory()
    (group,), client = site.list_held(), create_user_client(site.home, "reader", Role.REVIEWER)
    first, second, third = (file["id"] for file in group["files"])
    assert "&lt;b&gt;/1.png" in client.get("/files").text
    url = f"/files/{group['group']}"
    form = {"file": [first, second], "patient_id": "12345", "date": TODAY, "birth_date": "", "eye": "L"}
    form |= {"modality": "fundus"}
    response = client.post(f"{url}/assign", data=form)
    assert (response.status_code, "Other^Person" in response.text) == (400, True)
    assert "Assigned 2 files" in client.post(f"{url}/assign", data=form | {"birth_date": "1999-09-09"}).text
    assert {(row.patient_name, row.eye, row.modality) for row in site.list_images()} == {
        ("Other^Person", "L", "fundus")
    }
    assert client.post(f"{url}/dismiss").status_code == 400
    assert "dismissed by a user" in client.post(f"{url}/dismiss", data={"file": third}).text.lower()
    with site.home.database.begin_read() as session:
        actions = session.scalars(select(Event.action).filter_by(author="reader")).all()
    assert {"view files", "assign files", "dismiss files"} <= set(actions)
    assert (site.list_held(), len(site.harness.list_spool_files())) == ([], 2)


def test_corrected_directory_name_or_pattern_releases_held_files(site):
    site.write_frames(f"12354/{TODAY}/OD", [1, 2])
    site.write_frames(f"export/{VISIT}", [3])
    site.poll_directory()
    (site.directory / "12354").rename(site.directory / "12345")
    site.poll_until(lambda: len(site.list_held()) == 1)
    assert (site.harness.list_exams()[0]["patient_id"], len(site.list_images())) == ("12345", 3)
    site.restart_watcher(pattern="export/{patient}/{date}/{eye}")
    site.poll_until(lambda: not site.list_held())
    assert [exam["images"] for exam in site.harness.list_exams()] == [3, 0]


def test_file_moved_to_another_patient_waits_for_a_user(analysing_site, pacs):
    site = analysing_site
    pacs.patients = [PATIENT, PATIENT | {"PatientID": "777"}]
    site.write_frames(numbers=[1])
    site.poll_until(lambda: not site.list_held())
    site.harness.run_until_idle()
    (site.directory / "12345").rename(site.directory / "777")
    site.poll_directory()
    site.deliver_all()
    (group,) = site.list_held()
    assert ("was moved" in group["reasons"][0], pacs.received) == (True, [])
    site.harness.run_command("watch", "assign", group["group"], "--patient", "777")
    assert [exam["images"] for exam in site.harness.run_until_idle()] == [0, 1]
    site.deliver_all()
    assert {dataset.PatientID for dataset in pacs.received} == {"777"}


def test_report_and_retention_wait_for_rejected_images(make_site, pacs, bundles):
    site = make_site(pacs, IVCM, storage={"retention_days": 0})
    site.harness.activate_bundles(bundles["fk"])
    site.write_frames(numbers=[1])
    site.write_file("IM1", build_frame("D1"))
    site.poll_until(lambda: not site.list_held())
    site.harness.run_until_idle()
    pacs.get_status = lambda dataset: 0xA700 * (dataset.Modality == "OP")
    site.deliver_all()
    retention.remove_expired(site.home)
    (unsent,) = site.harness.run_json("status")["unsent_images"]
    assert (pacs.received, unsent["count"], "0xA700" in unsent["error"]) == ([], 2, True)
    pacs.get_status = lambda _: 0
    site.deliver_all()
    for patient_id in ("12345", "D1"):
        assert [item.Modality for item in pacs.received if item.PatientID == patient_id] == [
            "OP",
            "SR",
            "DOC",
        ]
    site.harness.receive_images(*pacs.received)  # The PACS forwards everything back.
    assert [(exam["images"], exam["revision"]) for exam in site.harness.run_until_idle()] == [(1, 1)] * 2


def test_images_are_decompressed_for_a_pacs_that_accepts_no_jpeg(make_site, start_server):
    pacs = start_server(QueryPacs([uid.ImplicitVRLittleEndian]))
    site, original = make_site(pacs, IVCM), build_frame("D1")
    site.write_file(f"{VISIT}/1.jpg", make_noise())
    site.write_file("IM1", make_dcmtk_converter("dcmcjpeg")(original))
    site.poll_until(lambda: not site.list_held())
    site.harness.close_exams()
    site.deliver_all()
    (stored, _), received = site.read_images(), {dataset.PatientID: dataset for dataset in pacs.received}
    assert (received["12345"].SOPInstanceUID, received["12345"].LossyImageCompression) == (
        stored.SOPInstanceUID,
        "01",
    )
    assert np.array_equal(received["12345"].pixel_array, stored.pixel_array)
    assert np.array_equal(received["D1"].pixel_array, original.pixel_array)


def test_purged_patient_leaves_no_trace_and_is_not_ingested_again(analysing_site):
    site = analysing_site
    site.write_frames(numbers=[1])
    site.write_frames(f"12345/{TODAY}/both", [2])
    site.write_frames("Müller 12345", [3])
    site.write_file("12345/notes.txt", b"text")
    site.poll_until(lambda: len(site.list_images()) == 3)
    site.harness.run_until_idle()
    site.harness.run_command("purge", "--patient", "12345")
    shutil.copytree(site.directory / "12345" / str(TODAY), site.directory / "copy")
    (site.directory / VISIT / "frame1.bmp").touch()
    site.restart_watcher()
    site.poll_directory()
    assert not any(site.harness.run_json("exams", "list").values())
    assert site.harness.list_spool_files() == []
    stored = b"".join(path.read_bytes() for path in site.home.directory.glob("ophtha.db*"))
    assert not any(text in stored for text in (b"12345/", b"ID 12345", b'"12345', "Müller".encode()))


def test_migration_keeps_stored_images(make_site, database):
    site = make_site(database=database)
    with site.home.database.writer.begin() as connection:
        backup.drop_schema(connection)
        migrate_schema(connection, "0010")
        connection.execute(INSERT_IMAGE, {"state": "skipped", "reason": "stored before", "uid": "1"})
        migrate_schema(connection)
    site.write_file("notes.txt", b"text")
    site.poll_directory()
    assert [row.reason for row in site.list_images(InstanceState.SKIPPED)][:-1] == ["stored before"]


def test_status_shows_the_latest_error_of_unsent_images(site, pacs):
    site.write_frames(numbers=[1, 2])
    site.poll_until(lambda: not site.list_held())
    site.harness.close_exams()
    pacs.get_status = lambda dataset: {1: 0xC000, 2: 0xA700}[dataset.InstanceNumber]
    site.deliver_all()
    (unsent,) = site.harness.run_json("status")["unsent_images"]
    assert (unsent["count"], "0xA700" in unsent["error"]) == (2, True)
