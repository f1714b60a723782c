"""Measurements, outlines and earlier visits on the exam page."""

import datetime
from dataclasses import replace

import pytest
from playwright.sync_api import expect

from ophtha_daemon.demo.objects import Study
from ophtha_daemon.store.exam_history import has_viewed_result
from tests.console.exam_page_parser import get_html, get_page_text
from tests.console.test_exam_in_browser import TIMEOUT, assert_text, send_keys
from tests.support.exam_lifecycle import make_frames
from tests.support.harness import make_photograph
from tests.support.measured_visits import (
    CUP_OUTLINE,
    analyse_in_turn,
    build_visit,
    inject_measurements,
    patch_findings,
    update_thresholds,
)


@pytest.fixture
def visits(harness, bundles, monkeypatch):
    """Exam 1 is from 2020, exam 2 from 2022 with both eyes, and exam 3 from 2021 by another camera."""
    inject_measurements(monkeypatch)
    update_thresholds(harness.activate_bundles(bundles["glaucoma"]), vcdr_repeatability=0.1)
    images = [build_visit(2020, 0.41), build_visit(2022, 0.63), build_visit(2022, 0.37, "L")]
    harness.receive_images(*images)
    harness.run_until_idle()
    analyse_in_turn(harness, build_visit(2021, 0.52, Manufacturer="Other"))
    return images


def test_trend_and_blind_page(harness, client, visits, monkeypatch):
    for url in ("/exams/2?blind=1", "/label/2"):
        html = get_html(client, url)
        revealing_texts = "0.63", "0.41", "cup-outline", "close-ups", "Earlier visit", "No signs", "Outlines"
        assert not [text for text in revealing_texts if text in html]

    monkeypatch.setattr("ophtha_daemon.console.exam.history._MAX_VISITS", 0)
    _, right, left = get_page_text(client, "/exams/2").split("cup (dashed) Vertical cup-to-disc ratio")
    assert right.startswith(" 0.63 (0.53 to 0.73) Minus the other eye's +0.26")
    assert left.startswith(" 0.37 (0.27 to 0.47) Minus the other eye's -0.26")
    assert "2021 not in the report No signs of glaucoma seen 0.52 Not comparable: taken with another" in right
    assert "2020 No signs of glaucoma seen 0.41 +0.22, exceeds repeatability" in right
    assert "Earlier visit" not in left
    with harness.home.database.begin_read() as session:
        assert has_viewed_result(session, "admin", 1)

    visits[0].PatientID = "P2"
    harness.receive_images(visits[0])
    harness.run_command("exams", "resolve", 1, "--keep", "new")
    text = get_page_text(client, "/exams/2")
    assert "quotes an earlier result that was since withdrawn" in text
    assert "0.41" not in text


def test_outlines_toggle_and_match_source_pixels(page, visits):
    page.goto("/exams/2")
    overlay = page.locator("#eye-1 .layers .cup-outline.line")
    expect(page.locator(".close-ups .cup-outline.line")).to_have_count(2, **TIMEOUT)
    page.wait_for_selector("#eye-1 .viewport[aria-busy=false]")
    expect(overlay).to_have_count(0)
    send_keys(page, "r d +")
    image, cup = (
        locator.evaluate("node => node.getBoundingClientRect().toJSON()")
        for locator in (page.locator("#eye-1 .image"), overlay)
    )
    scale = make_photograph().shape[1] / image["width"]
    centre = [
        (cup[axis] + cup[size] / 2 - image[axis]) * scale for axis, size in (("x", "width"), ("y", "height"))
    ]
    assert centre == pytest.approx([100, 100], abs=1)
    page.locator("#eye-1").get_by_role("button", name="Outlines").click()
    expect(overlay).to_have_count(0)

    page.set_viewport_size({"width": 390, "height": 800})
    assert page.evaluate("document.documentElement.scrollWidth") == 390
    page.locator(".trend").get_by_role("link", name="2020").click()
    page.wait_for_url("/exams/1")


def test_flagged_frames_show_regions_and_previous_counts(page, harness, bundles, monkeypatch):
    def add_regions(finding, *_):
        return replace(
            finding, flagged=tuple(replace(flag, regions=(CUP_OUTLINE,)) for flag in finding.flagged)
        )

    patch_findings(monkeypatch, add_regions)
    frames = make_frames(32, is_positive=True)
    exams = (Study("P1", datetime.date(2020, 3, day)).build_confocal(frames) for day in (1, 9))
    analyse_in_turn(harness.activate_bundles(bundles["fk"]), *exams)
    page.goto("/exams/2")
    assert_text(page, ".trend", "Fungal filaments suspected")
    assert_text(page, ".trend", "It does not show a response to treatment")
    regions = page.locator(".region-outline.line")
    expect(regions).to_have_count(1, **TIMEOUT)
    send_keys(page, "Home")
    expect(regions).to_have_count(0, **TIMEOUT)
