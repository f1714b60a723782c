"""Every page fits a phone and a tablet, with long names and many rows."""

import pytest
from sqlalchemy import update

from ophtha_daemon.demo.objects import Study
from ophtha_daemon.models.findings import Task
from ophtha_daemon.store.tables import Instance, Job, JobState, Mode
from tests.console.clients import add_account, fill_sign_in_form, open_console, open_page
from tests.console.validation_reports import REPORT_PATH, write_validation_report
from tests.support.harness import DaemonHarness, make_noise
from tests.support.records import add_exams, add_model, add_results

LONG_NAME = "Phantom" * 5 + "^Alpha Beta Gamma Delta"
PATHS = [
    "/",
    "/operations",
    "/models",
    "/models/1",
    "/models/compare/glaucoma",
    REPORT_PATH,
    "/drift",
    "/account",
    "/sign-in",
    "/exams/999",
]
# Returns the elements that extend past the window, or that clip or scroll their content.
LIST_OVERFLOWS = """() => [document, document.getElementById("report")?.shadowRoot ?? new DocumentFragment()]
  .flatMap((root) => [...root.querySelectorAll(":not(.skip, .account a, input, select)")])
  .filter((node) => node.checkVisibility())
  .filter((node) => node.getBoundingClientRect().right > innerWidth + 1
    || node.scrollWidth > node.clientWidth + 1)
  .map((node) => `${node.localName}.${node.className}`)"""


@pytest.fixture(scope="module")
def populated_page(browser, bundles, tmp_path_factory):
    harness = DaemonHarness(tmp_path_factory.mktemp("layout") / "home").activate_bundles(bundles[Task.FK])
    exam_ids = add_exams(harness, 200)
    outcomes = ["none"] * 150 + ["ungradable", "glaucoma", "advanced", "indeterminate", "ungradable"] * 10
    add_results(harness, add_model(harness, "grader" * 8), exam_ids, outcomes, device="Camera" * 10)
    add_results(harness, add_model(harness, "new", Mode.SHADOW), exam_ids, ["none"] * 200, Mode.SHADOW)
    with harness.home.database.begin_write() as session:
        session.execute(update(Instance).values(patient_name=LONG_NAME, birth_date="19600101"))
    for number, name in enumerate((LONG_NAME, "Other^Name")):  # The second name causes a hold.
        harness.receive_images(Study("9" * 64).build_photograph(make_noise(number), PatientName=name))
        harness.close_exams()
    harness.receive_images(Study("P1").build_photograph(make_noise(2), None), b"not DICOM" * 20)
    harness.close_exams()
    with harness.home.database.begin_write() as session:
        session.execute(update(Job).values(state=JobState.FAILED, error="the worker ran out of memory"))
    write_validation_report(harness)
    with open_console(harness.home) as url, open_page(browser, url) as page:
        fill_sign_in_form(page, add_account(harness.home, "administrator-" * 2 + "1"))
        yield page
    harness.home.database.engine.dispose()


@pytest.mark.parametrize("path", PATHS)
def test_page_has_no_horizontal_overflow(populated_page, path):
    page = populated_page
    page.set_viewport_size({"width": 390, "height": 844})
    assert page.goto(path).status == (404 if path == "/exams/999" else 200)
    page.locator("details").evaluate_all("(nodes) => nodes.forEach((node) => (node.open = true))")
    for width in (390, 768):
        page.set_viewport_size({"width": width, "height": 844})
        page.evaluate("new Promise((resolve) => requestAnimationFrame(() => setTimeout(resolve)))")
        assert page.evaluate(LIST_OVERFLOWS) == [], width
        assert page.locator("td:not(:empty)").evaluate_all(
            "(cells) => cells.every((cell) => cell.offsetWidth)"
        )


def test_stacked_cells_are_labelled_with_their_column(populated_page):
    populated_page.set_viewport_size({"width": 390, "height": 844})
    populated_page.goto("/")
    cells = populated_page.locator("table.stacked tbody tr").first.locator("td")
    labels = cells.evaluate_all("(cells) => cells.map((cell) => getComputedStyle(cell, '::before').content)")
    assert labels[1:5] == ['"Exam date"', '"Checked for"', '"Right eye"', '"Left eye"']
