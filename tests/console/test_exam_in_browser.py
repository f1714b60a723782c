"""The exam page in Chromium, from the keyboard."""

import numpy as np
from playwright.sync_api import expect

from ophtha_daemon.demo.objects import Study
from tests.console.clients import create_user_client
from tests.console.exam_page_parser import list_review_fields, save_review
from tests.support.exam_lifecycle import make_frames
from tests.support.harness import make_noise, make_photograph

TIMEOUT = {"timeout": 60_000}


def send_keys(page, keys):
    page.wait_for_selector("#exam[data-ready]")
    for key in keys.split():
        page.keyboard.press(key)


def send_keys_and_wait(page, keys):
    with page.expect_navigation():
        send_keys(page, keys)


def assert_text(page, selector, text):
    expect(page.locator(selector)).to_contain_text(text, **TIMEOUT)


def get_canvas_level(page):
    page.wait_for_selector(".viewport[aria-busy=false]")
    return page.locator(".image").evaluate("node => node.getContext('2d').getImageData(9, 9, 1, 1).data[0]")


def test_frame_marks_survive_reload_concurrent_review_and_late_frame(page, harness):
    pixels = (8 * np.arange(1, 21, dtype=np.uint8))[:, None, None].repeat(64, 1).repeat(64, 2)
    late, *series = Study("P1").build_confocal_series(pixels)
    harness.receive_images(*series)
    warnings = []
    page.on("dialog", lambda dialog: (warnings.append(dialog.type), dialog.accept()))
    page.goto("/exams/1")
    send_keys(page, "ArrowRight f Space PageDown f ArrowLeft ArrowLeft n End f z")
    assert_text(page, ".marks", "Filaments in 11 of 19: 2\N{EN DASH}11, 13.")
    assert get_canvas_level(page) == 160

    page.reload()
    assert_text(page, "#message", "Your unsaved work on this exam is back")
    assert warnings == ["beforeunload"]
    send_keys(page, "1 Enter")
    assert_text(page, "#message", "Frames are marked as showing filaments")

    harness.receive_images(late)
    save_review(create_user_client(harness.home, "second"), "/exams/1", R="negative")
    page.reload()
    assert_text(page, ".reviewed", "by second")
    assert_text(page, ".marks", "Filaments in 11 of 19: 3\N{EN DASH}12, 14.")
    assert_text(page, ".coverage", "reviewed 19 of 20 frames")
    send_keys(page, "j")
    assert get_canvas_level(page) == 24
    send_keys(page, "2 t")
    page.keyboard.type("fine, 1 to 2")
    send_keys_and_wait(page, "Enter")
    assert_text(page, "[data-eye=R] .result", "Filaments in 11 frames")
    marked = [[image_id, 1] for image_id in (*range(2, 12), 13)]
    assert list_review_fields(harness, "outcome", "marked_frames", "note")[1:] == [
        ("positive", marked, "fine, 1 to 2")
    ]
    assert (page.evaluate("sessionStorage.length"), len(warnings)) == (0, 2)


def test_blind_labelling_advances_through_the_queue(page, harness):
    for seed in range(2):
        harness.receive_images(*(Study(f"P{seed}").build_photograph(make_noise(seed), eye) for eye in "RL"))
    harness.run_until_idle()
    page.goto("/label")
    send_keys(page, "3 Enter")
    assert_text(page, "#message", "Left eye: it has no label yet")
    send_keys_and_wait(page, "u Enter")
    page.locator("[data-eye=L] input[value=early]").click()
    send_keys(page, "ArrowRight ArrowDown r 1")  # Arrows must not change the clicked choice.
    send_keys_and_wait(page, "Enter")
    assert_text(page, "#queue-empty", "Nothing more to label")
    assert list_review_fields(harness, "exam_id", "eye_key", "outcome", "is_blind") == [
        (1, "R", "advanced", True),
        (1, "L", "ungradable", True),
        (2, "R", "none", True),
        (2, "L", "early", True),
    ]


def test_viewer_keys_and_review_of_a_result(page, harness, bundles):
    study = Study("P1")
    harness.receive_images(
        study.build_photograph(make_photograph("advanced")),
        study.build_volume(make_noise(shape=(40, 64, 64))),
    )
    harness.receive_images(
        study.build_photograph(make_photograph(eye="L"), "L"),
        study.build_confocal(make_frames(30, is_positive=True)),
    )
    _, keratitis = harness.activate_bundles(*bundles.values()).run_until_idle()
    page.goto("/exams/1")
    right, left = (page.locator(f"[data-eye={eye_key}] .layers") for eye_key in "RL")
    send_keys(page, "s")
    assert_text(page, "[data-eye=R] .legend", "The model's evidence")
    fitted = right.bounding_box()
    assert fitted["x"] < left.bounding_box()["x"]
    send_keys(page, "+ + Shift+ArrowRight")
    zoomed = right.bounding_box()
    assert round(zoomed["width"] / fitted["width"], 2) == 2.25
    assert round(fitted["x"] + fitted["width"] / 2 - zoomed["x"] - zoomed["width"] / 2) == 60
    send_keys(page, "v PageUp")
    assert_text(page, "[data-eye=R] .position", "B-scan 11 of 40")
    assert_text(page, "[data-eye=R] .frame-status", "Not used")
    send_keys(page, "a l 2")
    expect(page.locator("#differs")).to_be_in_viewport()
    send_keys_and_wait(page, "Enter")
    assert list_review_fields(harness, "outcome", "is_blind") == [("advanced", False), ("early", False)]

    with page.expect_response("/signed-in"):
        page.goto("/label/2")
    assert "/urgent" not in page.evaluate("performance.getEntries().map((entry) => entry.name).join()")
    page.goto("/exams/2")
    assert_text(page, "#urgent-count", "1")
    flagged = sorted(flag["frame"] for flag in keratitis["results"][0]["flagged"])
    for keys, frame in (("Home j", flagged[0]), ("j", flagged[1]), ("k k", flagged[-1])):
        send_keys(page, keys)
        assert_text(page, ".position", f"Frame {frame} of 30")
