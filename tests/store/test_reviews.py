"""Reviews, and each exam's worklist priority."""

from dataclasses import replace

import pytest
from sqlalchemy import select

from ophtha_daemon.demo.objects import Study
from ophtha_daemon.models.errors import OphthaError
from ophtha_daemon.models.findings import Outcome
from ophtha_daemon.store import eye_results, reviews
from ophtha_daemon.store.tables import AnalysedEye, Exam, Job, WorklistPriority
from tests.support.encodings import copy_with
from tests.support.exam_lifecycle import count_rows
from tests.support.harness import make_noise, make_photograph


def build_diagnosis(harness, eye_key, outcome, **fields):
    with harness.home.database.begin_read() as session:
        previous = reviews.get_current_reviews(session, 1).get(eye_key)
        image_ids = eye_results.group_image_ids_by_eye(session, 1)[eye_key]
        return reviews.Diagnosis(
            eye_key, Outcome(outcome), image_ids, previous and previous.id, False, **fields
        )


def save_review(harness, diagnosis):
    """Save `diagnosis`, and return `Exam.is_reviewed`."""
    with harness.home.database.begin_write() as session:
        reviews.add_review(session, 1, diagnosis, "reviewer")
        return session.get(Exam, 1).is_reviewed


def test_an_exam_is_reviewed_while_each_eye_has_a_review_of_its_present_images(harness):
    study = Study("P1")
    harness.receive_images(
        study.build_photograph(make_noise(1), "R"),
        study.build_photograph(make_noise(2), None, SeriesInstanceUID="1.2"),
    )
    harness.close_exams()
    assert [save_review(harness, build_diagnosis(harness, eye_key, "none")) for eye_key in ("R", "1.2")] == [
        False,
        True,
    ]
    before_arrival = build_diagnosis(harness, "R", "early")
    harness.receive_images(study.build_photograph(make_noise(3), "R"))
    harness.close_exams()
    with harness.home.database.begin_read() as session:
        assert not session.get(Exam, 1).is_reviewed
    with pytest.raises(reviews.StaleReviewError, match="images have changed"):
        save_review(harness, before_arrival)
    first, second = build_diagnosis(harness, "R", "early"), build_diagnosis(harness, "R", "advanced")
    assert save_review(harness, first)
    with pytest.raises(reviews.StaleReviewError, match="has been reviewed since"):
        save_review(harness, second)
    with harness.home.database.begin_read() as session:
        history = [
            (review.eye_key, review.outcome, review.is_current) for review in reviews.list_reviews(session, 1)
        ]
    assert history == [("R", "none", False), ("1.2", "none", True), ("R", "early", True)]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"outcome": Outcome.EARLY}, "Choose one of"),
        ({"outcome": Outcome.NEGATIVE}, "clear the marks"),
        ({"marked_frames": [(99, 1)]}, "not one of this eye's"),
        ({"note": "x" * 1001}, "at most 1000"),
    ],
)
def test_an_invalid_review_is_rejected(make_harness, change, message):
    harness = make_harness()
    harness.receive_images(Study("P1").build_confocal(make_noise(shape=(64, 64))))
    with pytest.raises(OphthaError, match=message):
        save_review(
            harness, replace(build_diagnosis(harness, "R", "positive", marked_frames=[(1, 1)]), **change)
        )


def test_worklist_priority_follows_the_most_urgent_eye(harness, bundles):
    def get_priorities():
        with harness.home.database.begin_read() as session:
            return {exam.name_key: exam.worklist_priority for exam in session.scalars(select(Exam))}

    harness.receive_images(Study("P1").build_photograph(make_photograph(), PatientName="Phantôm-Ü^ONE"))
    harness.receive_images(
        Study("P2").build_photograph(make_noise()), Study("P3").build_confocal(make_noise(shape=(64, 64)))
    )
    assert "phantomu one phantomue" in get_priorities()  # It can be found by name before it closes.
    harness.close_exams()
    assert set(get_priorities().values()) == {WorklistPriority.UNREPORTED}
    harness.activate_bundles(*bundles.values()).run_until_idle()
    assert get_priorities() == {
        "phantomu one phantomue": WorklistPriority.CLEAR,
        "phantom p2": WorklistPriority.UNGRADABLE,
        "phantom p3": WorklistPriority.KERATITIS_NOT_EXCLUDED,
    }
    harness.receive_images(
        Study("P1").build_photograph(make_photograph("advanced", eye="L"), "L", PatientName="Phantôm-Ü^ONE")
    )
    harness.run_until_idle()
    assert get_priorities()["phantomu one phantomue"] == WorklistPriority.GLAUCOMA
    with harness.home.database.begin_read() as session:
        right, left = session.scalars(select(AnalysedEye).filter_by(exam_id=1, is_latest=True).order_by("id"))
        assert (right.eye_key, left.eye_key) == ("R", "L")
        assert right.probability < 0.5 < left.probability
        (device,) = left.devices
        assert (device.modality, device.image_count, device.rejected) == ("fundus", 1, 0)
        assert 0 < device.distance <= 1


def test_a_report_on_other_images_never_marks_an_exam_clear(harness, bundles):
    def get_priority():
        with harness.home.database.begin_read() as session:
            return session.get(Exam, 1).worklist_priority

    harness.activate_bundles(bundles["glaucoma"]).receive_images(
        Study("P1").build_photograph(make_photograph())
    )
    harness.run_until_idle()
    harness.run_command("reprocess", "--patient", "P1")
    assert get_priority() == WorklistPriority.CLEAR
    harness.receive_images(misfiled := Study("P1").build_photograph(make_photograph(seed=501, eye="L"), "L"))
    harness.close_exams()
    assert get_priority() == WorklistPriority.UNREPORTED
    harness.run_until_idle()
    assert get_priority() == WorklistPriority.CLEAR
    harness.receive_images(copy_with(misfiled, PatientID="P2"))
    harness.run_command("exams", "resolve", 1, "--keep", "new")
    assert (get_priority(), count_rows(harness, AnalysedEye, AnalysedEye.is_latest)) == (
        WorklistPriority.UNREPORTED,
        0,
    )
    assert harness.list_exams()[0]["results"] == []


def test_keratitis_is_not_excluded_if_the_failure_report_fails(harness, bundles):
    harness.activate_bundles(bundles["fk"]).receive_images(
        Study("P1").build_confocal(make_noise(shape=(64, 64)))
    )
    harness.close_exams()
    with harness.home.database.begin_write() as session:
        session.scalar(select(Job)).attempts = 99
    assert ([exam["state"] for exam in harness.run_until_idle()], harness.read_reports()) == (["failed"], [])
    with harness.home.database.begin_read() as session:
        assert session.get(Exam, 1).worklist_priority == WorklistPriority.KERATITIS_NOT_EXCLUDED
