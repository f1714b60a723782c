"""Urgent alerts, connection warnings and the idle lock in Chromium, with the browser's fake clock."""

import datetime
from contextlib import ExitStack

import pytest
from playwright.sync_api import expect

from ophtha_daemon.demo.objects import Study
from ophtha_daemon.models.findings import Task
from ophtha_daemon.store.database import get_current_time
from ophtha_daemon.store.tables import Exam, Mode, Revision, WorklistPriority
from tests.console.clients import add_account, create_user_client, fill_sign_in_form, open_console
from tests.console.validation_reports import REPORT_PATH, write_validation_report
from tests.support.harness import make_noise, make_photograph
from tests.support.records import add_exams, add_model, add_results

POLL_INTERVAL_MS, MINUTE_MS = 30_000, 60_000
TIMEOUT = {"timeout": 60_000}
START_TIME = datetime.datetime(2026, 1, 5, 9, tzinfo=datetime.UTC)


@pytest.fixture
def console(harness):
    """Yields the URL, and a function that stops the console."""
    with ExitStack() as stack:
        yield stack.enter_context(open_console(harness.home)), stack.close


@pytest.fixture
def page(browser, harness, console):
    """A signed-in page whose clock advances only on request. Failed requests are expected."""
    errors = []
    with browser.new_context(base_url=console[0]) as context:
        context.set_default_timeout(TIMEOUT["timeout"])
        context.on("weberror", lambda error: errors.append(error.error))
        context.clock.install(time=START_TIME - datetime.timedelta(hours=1))
        context.clock.pause_at(START_TIME)
        page = context.new_page()
        fill_sign_in_form(page, add_account(harness.home))
        yield page
    assert not errors


def run_and_poll(page, action):
    """Return the poll request that `action` causes, once the page has handled its response."""
    with page.expect_request_finished(
        lambda request: request.url.endswith(("/urgent", "/signed-in"))
    ) as poll:
        action()
    page.evaluate("fetch('/static/icon.svg').then((response) => response.text())")
    return poll.value


def load_page(page, path):
    page.goto("about:blank")  # Ends the previous page's poll.
    run_and_poll(page, lambda: page.goto(path))


def advance_clock(page, milliseconds=POLL_INTERVAL_MS):
    return run_and_poll(page, lambda: page.clock.fast_forward(milliseconds))


def update_exam(harness, exam_id, is_reviewed=False):
    with harness.home.database.begin_write() as session:
        exam = session.get_one(Exam, exam_id)
        exam.worklist_priority, exam.is_reviewed = WorklistPriority.KERATITIS, is_reviewed


def assert_locked(page):
    expect(page.get_by_role("heading")).to_have_text("Locked", **TIMEOUT)
    assert page.locator("table, img, canvas, iframe, #report, #exam").count() == 0
    assert "SECRET" not in page.content()


def test_an_exam_that_replaces_a_reviewed_one_is_announced_in_a_scrolled_list(harness, page):
    add_exams(harness, 50)
    load_page(page, "/")
    update_exam(harness, 1)
    load_page(page, "/?group=urgent")
    load_page(page, "/")
    alert = page.get_by_role("alert").filter(has_text="A new urgent exam")
    assert not alert.is_visible()
    page.evaluate("scrollTo(0, 1500)")
    update_exam(harness, 1, is_reviewed=True)
    update_exam(harness, 2)
    advance_clock(page)
    expect(alert).to_be_in_viewport(ratio=1, **TIMEOUT)
    assert page.evaluate("scrollY") > 1000 and page.title().startswith("Urgent")
    assert page.locator("#urgent-count").inner_text() == "1"

    with page.expect_response("**/dismiss?*"):
        alert.get_by_role("button", name="Dismiss").click()
    advance_clock(page)
    assert not alert.is_visible() and page.title().startswith("Worklist")
    update_exam(harness, 1)
    advance_clock(page)
    expect(alert).to_be_visible(**TIMEOUT)


