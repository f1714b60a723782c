"""Signing an exam on its page."""

import csv
import re

import pytest

from ophtha_daemon.store import sign_off_queries
from tests.console.exam_page_parser import (
    build_review,
    get_eye_data,
    get_html,
    get_page_text,
    list_review_fields,
)
from tests.console.test_exam_in_browser import assert_text, send_keys, send_keys_and_wait
from tests.console.test_reviews_in_browser import list_exam_ids
from tests.support.encodings import copy_with
from tests.support.measured_visits import build_visit, inject_measurements, update_thresholds
from tests.support.records import add_review


@pytest.fixture(autouse=True)
def reported_exam(harness, bundles, monkeypatch):
    """Exam 1, whose right eye the model finds diseased."""
    inject_measurements(monkeypatch)
    harness.receive_images(build_visit(2025, 0.8, grade="advanced"), build_visit(2025, 0.4, "L"))
    harness.activate_bundles(bundles["glaucoma"]).run_until_idle()


def list_signed_eyes(harness):
    with harness.home.database.begin_read() as session:
        history = sign_off_queries.list_sign_offs(session, 1)
    return [
        [(eye.outcome, eye.image_ids, eye.is_measurement_rejected) for eye in row.eyes] for row in history
    ]


def post_sign_off(client, url, revision=1):
    eyes = [
        {"review": build_review(eye, "none"), "displayed_image_ids": eye["imageIds"]}
        for eye in get_eye_data(client, url).values()
    ]
    body = {"eyes": eyes, "displayed_revision": revision, "displayed_sign_off_count": 0}
    return client.post("/exams/1/sign-off", json=body)


def test_result_is_overruled_signed_and_amended(page, harness, tmp_path):
    harness.run_command("users", "full-name", "admin", "Family^Given")
    page.goto("/exams/1")
    send_keys(page, "1 y c")
    assert_text(page, "#message", "Left eye: choose a diagnosis first")
    send_keys(page, "a c Enter Enter Space")
    assert_text(page, "[data-conclusion=R]", "No glaucoma on 1 image")
    assert [element.is_visible() for element in page.locator(".overruled").all()] == [True, False]
    assert list_signed_eyes(harness) == list_review_fields(harness) == []
    send_keys_and_wait(page, "r y")
    first = [("none", (1,), True), ("none", (2,), False)]
    assert list_signed_eyes(harness) == [first]
    assert list_review_fields(harness, "outcome", "purpose") == [("none", "clinical")] * 2
    harness.run_until_idle()
    assert harness.read_reports()[-1].VerificationFlag == "VERIFIED"
    assert harness.read_reports()[-1].VerifyingObserverSequence[0].VerifyingObserverName == "Family^Given"
    assert list_exam_ids(page, "/?review=done&group=glaucoma") == [1]
    assert_text(page, "table.exams", "Signed by Family, Given")

    harness.receive_images(build_visit(2026, 0.5))
    harness.run_until_idle()
    page.goto("/exams/2")
    assert "0.80" not in page.locator(".trend").inner_text()
    assert_text(page, "#history", "Signed by Family, Given")

    page.goto("/exams/1")
    send_keys_and_wait(page, "l 2 c y")
    assert list_signed_eyes(harness) == [first, [first[0], ("early", (2,), False)]]
    assert re.search("current.*Glaucoma, early.*amended since", page.inner_text("#signatures"), re.DOTALL)
    harness.run_command("export", "results", tmp_path / "results.csv")
    rows = csv.DictReader((tmp_path / "results.csv").read_text().splitlines())
    assert [row["signed_outcome"] for row in rows] == ["none", "early", ""]


def test_stale_page_signs_nothing_and_late_images_reopen_a_signed_exam(page, harness):
    page.goto("/exams/1")
    send_keys(page, "b c")
    harness.receive_images(build_visit(2025, 0.4, "L", grade="early"))
    harness.run_until_idle()
    send_keys(page, "y")
    assert_text(page, "#message", "images have changed")
    assert list_signed_eyes(harness) == list_review_fields(harness) == []
    send_keys_and_wait(page, "Enter")  # The reload button has the focus.
    send_keys(page, "c")
    assert_text(page, "#message", "Left eye: look at the images that arrived later")
    send_keys_and_wait(page, "i c y")
    assert [image_ids for _, image_ids, _ in list_signed_eyes(harness)[0]] == [(1,), (2, 3)]
    assert list_exam_ids(page, "/") == []

    harness.receive_images(build_visit(2025, 0.8, grade="early"))
    harness.run_until_idle()
    assert list_exam_ids(page, "/") == [1]
    assert_text(page, "table.exams", "Changed since it was signed")
    page.goto("/exams/1")
    assert_text(page, "#outdated-signature", "does not cover 1 image")
    assert_text(page, "#signatures", "Right eye: 1 image arrived since")


def test_new_model_result_reopens_a_signed_exam(client, harness):
    assert post_sign_off(client, "/exams/1").status_code == 204
    harness.run_until_idle()
    assert "/exams/1" not in get_html(client, "/")
    update_thresholds(harness, vcdr_offset=0.1)
    harness.run_command("reprocess", "--patient", "P1")
    harness.run_until_idle()
    add_review(harness, 1, R="none", L="none")
    assert "/exams/1" in get_html(client, "/")
    assert "predates the model's latest result" in get_page_text(client, "/exams/1")


def test_held_exam_cannot_be_signed_and_a_withdrawn_image_voids_the_signature(client, harness):
    harness.receive_images(misfiled := build_visit(2025, 0.4, "L", grade="early"))
    revision = harness.run_until_idle()[0]["revision"]
    assert post_sign_off(client, "/exams/1", revision).status_code == 204
    harness.receive_images(copy_with(misfiled, PatientID="P2"))
    assert "is on hold" in post_sign_off(client, "/exams/1", revision).text
    harness.run_command("exams", "resolve", 1, "--keep", "new")
    harness.run_until_idle()
    text = get_page_text(client, "/exams/1")
    assert "The signature no longer counts" in text and "Signed by" not in text
    assert "Changed since it was signed" in get_page_text(client, "/")


def test_blind_user_cannot_sign_and_labelling_pages_have_no_form(client, harness):
    response = post_sign_off(client, "/label/1")
    assert (response.status_code, "with its result" in response.text) == (409, True)
    assert list_signed_eyes(harness) == list_review_fields(harness) == []
    urls = ("/exams/1", "/exams/1?blind=1", "/label/1?blind=0")
    assert ['id="signing"' in get_html(client, url) for url in urls] == [True, False, False]
    assert post_sign_off(client, "/exams/1").status_code == 204
    assert not re.search("Signed by|Signatures", get_page_text(client, "/label/1"))
