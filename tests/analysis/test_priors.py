"""Prior visits: matching, comparison, late arrivals, corrections of identity, retention and purge."""

import csv
import datetime
import json

import pytest
from pydicom.uid import UID
from sqlalchemy import event, update

from ophtha_daemon.analysis import priors, revision
from ophtha_daemon.demo.objects import Study
from ophtha_daemon.maintenance import retention
from ophtha_daemon.models.glaucoma.change import is_vcdr_changed
from ophtha_daemon.monitoring import exam_queries
from ophtha_daemon.store import queue, visits
from ophtha_daemon.store.tables import Activation, Analysis, Delivery, DeliveryState
from ophtha_daemon.store.visit_tables import IdentityReplacement, PriorReference
from tests.support import records
from tests.support.exam_lifecycle import (
    PEERS,
    build_frame,
    count_rows,
    make_frames,
    mark_all_delivered,
    shift_timestamps_back,
)
from tests.support.measured_visits import (
    analyse_in_turn,
    build_visit,
    capture_reports,
    inject_measurements,
    update_thresholds,
)


@pytest.fixture(autouse=True)
def reports(monkeypatch):
    inject_measurements(monkeypatch)
    return capture_reports(monkeypatch)


@pytest.fixture
def make_measuring_harness(make_harness, bundles):
    def create_harness(**sections):
        harness = make_harness(peers=PEERS, **sections).activate_bundles(bundles["glaucoma"])
        update_thresholds(harness, vcdr_offset=0, vcdr_repeatability=0.1)
        return harness

    return create_harness


@pytest.fixture
def harness(make_measuring_harness):
    return make_measuring_harness()


def get_priors(exam):
    return exam["results"][0]["priors"]


def list_prior_years(exam):
    return [int(prior["date"][:4]) for prior in get_priors(exam)]


def move_to_another_patient(harness, image):
    """Resend `image` under another patient, as a PACS does after a correction. This opens a hold."""
    image.PatientID, image.PatientName = "P2", "Phantom^P2"
    harness.receive_images(image)


@pytest.mark.parametrize(
    ("change", "repeatability", "expected"),
    [(0.11, 0.1, True), (-0.11, 0.1, True), (0.1, 0.1, False), (0.9, 0, False)],
)
def test_a_change_must_exceed_a_measured_repeatability(change, repeatability, expected):
    assert is_vcdr_changed(change, repeatability) is expected


def test_priors_are_listed_newest_first_and_recorded(harness, reports, tmp_path):
    left_eye = build_visit(2022, 0.45, "L")
    harness.receive_images(build_visit(2022, 0.65), left_eye, build_visit(2020, 0.5), build_visit(2021, 0.6))
    latest = harness.run_until_idle()[0]
    right, left = latest["results"]
    assert right["measurements"]["vcdr"] == {"value": 0.65, "low": 0.55, "high": 0.75}
    assert (latest["vcdr_asymmetry"], latest["revision"], left["priors"]) == (0.2, 1, [])
    assert [(row["date"], row["vcdr_change"], row["is_changed"]) for row in right["priors"]] == [
        ("2021-03-01", 0.05, False),
        ("2020-03-01", 0.15, True),
    ]
    assert right["priors"][0]["measurements"] == {"vcdr": {"value": 0.6, "low": 0.5, "high": 0.7}}
    assert [[prior.date.year for prior in eye] for eye in reports[-1].priors] == [[2021, 2020], []]
    (details,) = harness.run_json("exams", "show", 1)["revisions"]
    assert [(row["eye"], row["exam"], row["revision"]) for row in details["quoted_priors"]] == [
        ("R", 2, 1),
        ("R", 3, 1),
    ]
    text = harness.run_command("exams", "show", 1)
    assert "vCDR 0.65 (0.55 to 0.75)" in text
    assert "2020-03-01: none, vCDR 0.50; the change of +0.15 exceeds the repeatability" in text

    harness.run_command("export", "results", path := tmp_path / "results.csv", "--since", "2022-01-01")
    row, left_row = csv.DictReader(path.read_text(encoding="utf-8-sig").splitlines())
    columns = "vcdr", "vcdr_asymmetry", "prior_date", "prior_vcdr", "vcdr_change", "is_changed"
    assert [row[name] for name in columns] == ["0.65", "0.2", "2021-03-01", "0.6", "0.05", "False"]
    assert (json.loads(row["priors"]), left_row["priors"]) == (right["priors"], "")


