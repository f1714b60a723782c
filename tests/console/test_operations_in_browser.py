"""The operations, model and drift pages in Chromium."""

import datetime
import shutil
from contextlib import closing

import pytest
from playwright.sync_api import expect
from sqlalchemy import update

from ophtha_daemon.demo.objects import Study
from ophtha_daemon.models.bundle import WEIGHTS
from ophtha_daemon.models.findings import Task
from ophtha_daemon.store.database import get_current_time
from ophtha_daemon.store.tables import AnalysedEye
from tests.support.harness import build_peer, make_noise
from tests.support.mock_peers import MockPacs, deliver_batches, enqueue_reports, list_uids, make_due
from tests.support.records import add_exams, add_model, add_results

TIMEOUT = {"timeout": 30_000}


@pytest.fixture
def pacs():
    with closing(MockPacs()) as server:
        yield server


@pytest.fixture
def harness(make_harness, pacs):
    return make_harness(peers=[build_peer(pacs)], analysis={"max_attempts": 1})


def click_and_confirm(page, name):
    page.get_by_role("button", name=name).click()
    with page.expect_navigation():
        page.get_by_role("dialog").get_by_role("button", name="Confirm").click()


def read_main_text(page, path="/operations"):
    page.goto(path)
    return page.locator("main").inner_text()


def report_exam(harness, patient):
    harness.receive_images(Study(patient).build_photograph(make_noise()))
    harness.run_until_idle()


def resolve_conflict(page, harness, patient):
    harness.receive_images(Study(patient).build_photograph(make_noise(1), PatientName="Other^Name"))
    page.goto("/operations")
    click_and_confirm(page, "The new side is right")


def test_peer_shows_its_latest_error(page, harness, pacs):
    pacs.get_status = lambda _: 0xC000
    enqueue_reports(harness, "P1", ["SR"])
    deliver_batches(harness)
    assert "It answers status 0xC000" in read_main_text(page)
    enqueue_reports(harness, "P2", ["SR"], priority=1)
    make_due(harness)
    pacs.get_status = lambda report: 0xA700 if report.PatientID == "P1" else 0xC001  # The first sorts lower.
    deliver_batches(harness)
    assert "0xA700" in read_main_text(page) and "0xA700" in harness.run_command("status")
    pacs.close()
    enqueue_reports(harness, "P3", ["SR"])
    deliver_batches(harness)
    assert "No connection" in read_main_text(page) and "no connection" in harness.run_command("status")


def test_damaged_model_is_explained_until_it_is_repaired(page, harness, bundles):
    harness.activate_bundles(bundles[Task.GLAUCOMA])
    (weights,) = harness.home.bundles.rglob(WEIGHTS)
    weights.write_bytes(weights.read_bytes()[:1000])
    report_exam(harness, "P1")
    for path in ("/operations", "/models", "/models/1"):
        text = read_main_text(page, path)
        assert "Damaged" in text and "checksums do not match. Import it again" in text
    assert "Waiting for a model" in read_main_text(page, "/")
    shutil.copy(bundles[Task.GLAUCOMA] / WEIGHTS, weights)
    assert harness.run_until_idle()[0]["state"] == "delivering"
    assert not any("amaged" in read_main_text(page, path) for path in ("/operations", "/models", "/models/1"))


def test_accepted_drift_does_not_return_after_reanalysis_or_an_archive(page, harness):
    model, exam_ids = add_model(harness, "grader"), add_exams(harness, 200)
    outcomes = ["none"] * 150 + ["ungradable"] * 50
    add_results(harness, model, exam_ids, outcomes)
    assert "Drifting" in read_main_text(page, "/drift")
    click_and_confirm(page, "Accept as the new normal")
    with harness.home.database.begin_write() as session:
        session.execute(update(AnalysedEye).values(created_at=get_current_time(session)))
    add_results(harness, model, add_exams(harness, 5, datetime.date(2015, 1, 1)), outcomes)  # An archive.
    assert "Too few exams to tell: 0 of" in read_main_text(page, "/drift")


