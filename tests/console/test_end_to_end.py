"""From an empty home to reports in the PACS, with the real daemon and a real browser."""

from itertools import count, cycle

from sqlalchemy import select

from ophtha_daemon.demo.objects import Study
from ophtha_daemon.demo.pacs import LOOPBACK, find_free_port
from ophtha_daemon.models.cases import Split
from ophtha_daemon.store import exam_summaries
from ophtha_daemon.store.tables import Exam, Role, ShadowJob
from tests.console.clients import add_account, fill_sign_in_form, open_page
from tests.support.harness import build_peer, get_outcomes, make_photograph
from tests.support.records import iter_patients
from tests.support.servers import wait_until

PATIENTS = {Split.TRAINING: 4, Split.VALIDATION: 2, Split.TEST: 1}
KEYS = {"none": "1", "advanced": "3"}


def test_label_train_shadow_activate_and_report(make_harness, pacs, browser):
    harness = make_harness(console={"port": (port := find_free_port())}, peers=[build_peer(pacs)])
    patients = [next(ids) for split, size in PATIENTS.items() for ids in [iter_patients(split)] * size]
    grade_pairs = cycle((("none", "advanced"), ("advanced", "none")))
    labels = {patient: dict(zip("RL", next(grade_pairs), strict=True)) for patient in patients}
    seeds = count()

    def build_both_eyes(study):
        grades = labels[study.patient_id].items()
        return [
            study.build_photograph(make_photograph(grade, next(seeds), eye=eye), eye) for eye, grade in grades
        ]

    def get_exam_states():
        with harness.home.database.begin_read() as session:
            return set(
                exam_summaries.get_exam_states(session, session.scalars(select(Exam.id)).all()).values()
            )

    def has_shadow_work():
        with harness.home.database.begin_read() as session:
            return session.scalar(select(ShadowJob).limit(1)) is not None

    with harness.run_daemon(), open_page(browser, f"http://{LOOPBACK}:{port}") as page:
        images = [image for patient in patients for image in build_both_eyes(Study(patient))]
        assert set(pacs.send_images(images, harness.port)) == {0}
        wait_until(
            lambda: "console is at" in harness.log_path.read_text() and get_exam_states() == {"waiting"}
        )

        fill_sign_in_form(page, add_account(harness.home, "reviewer", Role.REVIEWER))
        assert page.get_by_text("No model is active").is_visible()
        assert page.get_by_text("Waiting for a model").count() == len(patients)
        page.keyboard.press("q")
        for _ in patients:
            patient = page.locator("#exam[data-ready]").get_attribute("data-patient")
            for eye, grade in labels[patient].items():
                page.keyboard.press(eye.lower())
                page.keyboard.press(KEYS[grade])
            with page.expect_navigation():
                page.keyboard.press("Enter")
        page.locator("#queue-empty").wait_for()

        harness.run_command("train", "glaucoma", "--reviewed", "--name", "ours", "--recipe", "demo")
        harness.run_command("models", "shadow", "ours")
        wait_until(lambda: not has_shadow_work())
        page.goto("/models")
        page.get_by_text("How the shadow model compares").click()
        page.get_by_text("Outcomes of 2 eyes").wait_for()  # The held-out patient's.
        assert get_exam_states() == {"waiting"} and not pacs.received

        assert f"Exams waiting for it: {len(patients)}" in harness.run_command("models", "activate", "ours")
        wait_until(lambda: get_exam_states() == {"delivered"})
        page.goto("/")  # A label does not take an exam off the worklist.
        assert page.get_by_text("In the PACS").count() == len(patients)

    assert {report.PatientID for report in pacs.received if report.Modality == "SR"} == set(patients)
    label_outcome_pairs = [
        (labels[exam["patient_id"]][eye], outcome)
        for exam in harness.list_exams()
        for eye, outcome in get_outcomes(exam).items()
    ]
    assert (
        label_outcome_pairs.count(("none", "none")) + label_outcome_pairs.count(("advanced", "glaucoma"))
        > len(label_outcome_pairs) / 2
    )
    assert ("advanced", "none") not in label_outcome_pairs and ("none", "glaucoma") not in label_outcome_pairs
    assert {event["author"] for event in harness.run_json("audit", "--action", "review")["events"]} == {
        "reviewer"
    }
