"""Several reviewers, late images and labels in Chromium: no review is lost or widened."""

import re

import pytest
from playwright.sync_api import expect

from ophtha_daemon.datasets.review_dataset import load_reviewed_dataset
from ophtha_daemon.demo.objects import Study
from ophtha_daemon.models.findings import Task
from tests.console.clients import add_account, fill_sign_in_form, open_page
from tests.console.exam_page_parser import list_review_fields
from tests.console.test_exam_in_browser import TIMEOUT, assert_text, send_keys, send_keys_and_wait
from tests.support.exam_lifecycle import OLD_DATE, make_frames
from tests.support.harness import make_noise, make_photograph
from tests.support.records import add_review


@pytest.fixture
def second_page(browser, page, harness):
    with open_page(browser, page.url) as second_page:
        fill_sign_in_form(second_page, add_account(harness.home, "second"))
        yield second_page


def list_frame_labels(harness):
    cases = load_reviewed_dataset(harness.home, Task.FK).cases
    return ["".join(str(int(label)) for label in case.frame_labels) for case in cases]


def list_exam_ids(page, url):
    page.goto(url)
    return [int(number) for number in re.findall(r'href="/exams/(\d+)"', page.content())]


def test_late_frames_stay_unlabelled_until_the_reviewer_includes_them(page, harness):
    series = Study("P1").build_confocal_series(make_noise(shape=(6, 64, 64)))
    harness.receive_images(*series[:4])
    page.goto("/exams/1")
    send_keys_and_wait(page, "f f Enter")
    harness.receive_images(*series[4:])
    page.reload()
    send_keys_and_wait(page, "2 Enter")
    assert_text(page, ".reviewed", "reviewed 4 of 6 frames")
    assert list_frame_labels(harness) == ["1100"]
    send_keys(page, "j")
    assert_text(page, ".frame-status", "Not in your review")
    send_keys_and_wait(page, "f Enter")
    assert list_frame_labels(harness) == ["11001"]
    assert list_exam_ids(page, "/") == [1]
    page.goto("/exams/1")
    send_keys_and_wait(page, "i 2 Enter")
    assert list_frame_labels(harness) == ["110010"]
    assert list_exam_ids(page, "/") == []


def test_finding_stays_the_headline_and_sets_the_priority_after_a_late_image(page, harness, bundles):
    study = Study("P1")
    harness.activate_bundles(bundles["fk"]).receive_images(study.build_confocal(make_frames(30)))
    assert harness.run_until_idle()[0]["results"][0]["outcome"] == "negative"
    page.goto("/exams/1")
    send_keys_and_wait(page, "2 Enter")
    assert list_exam_ids(page, "/?review=done&group=clear") == []
    assert list_exam_ids(page, "/?review=done&group=urgent") == [1]

    harness.receive_images(study.build_confocal(make_frames()[0]))
    harness.run_until_idle()
    harness.receive_images(Study("P1", OLD_DATE).build_confocal(make_frames()[0]))
    assert list_exam_ids(page, "/?group=urgent") == [1]
    assert_text(page, "tr.urgent", "Filaments suspected")
    page.goto("/exams/1")
    assert_text(page, "[data-eye=R] .headline", "Reviewer: Filaments")
    page.goto("/exams/2")
    assert_text(page, "#history", "Filaments. Images arrived since.")


def test_concurrent_reviewers_keep_their_diagnoses_and_marks(page, second_page, harness):
    study = Study("P1")
    harness.receive_images(*(study.build_confocal(make_noise(shape=(4, 64, 64)), eye) for eye in "RL"))
    page.goto("/exams/1")
    second_page.reload()
    second_page.locator("a[data-row]").click()
    send_keys(second_page, "1 l 2")
    send_keys_and_wait(page, "f l ArrowRight f Enter")
    send_keys_and_wait(second_page, "Enter")
    assert list_review_fields(harness, "author", "outcome", "marked_frames", "is_current") == [
        ("admin", "positive", [[1, 1]], True),
        ("admin", "positive", [[2, 2]], True),
        ("second", "negative", [], True),
        ("second", "positive", [], True),
    ]
    assert_text(second_page, "main > .notice", "Its reviewers disagree")
    assert second_page.locator(".eye:has(.disputed)").get_attribute("data-eye") == "R"
    assert_text(second_page, "[data-eye=R] .headline", "Reviewer: Filaments")
    assert_text(second_page, "[data-eye=R] .frame-status", "Marked by admin")
    assert list_exam_ids(page, "/?review=done&group=urgent") == [1]
    assert_text(page, "table.exams", "Reviewers disagree: filaments suspected / no filaments seen")
    assert list_frame_labels(harness) == ["0100"]
    harness.receive_images(Study("P1", OLD_DATE).build_confocal(make_frames()[0]))
    page.goto("/exams/2")
    assert_text(page, "#history", "Reviewers disagree")