@pytest.mark.parametrize(
    ("previous", "later"),
    [
        ({"IssuerOfPatientID": "A"}, {"IssuerOfPatientID": "B"}),
        ({"patient_id": "UNKNOWN"}, {"patient_id": "UNKNOWN"}),
        ({"eye": None}, {"eye": None}),
        ({"eye": "L"}, {}),
        ({"StudyDate": None, "AcquisitionDateTime": None}, {}),
    ],
    ids=["issuer", "placeholder", "unstated eye", "other eye", "no date"],
)
def test_no_prior_without_the_same_identified_eye(harness, reports, previous, later):
    exams = analyse_in_turn(harness, build_visit(2020, 0.3, **previous), build_visit(2021, 0.6, **later))
    assert [get_priors(exam) for exam in exams] == [[], []]
    first_uid, second_uid = (report.tracking_uids[0] for report in reports)
    assert (first_uid is None) == (previous == later)
    assert first_uid is None or first_uid != second_uid or "StudyDate" in previous


def test_comparison_needs_the_same_camera_model_and_a_repeatability(harness):
    unnamed = {"Manufacturer": None, "DeviceSerialNumber": None}
    analyse_in_turn(harness, build_visit(2017, 0.5), build_visit(2018, 0.2))
    other_model = records.add_model(harness, "other", mode="shadow")
    with harness.home.database.begin_write() as session:
        session.execute(update(Analysis).filter_by(id=2).values(bundle_id=other_model.id))
    analyse_in_turn(harness, build_visit(2019, 0.2, Manufacturer="Other"), build_visit(2020, 0.2, **unnamed))
    update_thresholds(harness, vcdr_offset=0.2)
    latest = analyse_in_turn(harness, build_visit(2021, 0.6))[-1]
    assert [
        (row["vcdr_change"], row["is_changed"], row["incomparable_reason"]) for row in get_priors(latest)
    ] == [
        (None, None, "the camera is not recorded"),
        (None, None, "taken with another camera"),
        (None, None, "measured by another model"),
        (0.1, False, None),
    ]
    assert [row["measurements"]["vcdr"]["value"] for row in get_priors(latest)] == [0.4, 0.4, 0.2, 0.7]
    latest = analyse_in_turn(harness, build_visit(2022, 0.9, **unnamed))[-1]
    assert get_priors(latest)[1]["incomparable_reason"] == "the camera is not recorded"
    update_thresholds(harness, vcdr_repeatability=0)
    latest = analyse_in_turn(harness, build_visit(2023, 0.1))[-1]
    assert get_priors(latest)[1]["incomparable_reason"] == "the model's repeatability has not been measured"

    with harness.home.database.begin_write() as session:  # The state after a rollback of that model.
        session.execute(update(Activation).filter_by(id=2).values(mode="active", is_withdrawn=True))
    assert list_prior_years(harness.list_exams()[-1]) == [2022, 2021, 2020, 2019, 2017]


def test_only_the_latest_revision_of_a_visit_is_a_prior(harness, monkeypatch):
    images = (
        build_visit(2019, 0.3),
        build_visit(2020, 0.3),
        build_visit(2020, 0.4, InstanceNumber=2, SeriesNumber=2),
    )
    latest = analyse_in_turn(harness, *images, build_visit(2021, 0.4))[-1]
    first, _ = get_priors(latest)
    assert first["measurements"]["vcdr"] == harness.list_exams()[1]["results"][0]["measurements"]["vcdr"]
    monkeypatch.setattr(priors, "MAX_PRIORS", 1)
    assert list_prior_years(harness.list_exams()[-1]) == [2020]


def test_a_late_visit_revises_the_latest_report_only_if_it_shows_a_change(harness, reports):
    latest, _ = analyse_in_turn(harness, build_visit(2022, 0.6), build_visit(2021, 0.55))
    assert (latest["revision"], list_prior_years(latest)) == (1, [2021])
    latest, middle, *_ = analyse_in_turn(harness, build_visit(2020, 0.3), build_visit(2019, 0.2))
    assert (latest["revision"], list_prior_years(latest)) == (2, [2021, 2020, 2019])
    assert (middle["revision"], list_prior_years(middle)) == (1, [2020, 2019])
    (revised,) = (report for report in reports if report.replaces)
    assert revised.replaces.cause == "an earlier visit alters the comparison"
    assert [prior.is_changed for prior in revised.priors[0]] == [False, True]


