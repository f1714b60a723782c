"""Sign-offs, from the store to their reports, later revisions and later visits."""

import datetime
import shutil
from dataclasses import replace

import pytest
from pydicom import Dataset, dcmread
from sqlalchemy import select, text, update

from ophtha_daemon import api
from ophtha_daemon.analysis import revision, signed_revision
from ophtha_daemon.analysis.worker import Worker
from ophtha_daemon.demo.objects import Study
from ophtha_daemon.maintenance import retention
from ophtha_daemon.models.errors import OphthaError
from ophtha_daemon.models.findings import Outcome, Task
from ophtha_daemon.store import backup, queue
from ophtha_daemon.store.database import migrate_schema
from ophtha_daemon.store.sign_off_tables import StoredSignOff
from ophtha_daemon.store.sign_offs import StaleSignOffError
from ophtha_daemon.store.tables import (
    Activation,
    Alert,
    AnalysedEye,
    Analysis,
    Delivery,
    DeliveryState,
    Event,
    Job,
    JobState,
    ReportObject,
    Revision,
)
from tests.reports.examples import extract_text, find_items, list_texts
from tests.support.exam_lifecycle import (
    OLD_DATE,
    PEERS,
    count_rows,
    make_frames,
    mark_all_delivered,
    shift_timestamps_back,
)
from tests.support.harness import make_photograph
from tests.support.measured_visits import (
    analyse_in_turn,
    build_visit,
    capture_reports,
    inject_measurements,
    update_thresholds,
)
from tests.support.signing import build_submission, list_predecessors, list_values, sign_exam, submit_sign_off

FINDING, VCDR = "121071", "131257"
REPLACED, ADDENDED = "Replaced report", "Addended report"


@pytest.fixture(autouse=True)
def reports(monkeypatch):
    inject_measurements(monkeypatch)
    return capture_reports(monkeypatch)


@pytest.fixture
def make_site(make_harness, bundles):
    def create_harness(task="glaucoma", **sections):
        harness = make_harness(peers=PEERS, **sections).activate_bundles(bundles[task])
        if task == "glaucoma":
            update_thresholds(harness, vcdr_offset=0, vcdr_repeatability=0.1)
        return harness

    return create_harness


@pytest.fixture
def harness(make_site):
    return make_site()


@pytest.fixture
def study():
    return Study("P1")


def analyse_advanced_eye(harness, study, **attributes):
    image = study.build_photograph(make_photograph("advanced"), "R", **attributes)
    assert analyse_in_turn(harness, image)[0]["results"][0]["outcome"] == "advanced"
    return image


def build_sequence(study, *, is_positive):
    return [study.build_confocal(frame) for frame in make_frames(40, is_positive=is_positive)]


def select_values(harness, column, *conditions):
    with harness.home.database.begin_read() as session:
        return session.scalars(select(column).where(*conditions)).all()


def execute_statement(harness, statement):
    with harness.home.database.begin_write() as session:
        session.execute(statement)


def run_with_retries(harness):
    """Run the worker until no job is queued, without waiting for back-offs."""
    while count_rows(harness, Job, Job.state == JobState.QUEUED):
        execute_statement(harness, update(Job).values(available_at=datetime.datetime.now(datetime.UTC)))
        assert harness.worker.process_next_batch()


def raise_error(*_arguments, **_options):
    raise RuntimeError