def test_removal_list_survives_reopening_and_omits_unsent_reports(page, harness, pacs, bundles):
    harness.activate_bundles(bundles[Task.GLAUCOMA])
    report_exam(harness, "P1")
    deliver_batches(harness)
    resolve_conflict(page, harness, "P1")
    harness.receive_images(*(Study("P9").build_photograph(make_noise(n, (8, 8))) for n in range(21)))
    page.reload()
    assert "Hold 1" not in page.locator("#skipped").inner_text()
    click_and_confirm(page, "Reopen hold 1")
    uids = page.locator("#removals td:last-child")
    expect(uids).to_have_text(list_uids(pacs.received), **TIMEOUT)

    pacs.close()
    click_and_confirm(page, "The existing side is right")
    report_exam(harness, "P2")
    deliver_batches(harness)
    resolve_conflict(page, harness, "P2")
    expect(uids).to_have_text(list_uids(pacs.received), **TIMEOUT)
    click_and_confirm(page, "I have removed them from PACS")
    expect(page.locator("#removals")).to_have_count(0)


def test_reports_of_rerouted_images_are_listed(page, harness, pacs, bundles):
    harness.activate_bundles(bundles[Task.GLAUCOMA])
    report_exam(harness, "P1")
    deliver_batches(harness)
    with (harness.home.directory / "ophtha.toml").open("a") as file:
        file.write('\n[[routes]]\ncalling_ae = "PACS"\ntreat_as = "ignore"\n')
    harness.run_command("reprocess", "--patient", "P1")
    page.goto("/operations")
    expect(page.locator("#removals td:last-child")).to_have_text(list_uids(pacs.received), **TIMEOUT)


def test_every_resolved_hold_can_be_reopened(page, harness):
    for number in range(1, 4):
        harness.receive_images(Study(f"P{number}").build_photograph(make_noise()))
        harness.receive_images(Study(f"P{number}").build_photograph(make_noise(), PatientName="Other^Name"))
    for number in (2, 3, 1):
        harness.run_command("exams", "resolve", number, "--keep", "existing")
    page.goto("/operations?limit=2")
    buttons = page.locator("#resolved-holds button")
    expect(buttons).to_have_text(["Reopen hold 1", "Reopen hold 3"], **TIMEOUT)
    page.locator("#resolved-holds").get_by_role("link", name="Show more").click()
    expect(buttons).to_have_text(["Reopen hold 1", "Reopen hold 3", "Reopen hold 2"], **TIMEOUT)


def test_failed_exams_have_a_cause_an_action_and_distinct_buttons(
    page, harness, bundles, monkeypatch, caplog
):
    errors = iter([ValueError("SECRET"), MemoryError("SECRET")])

    def raise_error(*_):
        raise next(errors)

    monkeypatch.setattr("ophtha_daemon.analysis.eye_analysis.analyse_eyes", raise_error)
    monkeypatch.setattr("ophtha_daemon.analysis.worker._MAX_BACKOFF_SECONDS", 0)
    harness.activate_bundles(bundles[Task.GLAUCOMA])
    for patient in ("P1", "P2"):
        report_exam(harness, patient)
    text = read_main_text(page) + harness.run_command("exams", "show", 1)
    assert text.count("internal error. Analyse the exam again") == 2 and "ran out of memory. Give it" in text
    assert "ValueError" not in text and "SECRET" not in text + caplog.text
    assert "ValueError in " in caplog.text
    expected = ["Retry all 2 failed exams", "Analyse again (exam 2)", "Analyse again (exam 1)"]
    expect(page.locator("#failures button")).to_have_text(expected)
    with page.expect_navigation():
        page.get_by_role("button", name="Analyse again (exam 2)").click()
    expect(page.locator("#failures button")).to_have_text(["Analyse again (exam 1)"])