def test_a_corrected_prior_revises_the_reports_that_quoted_it(make_measuring_harness, database, reports):
    harness, misfiled = make_measuring_harness(database=database), build_visit(2020, 0.3)
    assert list_prior_years(analyse_in_turn(harness, misfiled, build_visit(2021, 0.6))[1]) == [2020]
    move_to_another_patient(harness, misfiled)
    assert get_priors(harness.list_exams()[1]) == []
    harness.run_command("exams", "resolve", 1, "--keep", "new")
    assert count_rows(harness, Delivery, Delivery.state == DeliveryState.PENDING) == 0
    _, later, corrected = harness.run_until_idle()
    assert (later["revision"], get_priors(later), get_priors(corrected)) == (2, [], [])
    (revised,) = (report for report in reports if report.replaces)
    assert (revised.replaces.cause, revised.priors) == (
        "an earlier result that it quoted was withdrawn",
        [[]],
    )
    assert harness.run_json("exams", "show", 2)["revisions"][0]["quoted_priors"][0]["is_withdrawn"]


@pytest.mark.parametrize(
    ("held", "other", "expected_revision"),
    [((2020, 0.3), (2021, 0.6), 2), ((2020, 0.55), (2021, 0.6), 1), ((2021, 0.6), (2020, 0.3), 2)],
)
@pytest.mark.parametrize(
    "command", [("exams", "resolve", 1, "--keep", "existing"), ("purge", "--patient", "P2")]
)
def test_the_end_of_a_hold_revises_the_latest_report_only_if_it_shows_a_change(
    harness, reports, held, other, expected_revision, command
):
    analyse_in_turn(harness, image := build_visit(*held))
    harness.receive_images(build_visit(*held, patient_id="P2", StudyInstanceUID=image.StudyInstanceUID))
    analyse_in_turn(harness, build_visit(*other))
    harness.run_command(*command)
    latest = max(harness.run_until_idle(), key=lambda exam: exam["date"])
    assert latest["revision"] == len(reports) - 1 == expected_revision
    assert expected_revision == 1 or [prior.is_changed for prior in reports[-1].priors[0]] == [True]


def test_a_prior_that_is_held_during_rendering_is_not_reported(harness, reports, monkeypatch):
    analyse_in_turn(harness, misfiled := build_visit(2020, 0.3))
    build_objects = revision.build_objects

    def hold_and_build(report):
        if report.priors[0]:
            move_to_another_patient(harness, misfiled)
        return build_objects(report)

    monkeypatch.setattr(revision, "build_objects", hold_and_build)
    assert analyse_in_turn(harness, build_visit(2021, 0.6))[1]["revision"] == 1
    assert [len(report.priors[0]) for report in reports[1:]] == [1, 0]
    assert count_rows(harness, PriorReference) == 0
    monkeypatch.setattr(revision, "build_objects", build_objects)  # Resolving the hold renders a revision.
    harness.run_command("exams", "resolve", 1, "--keep", "existing")
    assert list_prior_years(harness.run_until_idle()[1]) == [2020]


@pytest.mark.parametrize(("keep", "expected_years"), [("new", []), ("both", [2020, 2019])])
def test_visits_under_a_replaced_identity_are_not_priors(harness, reports, keep, expected_years):
    nameless = build_visit(2020, 0.3, PatientName="", PatientBirthDate="")
    analyse_in_turn(
        harness, build_visit(2019, 0.3), nameless, build_visit(2021, 0.6, PatientName="Other^Name")
    )
    harness.run_command("exams", "resolve", 1, "--keep", keep)
    assert list_prior_years(harness.run_until_idle()[-1]) == expected_years
    latest = analyse_in_turn(harness, build_visit(2022, 0.6, PatientName="Other^Name"))[-1]
    assert list_prior_years(latest) == [2021, *expected_years]
    uids = [report.tracking_uids[0] for report in reports]
    assert (uids[0] == uids[1], uids[1] == uids[2], uids[2] == uids[3]) == (True, keep == "both", True)

    assert count_rows(harness, PriorReference) and count_rows(harness, IdentityReplacement) == (keep == "new")
    harness.run_command("purge", "--patient", "P1")
    assert count_rows(harness, PriorReference) == count_rows(harness, IdentityReplacement) == 0