def test_a_sign_off_overrules_the_model_and_is_counted_once(make_site, database, study):
    harness = make_site(database=database, site={"organisation": "Eye Clinic"})
    analyse_advanced_eye(harness, study)
    eye_ids = select_values(harness, AnalysedEye.id)
    sign_exam(harness, R="none", note="A large, healthy disc.")
    (exam,) = harness.run_until_idle()
    first, signed = harness.read_reports()
    assert (signed.VerificationFlag, signed.PreliminaryFlag) == ("VERIFIED", "FINAL")
    (observer,) = signed.VerifyingObserverSequence
    assert (observer.VerifyingObserverName, observer.VerifyingOrganization) == ("Example^Ada", "Eye Clinic")
    assert list_predecessors(signed) == {first.SOPInstanceUID: REPLACED}
    assert list_values(signed, FINDING) == ["NONE", "OVERRULED"]
    assert list_values(signed, "MODEL-OUTCOME") == ["ADVANCED"]
    assert [item.InstanceNumber for item in harness.read_reports("KO")] == [1]
    assert (exam["revision"], exam["result_status"]) == (2, "final")
    assert (exam["results"][0]["outcome"], exam["results"][0]["signed_outcome"]) == ("advanced", "none")
    assert api.list_exams(harness.home.directory).exams[0].sign_offs[0].eyes[0].outcome is Outcome.NONE
    assert "signed R: none" in harness.run_command("exams", "list")
    assert "A large, healthy disc." in harness.run_command("exams", "show", 1)
    assert select_values(harness, AnalysedEye.id, AnalysedEye.is_latest) == eye_ids
    actions = select_values(harness, Event.action)
    assert [actions.count(name) for name in ("report", "sign off", "report sign-off")] == [1, 1, 1]
    harness.run_command("purge", "--patient", "P1")
    assert count_rows(harness, StoredSignOff) == 0


@pytest.mark.parametrize("has_bundle_files", [True, False])
def test_the_displayed_result_is_quoted_without_an_active_model(harness, study, reports, has_bundle_files):
    analyse_advanced_eye(harness, study)
    update_thresholds(harness, glaucoma_probability=0.99)
    execute_statement(harness, update(Activation).values(is_withdrawn=True))
    if not has_bundle_files:
        shutil.rmtree(harness.home.bundles)
    sign_exam(harness, R="early")
    assert harness.list_exams()[0]["state"] == "queued"
    assert Worker(harness.home).process_next_batch()
    displayed, signed = reports
    assert (signed.results, signed.model.thresholds) == (displayed.results, displayed.model.thresholds)
    assert bool(signed.illustrations[0]) is has_bundle_files


def test_an_exam_is_signed_after_retention_removed_its_files(harness, study):
    issuer = Dataset()
    issuer.LocalNamespaceEntityID = "RIS"
    attributes = {"SpecificCharacterSet": "ISO_IR 192", "PatientName": "Yamada^Taro=山田^太郎"}
    analyse_advanced_eye(
        harness, study, AccessionNumber="A17", IssuerOfAccessionNumberSequence=[issuer], **attributes
    )
    (first,) = harness.read_reports()
    mark_all_delivered(harness)
    shift_timestamps_back(harness, days=31)
    retention.remove_expired(harness.home)
    assert not [path for path in harness.list_spool_files() if path.suffix == ".dcm"]
    sign_exam(harness, R="none")
    harness.run_until_idle()
    (path,) = select_values(
        harness, ReportObject.file, ReportObject.file.is_not(None), ReportObject.report_type == "SR"
    )
    signed = dcmread(harness.home.spool.get_path(path))
    assert (signed.VerificationFlag, signed.AccessionNumber) == ("VERIFIED", "A17")
    keywords = "PatientName", "PatientSex", "StudyDate", "StudyTime", "IssuerOfAccessionNumberSequence"
    assert [signed[keyword] for keyword in keywords] == [first[keyword] for keyword in keywords]

    execute_statement(harness, update(Analysis).values(study_attributes=None))  # As from an earlier release.
    with pytest.raises(OphthaError, match="files are no longer kept"):
        sign_exam(harness, R="early")