def test_an_exam_that_arrives_before_a_navigation_is_announced_on_every_page(harness, page):
    harness.receive_images(Study("P1").build_photograph(make_noise()))
    harness.close_exams()
    update_exam(harness, *add_exams(harness, 1))
    for path in ("/operations", "/exams/1", "/label/1"):
        load_page(page, path)
        expect(page.get_by_text("A new urgent exam")).to_be_in_viewport(**TIMEOUT)
    assert page.locator("#urgent-count").count() == 0


def test_alerts_distinguish_known_dismissed_and_renewed_urgent_exams(database_harness):
    harness = database_harness
    add_exams(harness, 3)
    update_exam(harness, 1)
    client = create_user_client(harness.home)
    assert client.get("/urgent").json() == {"count": 1, "new_count": 0, "alert_number": 0}
    update_exam(harness, 2)
    displayed_number = client.get("/urgent").json()["alert_number"]
    update_exam(harness, 3)
    assert client.get("/urgent").json()["new_count"] == 2
    client.post(f"/urgent/dismiss?alert_number={displayed_number}")
    assert client.get("/urgent").json()["new_count"] == 1
    with harness.home.database.begin_write() as session:  # Reviewed and reopened between two polls.
        fields = {"image_ids": [], "is_requested": False, "created_at": get_current_time(session)}
        session.add(Revision(exam_id=1, number=2, **fields))
    blind_status = client.get("/signed-in").json()
    assert blind_status["new_count"] == 2 and "count" not in blind_status


def test_polling_failures_are_displayed_and_cleared(page):
    load_page(page, "/")
    warning = page.get_by_role("alert").filter(has_text="Ophtha has not answered")
    for handler in (
        lambda route: route.abort(),
        lambda route: route.fulfill(status=503),
        lambda route: route.fulfill(body="<p>A proxy's page"),
        lambda route: page.clock.fast_forward(10_000),  # No response.
    ):
        page.route("/urgent", handler, times=1)
        page.clock.fast_forward(POLL_INTERVAL_MS)
        expect(warning).to_be_in_viewport(**TIMEOUT)
        advance_clock(page)
        expect(warning).to_be_hidden(**TIMEOUT)


def test_every_page_warns_and_locks_after_the_console_stops(harness, page, console):
    harness.receive_images(Study("SECRET1").build_photograph(make_noise()))
    harness.close_exams()
    add_results(harness, add_model(harness, "old"), [1], ["early"])
    add_results(harness, add_model(harness, "new", Mode.SHADOW), [1], ["none"], Mode.SHADOW)
    write_validation_report(harness)
    tabs = [page, *(page.context.new_page() for _ in range(3))]
    for tab, path in zip(tabs, ("/", "/models/compare/glaucoma", REPORT_PATH, "/label/1"), strict=True):
        load_page(tab, path)
    console[1]()
    page.clock.fast_forward(29 * MINUTE_MS)
    for tab in tabs:
        expect(tab.get_by_text("Ophtha has not answered")).to_be_visible(**TIMEOUT)
        assert tab.get_by_text("SECRET").first.is_visible()
    page.clock.fast_forward(MINUTE_MS)
    for tab in tabs:
        assert_locked(tab)


def test_a_timeout_ends_the_sign_in_without_a_prompt_about_unsaved_work(harness, page):
    harness.receive_images(Study("P1").build_photograph(make_noise()))
    harness.close_exams()
    dialogs = []
    page.on("dialog", lambda dialog: (dialogs.append(dialog.type), dialog.accept()))
    load_page(page, "/label/1")
    page.wait_for_selector("#exam[data-ready]")
    page.keyboard.press("1")
    page.clock.fast_forward(30 * MINUTE_MS)
    page.wait_for_url("/sign-in?then=*")
    assert page.request.get("/urgent").status == 401 and not dialogs
    assert page.locator("[name=then]").input_value() == "/label/1"
    assert page.evaluate("sessionStorage.length") == 1