def test_priors_outlive_retention(harness):
    analyse_in_turn(harness, build_visit(2021, 0.6))
    mark_all_delivered(harness)
    shift_timestamps_back(harness, days=4000)
    retention.remove_expired(harness.home)
    assert not list(harness.home.spool.directory.rglob("*.dcm"))
    expired, _, latest = analyse_in_turn(harness, build_visit(2020, 0.3), build_visit(2022, 0.6))
    assert (expired["state"], expired["revision"], list_prior_years(expired)) == ("delivered", 1, [2020])
    assert [prior["vcdr_change"] for prior in get_priors(latest)] == [0, 0.3]


def test_tracking_uids_depend_on_the_secret_and_survive_a_restore(harness, make_harness, reports, tmp_path):
    analyse_in_turn(harness, build_visit(2020, 0.3))
    harness.run_command("backup", backup := tmp_path / "backup")
    restored = make_harness()
    restored.run_command("restore", backup)
    analyse_in_turn(restored, build_visit(2021, 0.3))
    with harness.home.database.begin_write() as session:
        visits.get_tracking_secret(session).value = "another home's secret"
    analyse_in_turn(harness, build_visit(2021, 0.3))
    original, after_restore, other = (report.tracking_uids[0] for report in reports)
    assert original == after_restore != other
    assert UID(original).is_valid


def test_analyze_quotes_previous_visits_whatever_the_file_order(harness, bundles, reports, tmp_path):
    harness.activate_bundles(bundles["fk"])
    analyse_in_turn(harness, build_visit(2010, 0.3))
    positive = Study("P1", datetime.date(2020, 3, 1)).build_confocal(make_frames(32, is_positive=True))
    images = build_frame("P1"), build_visit(2021, 0.6), positive, build_visit(2020, 0.3)
    (directory := tmp_path / "visits").mkdir()
    for index, image in enumerate(images):
        image.save_as(directory / f"{index}.dcm", enforce_file_format=True)
    keratitis, glaucoma, previous_keratitis, _ = harness.run_json("analyze", directory)["exams"]
    assert list_prior_years(glaucoma) == [2020]
    (prior,) = get_priors(keratitis)
    assert (prior["outcome"], prior["measurements"]) == ("positive", {})
    assert prior["flagged_count"] == len(previous_keratitis["results"][0]["flagged"]) > 0
    assert [len(report.priors[0]) for report in reports[1:]] == [0, 1, 0, 1]
    assert len({report.tracking_uids[0] for report in reports}) == 1


def test_a_batch_has_each_patients_visits_in_date_order(harness):
    harness.receive_images(*(build_visit(year, 0.3) for year in (2022, 2020, 2021)))
    harness.close_exams()
    with harness.home.database.begin_write() as session:
        job = queue.claim_job(session, ["glaucoma"], 60)
        jobs = [job, *queue.claim_similar_jobs(session, job, 7, 60)]
    assert [job.exam_id for job in jobs] == [2, 3, 1]


def test_an_urgent_exam_does_not_wait_for_old_visits(harness):
    harness.receive_images(build_frame(Study("P1", datetime.date(2020, 3, 1))), build_frame("P1"))
    harness.close_exams()
    with harness.home.database.begin_write() as session:
        assert queue.claim_job(session, ["fk"], 60).exam_id == 2


def test_the_query_count_of_a_listing_is_constant(harness):
    def count_listing_queries():
        statements = []
        with harness.home.database.begin_read() as session:
            event.listen(session, "do_orm_execute", statements.append)
            exam_queries.list_exam_summaries(session)
        return len(statements)

    analyse_in_turn(harness, build_visit(2020, 0.3), build_visit(2021, 0.3))
    expected_count = count_listing_queries()
    analyse_in_turn(harness, *(build_visit(year, 0.3, patient_id="P2") for year in (2020, 2021)))
    assert count_listing_queries() == expected_count