def test_an_exam_that_was_not_analysed_is_signed_and_quoted(harness, reports, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(revision.eye_analysis, "analyse_eyes", raise_error)
        harness.receive_images(build_visit(2020, 0.5))
        harness.close_exams()
        run_with_retries(harness)
    assert reports[0].failure
    sign_exam(harness, R="early")
    harness.run_until_idle()
    signed = harness.read_reports()[-1]
    assert list_values(signed, FINDING) == ["EARLY"]
    assert "signed report" in signed.SeriesDescription
    assert count_rows(harness, Job) == 0
    (prior,) = analyse_in_turn(harness, build_visit(2021, 0.5))[1]["results"][0]["priors"]
    assert (prior["outcome"], prior["is_signed"]) == ("early", True)


def test_a_held_exam_sends_its_sign_off_after_the_hold(harness, study):
    image = analyse_advanced_eye(harness, study)
    sign_exam(harness, R="none")
    image.PatientID = "P2"
    harness.receive_images(image)
    harness.run_until_idle()
    assert len(harness.read_reports()) == 1
    harness.run_command("exams", "resolve", 1, "--keep", "existing")
    assert harness.run_until_idle()[0]["result_status"] == "final"


def test_a_sign_off_precedes_an_analysis_that_was_already_running(make_site, database, study, monkeypatch):
    harness = make_site(database=database)
    analyse_advanced_eye(harness, study)
    harness.run_command("reprocess", "--study", study.uid)
    build_objects, submissions = revision.build_objects, [build_submission(harness, R="none")]

    def sign_and_build(report):
        if submissions:
            submit_sign_off(harness, submissions.pop())
        return build_objects(report)

    monkeypatch.setattr(revision, "build_objects", sign_and_build)
    (exam,) = harness.run_until_idle()
    flags = [(item.InstanceNumber, item.VerificationFlag) for item in harness.read_reports()]
    assert flags == [(1, "UNVERIFIED"), (2, "VERIFIED"), (3, "UNVERIFIED")]
    latest = harness.read_reports()[-1]
    assert (list_predecessors(latest), list_values(latest, FINDING)) == ({}, ["NONE", "OVERRULED"])
    assert (exam["result_status"], list_values(latest, "NEW-FINDING")) == ("preliminary", [])


def test_a_sign_off_survives_a_killed_worker_and_a_late_image(harness, study):
    analyse_advanced_eye(harness, study)
    sign_exam(harness, R="none")
    with harness.home.database.begin_write() as session:
        assert queue.claim_job(session, [Task.GLAUCOMA], 600)  # Its worker never finishes.
    analyse_in_turn(harness, study.build_photograph(make_photograph(eye="L"), "L"))
    assert len(harness.read_reports()) == 1
    run_with_retries(harness)
    assert [item.VerificationFlag for item in harness.read_reports()[1:]] == ["VERIFIED", "UNVERIFIED"]


def test_a_restored_backup_sends_its_pending_sign_off(harness, make_harness, study, tmp_path):
    analyse_advanced_eye(harness, study)
    sign_exam(harness, R="none")
    harness.run_command("backup", tmp_path / "backup")
    restored = make_harness()
    restored.run_command("restore", tmp_path / "backup")
    restored.run_until_idle()
    assert restored.read_reports()[-1].VerifyingObserverSequence[0].VerifyingObserverName == "Example^Ada"


def test_a_failed_sign_off_is_retried_by_reprocessing(harness, study, monkeypatch):
    analyse_advanced_eye(harness, study)
    sign_exam(harness, R="none")
    with monkeypatch.context() as patch:
        patch.setattr(signed_revision, "assemble_report", raise_error)
        run_with_retries(harness)
    assert harness.list_exams()[0]["state"] == "failed"
    harness.run_command("reprocess", "--failed")
    harness.run_until_idle()
    assert harness.read_reports()[1].VerificationFlag == "VERIFIED"


def test_a_stale_or_invalid_sign_off_is_rejected(harness, study):
    harness.receive_images(study.build_photograph(make_photograph(), "R"))
    with pytest.raises(OphthaError, match="no report yet"):
        sign_exam(harness, R="none")
    harness.run_until_idle()
    displayed = build_submission(harness, R="none")
    (eye,) = displayed["eyes"]
    invalid_names = "", "^", "A" * 65, "A\\B", "A\nB", "A^B^C^D^E^F", "A=B=C=D", "A\ud800"
    invalid_eyes = {"outcome": Outcome.POSITIVE}, {"note": "\0"}, {"note": "a" * 1001}, {"eye_key": "L"}
    for changes in (
        *({"signer_name": name} for name in invalid_names),
        *({"eyes": [replace(eye, **fields)]} for fields in invalid_eyes),
        *({"eyes": []}, {"eyes": [eye, eye]}, {"exam_id": 2}, {"displayed_revision": 2}),
    ):
        with pytest.raises(OphthaError):
            submit_sign_off(harness, displayed | changes)
    harness.run_command("reprocess", "--study", study.uid)
    harness.run_until_idle()
    with pytest.raises(StaleSignOffError, match="newer report"):
        submit_sign_off(harness, displayed)
    displayed = build_submission(harness, R="none")
    submit_sign_off(harness, displayed)
    with pytest.raises(StaleSignOffError, match="has been signed"):
        submit_sign_off(harness, displayed)
    displayed = build_submission(harness, R="none")
    harness.receive_images(study.build_photograph(make_photograph(seed=501), "R"))
    with pytest.raises(StaleSignOffError, match="images have changed"):
        submit_sign_off(harness, displayed)
    with pytest.raises(StaleSignOffError, match="not analysed yet"):
        sign_exam(harness, R="none")
    assert count_rows(harness, StoredSignOff) == 1


def test_only_its_author_replaces_a_sign_off(harness, study, reports):
    analyse_advanced_eye(harness, study)
    sign_exam(harness, R="none")
    sign_exam(harness, R="advanced", account="bo", name="Bo Example")
    sign_exam(harness, R="early")
    (exam,) = harness.run_until_idle()
    _, first, addendum, amendment = harness.read_reports()
    assert [report.status for report in reports] == ["preliminary", "final", "corrected", "corrected"]
    assert list_predecessors(addendum) == {first.SOPInstanceUID: ADDENDED}
    assert list_predecessors(amendment) == {first.SOPInstanceUID: REPLACED, addendum.SOPInstanceUID: ADDENDED}
    (other,) = find_items(amendment, "OTHER-SIGN-OFF")
    assert "Right eye: Signs of moderate or advanced glaucoma." in list_texts(other)
    assert list_values(amendment, "VERDICT")[0] == "Right eye: Signs of early glaucoma."
    assert 'was "No signs of glaucoma"' in list_values(amendment, "REVISION")[0]
    assert list_values(amendment, FINDING)[:2] == ["EARLY", "ADVANCED"]  # One signer agrees with the model.
    assert [len(list_values(item, "DISAGREEMENT")) for item in (first, addendum)] == [0, 1]
    assert [item["is_current"] for item in exam["sign_offs"]] == [True, True, False]
    assert select_values(harness, Event.author, Event.action == "amend sign-off") == ["ada"]


def test_a_late_positive_after_a_signed_negative_is_alerted(make_site, study):
    harness = make_site("fk", monitoring={"webhook_url": "http://127.0.0.1:1/"})
    harness.receive_images(*build_sequence(study, is_positive=True))
    assert harness.run_until_idle()[0]["results"][0]["outcome"] == "positive"
    sign_exam(harness, R="negative")
    harness.run_command("reprocess", "--study", study.uid)
    harness.run_until_idle()
    assert count_rows(harness, Alert) == 1
    harness.receive_images(*build_sequence(study, is_positive=True))
    harness.run_until_idle()
    assert count_rows(harness, Alert) == 2
    latest, page = harness.read_reports()[-1], extract_text(harness.read_reports("DOC")[-1])
    assert (latest.VerificationFlag, "VerifyingObserverSequence" in latest) == ("UNVERIFIED", False)
    assert "NEW FINDING" in latest.SeriesDescription
    assert list_values(latest, FINDING)[:2] == ["NEGATIVE", "POSITIVE"]
    assert [item.InstanceNumber for item in harness.read_reports("KO")] == [1, 4]
    phrases = "40 of the exam's 80 images", "No fungal filaments seen", "NEW FINDING", "filaments suspected"
    assert sorted(phrases, key=page.index) == list(phrases)


def test_a_finding_that_was_alerted_and_signed_is_not_alerted_again(make_site, study):
    harness = make_site("fk", monitoring={"webhook_url": "http://127.0.0.1:1/"})
    analyse_in_turn(harness, study.build_confocal(make_frames()[0]))
    sign_exam(harness, R="negative")
    harness.receive_images(*build_sequence(study, is_positive=True))
    harness.run_until_idle()
    sign_exam(harness, R="positive")
    harness.run_command("reprocess", "--study", study.uid)
    assert harness.run_until_idle()[0]["revision"] == 5
    assert count_rows(harness, Alert, Alert.text.contains("positive")) == 1


def test_a_signed_positive_of_an_old_exam_has_urgent_priority(make_site):
    harness = make_site("fk")
    harness.receive_images(Study("P1", OLD_DATE).build_confocal(make_frames()[0]))
    assert harness.run_until_idle()[0]["results"][0]["outcome"] == "ungradable"
    assert set(select_values(harness, Delivery.priority)) == {1 + queue.OLD_EXAM_PENALTY}
    sign_exam(harness, R="positive")
    harness.run_until_idle()
    assert set(select_values(harness, Delivery.priority)) == {1}


@pytest.mark.parametrize("is_covered", [True, False])
def test_a_sign_off_ends_only_if_a_covered_image_is_withdrawn(harness, study, is_covered):
    first, second = (study.build_photograph(make_photograph(eye=eye), eye) for eye in "RL")
    analyse_in_turn(harness, first)
    sign_exam(harness, R="early")
    analyse_in_turn(harness, second)
    signed = harness.read_reports()[1]
    withdrawn = first if is_covered else second
    harness.receive_images(
        study.build_photograph(
            make_photograph(seed=501), "R" if is_covered else "L", SOPInstanceUID=withdrawn.SOPInstanceUID
        )
    )
    harness.run_until_idle()
    harness.run_command("exams", "resolve", 1, "--keep", "new")
    (exam,) = harness.run_until_idle()
    latest = harness.read_reports()[-1]
    assert bool(find_items(latest, "SIGN-OFF")) is exam["sign_offs"][0]["is_current"] is not is_covered
    states = select_values(harness, Delivery.state, Delivery.exam_id == 1, Delivery.revision == 2)
    assert set(states) == {DeliveryState.WITHDRAWN if is_covered else DeliveryState.PENDING}
    assert (signed.SOPInstanceUID in list_predecessors(latest)) is is_covered


def test_a_rejected_measurement_leaves_this_and_later_visits(make_site, database, reports):
    harness = make_site(database=database)
    harness.receive_images(build_visit(2020, 0.31), build_visit(2020, 0.45, "L"), build_visit(2021, 0.6))
    assert harness.run_until_idle()[1]["results"][0]["priors"][0]["is_changed"]
    sign_exam(harness, 2, R="none")
    sign_exam(harness, R="early", L="none", rejected=["R"])
    first, later = harness.run_until_idle()
    assert [bool(result["measurements"]) for result in first["results"]] == [False, True]
    assert first["vcdr_asymmetry"] is None
    (prior,) = later["results"][0]["priors"]
    assert (prior["outcome"], prior["is_signed"]) == ("early", True)
    assert (prior["measurements"], prior["is_changed"]) == ({}, None)
    assert (later["revision"], reports[-1].replaces.cause) == (
        3,
        "an earlier result that it quoted was withdrawn",
    )
    is_later_sign_off = Delivery.exam_id == 2, Delivery.revision == 2
    assert set(select_values(harness, Delivery.state, *is_later_sign_off)) == {DeliveryState.PENDING}
    signed, page = harness.read_reports()[-2], extract_text(harness.read_reports("DOC")[-2])
    assert [item.MeasuredValueSequence[0].NumericValue for item in find_items(signed, VCDR)] == [0.45]
    overlays = [[item.overlay is not None for item in eye] for eye in reports[-2].illustrations]
    assert overlays == [[False, False], [False, True]]
    assert ("0.31" in page, "rejected the disc outline" in page) == (False, True)

    harness.run_command("reprocess", "--patient", "P1")
    assert not harness.run_until_idle()[0]["results"][0]["measurements"]
    sign_exam(harness, R="early", L="none", account="bo")
    assert not harness.run_until_idle()[0]["results"][0]["measurements"]
    sign_exam(harness, R="early", L="none")
    first, later = harness.run_until_idle()
    assert first["results"][0]["measurements"]["vcdr"]["value"] == 0.31
    assert reports[-1].priors[0][0].is_changed


def test_the_migration_keeps_revisions_unsigned(database_harness):
    with database_harness.home.database.writer.begin() as connection:
        backup.drop_schema(connection)
        migrate_schema(connection, "0007")
        for statement in (
            "INSERT INTO exams (id, key, task, patient_id, issuer) VALUES (1, '', 'fk', 'A', '')",
            "INSERT INTO revisions (exam_id, number, image_ids, is_requested, created_at) "
            "VALUES (1, 1, '[]', FALSE, '2026-01-05 09:00:00.000000')",
        ):
            connection.execute(text(statement))
        migrate_schema(connection)
    assert select_values(database_harness, Revision.is_signed) == [False]