def test_labels_neither_clear_an_urgent_exam_nor_replace_a_clinical_review(
    page, second_page, harness, bundles
):
    harness.activate_bundles(bundles["fk"]).receive_images(
        Study("P1").build_confocal(make_frames(30, is_positive=True))
    )
    harness.run_until_idle()
    second_page.keyboard.press("q")
    second_page.wait_for_selector("#exam[data-ready]")
    assert second_page.locator("#sign, #signing").count() == 0
    send_keys_and_wait(second_page, "1 Enter")
    assert_text(second_page, "#queue-empty", "Nothing more to label")
    assert list_exam_ids(page, "/?group=urgent") == [1]
    assert_text(page, "#urgent-count", "1")
    assert_text(page, "tr.urgent .badge", "Filaments suspected")

    page.goto("/exams/1")
    send_keys_and_wait(page, "a Enter")
    second_page.goto("/label/1")
    send_keys_and_wait(second_page, "1 Enter")
    assert list_exam_ids(page, "/?review=done&group=urgent") == [1]
    assert_text(page, "table.exams .badge", "Filaments suspected")
    page.goto("/exams/1")
    assert_text(page, "[data-eye=R] .result.suspected", "Reviewers disagree")
    dataset = load_reviewed_dataset(harness.home, Task.FK)
    assert [case.label for case in dataset.cases] == ["positive"]
    assert dataset.assumptions[0].endswith("a label from the queue disagrees: 1.")


def test_diagnosis_can_be_deselected_and_enter_saves_after_a_click(page, harness, bundles):
    study = Study("P1")
    harness.receive_images(*(study.build_photograph(make_photograph(eye=eye), eye) for eye in "RL"))
    harness.activate_bundles(bundles["glaucoma"]).run_until_idle()
    for outcome in ("early", "none"):
        add_review(harness, 1, R=outcome, author="second")
    page.goto("/exams/1")
    choice = page.locator("#exam[data-ready] [data-eye=L] input[value=early]")
    for is_checked in (True, False, True):
        choice.click()
        assert choice.is_checked() == is_checked
    send_keys(page, "Escape r 1")
    page.get_by_text("1 earlier review").click()
    send_keys_and_wait(page, "Enter")
    send_keys(page, "r u")
    with page.expect_popup() as popup:
        page.get_by_text("PDF report").first.click()
    popup.value.close()
    send_keys_and_wait(page, "Enter")
    assert list_review_fields(harness, "eye_key", "outcome")[2:] == [("R", "none"), ("R", "ungradable")]


def test_saving_opens_the_next_exam_of_the_filtered_worklist(page, harness):
    for number in range(4):
        study = Study(f"P{number}")
        is_keratitis = number == 1
        image = (
            study.build_confocal(make_frames()[0]) if is_keratitis else study.build_photograph(make_noise())
        )
        harness.receive_images(image)
    assert list_exam_ids(page, "/?task=glaucoma") == [4, 3, 1]
    page.locator("a[data-row]").first.click()
    for keys, exam_id in (("2 Enter", "3"), ("x", "1")):
        send_keys_and_wait(page, keys)
        expect(page.locator("#exam")).to_have_attribute("data-exam", exam_id, **TIMEOUT)
    send_keys_and_wait(page, "1 Enter")
    assert page.url.endswith("/?task=glaucoma")
    assert list_review_fields(harness, "exam_id", "outcome") == [(4, "early"), (1, "none")]


def test_eyes_are_stacked_at_full_width_on_touch_screens(browser, page, harness, bundles):
    study = Study("P1")
    harness.receive_images(*(study.build_photograph(make_photograph(eye=eye), eye) for eye in "RL"))
    harness.activate_bundles(bundles["glaucoma"]).run_until_idle()
    options = {"base_url": page.url, "storage_state": page.context.storage_state()}
    with browser.new_context(has_touch=True, is_mobile=True, **options) as context:
        page = context.new_page()
        for width in (768, 390):
            page.set_viewport_size({"width": width, "height": 1000})
            page.goto("/exams/1")
            page.wait_for_selector("#exam[data-ready] .viewport[aria-busy=false]")
            right, left = (element.bounding_box() for element in page.locator(".layers").all())
            assert min(right["width"], left["width"]) > 0.9 * width
            assert left["y"] > right["y"] + right["height"]
            clipped = "nodes => nodes.filter(node => node.scrollWidth > node.clientWidth + 1).length"
            assert page.locator("html, .eye, .result, .tools, .action-bar").evaluate_all(clipped) == 0
        page.locator("#agree-all").tap()  # It confirms no eye that has been off screen, and scrolls to it.
        assert page.locator(".eye:has(:checked)").get_attribute("data-eye") == "R"
        for selector in ("[data-eye=L] input[value=early]", "#sign"):
            page.locator(selector).tap()
        with page.expect_navigation():
            page.locator("#confirm-signing").tap()
        viewport = page.locator("#exam[data-ready] .viewport").first
        viewport.scroll_into_view_if_needed()
        session, y = context.new_cdp_session(page), viewport.bounding_box()["y"] + 100
        for event_type, positions in (
            ("touchStart", (150, 200)),
            ("touchMove", (150, 300)),
            ("touchEnd", ()),
        ):
            points = [{"x": x, "y": y, "id": index} for index, x in enumerate(positions)]
            session.send("Input.dispatchTouchEvent", {"type": event_type, "touchPoints": points})
        page.wait_for_selector(".viewport.zoomed")
    assert list_review_fields(harness, "outcome") == [("none",), ("early",)]