def test_an_open_confirmation_does_not_delay_the_lock(harness, page, console):
    for name in ("SECRET^One", "SECRET^Two"):
        harness.receive_images(Study("P1").build_photograph(make_noise(), PatientName=name))
    load_page(page, "/operations")
    for is_cancelled in (True, False):
        page.get_by_role("button", name="The new side is right").click()
        expect(page.get_by_role("dialog")).to_be_visible()
        if is_cancelled:
            page.keyboard.press("Enter")  # Cancel has the focus.
    console[1]()
    page.clock.fast_forward(30 * MINUTE_MS)
    assert_locked(page)
    assert harness.run_json("status")["queue"]["holds"] == 1


def test_the_pdf_page_embeds_the_report_and_locks(harness, page, bundles):
    harness.receive_images(Study("SECRET1").build_photograph(make_photograph()))
    harness.activate_bundles(bundles[Task.GLAUCOMA]).run_until_idle()
    page.goto("/exams/1")
    with page.context.expect_event("response", lambda response: ".pdf" in response.url) as response:
        page.goto(page.get_by_role("link", name="PDF report").get_attribute("href"))
    headers = response.value.headers
    assert headers["content-type"] == "application/pdf"
    assert "frame-ancestors 'self'" in headers["content-security-policy"]
    page.context.set_offline(True)
    page.clock.fast_forward(30 * MINUTE_MS)
    assert_locked(page)


@pytest.mark.parametrize("event", ["keydown", "visibilitychange"])
def test_the_first_event_after_a_sleep_locks_before_any_timer(harness, page, event):
    harness.receive_images(Study("SECRET1").build_photograph(make_noise()))
    load_page(page, "/")
    page.context.set_offline(True)
    page.clock.set_system_time(START_TIME + datetime.timedelta(hours=8))
    page.dispatch_event("body", event)
    assert_locked(page)
    page.context.set_offline(False)
    page.wait_for_url("/sign-in")


def test_input_in_any_tab_extends_the_sign_in_but_polling_does_not(page):
    load_page(page, "/")
    load_page(other_tab := page.context.new_page(), "/operations")
    assert "x-idle" in advance_clock(other_tab, 20 * MINUTE_MS).headers
    assert "x-idle" not in run_and_poll(other_tab, lambda: other_tab.keyboard.press("Shift")).headers
    assert "x-idle" in advance_clock(page, 20 * MINUTE_MS).headers
    assert page.get_by_role("heading").inner_text() == "Worklist"
    page.clock.fast_forward(10 * MINUTE_MS)
    page.wait_for_url("/sign-in")


def test_a_validation_report_locks_at_the_next_poll_after_the_server_ends_the_sign_in(harness, page):
    add_model(harness, "grader")
    write_validation_report(harness)
    load_page(page, REPORT_PATH)
    harness.run_command("users", "remove", "admin")
    page.clock.fast_forward(POLL_INTERVAL_MS)
    page.wait_for_url("/sign-in?then=*")


def test_a_page_that_enters_the_back_forward_cache_is_cleared_and_reloads(harness, page):
    """Playwright disables that cache, so the test dispatches its events."""
    harness.receive_images(Study("SECRET1").build_photograph(make_noise()))
    load_page(page, "/")
    dispatch_event = "(type) => dispatchEvent(new PageTransitionEvent(type, { persisted: true }))"
    page.evaluate(dispatch_event, "pagehide")
    assert_locked(page)
    page.dispatch_event("body", "visibilitychange")  # Precedes pageshow.
    expect(page.get_by_text("SECRET1").first).to_be_visible(**TIMEOUT)
    with page.expect_navigation():
        page.evaluate(dispatch_event, "pageshow")
    assert "SECRET1" in page.content()
