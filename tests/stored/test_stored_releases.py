"""Data stored by every release loads completely in this version. Never regenerate the archives."""

import json
import tarfile
import time
from pathlib import Path

import pytest
from sqlalchemy import select

import ophtha_daemon
from ophtha_daemon.store import accounts, reviews
from ophtha_daemon.store.tables import AnalysedEye, Exam, Instance, WorklistPriority
from tests.stored.write import PASSWORD
from tests.support.harness import DaemonHarness, get_outcomes

STORED = Path(__file__).parents[1] / "stored"


@pytest.fixture(params=sorted(STORED.glob("*.tar.xz")), ids=lambda path: path.name)
def stored_directory(request, tmp_path):
    with tarfile.open(request.param) as archive:
        archive.extractall(tmp_path / "stored", filter="data")
    return tmp_path / "stored"


def assert_contains(actual, expected):
    """Assert that `actual` has every field of `expected` with the same value. Additional keys are allowed."""
    if isinstance(expected, dict):
        for key in expected.keys() - {"verdict"}:  # Display text that is not stored.
            assert_contains(actual[key], expected[key])
    elif isinstance(expected, list):
        for actual_item, expected_item in zip(actual, expected, strict=True):
            assert_contains(actual_item, expected_item)
    else:
        assert actual == expected


def summarise_record_messages(value):
    """A restore moves pending messages to new orders. Keep only whether the latest result is pending."""
    if isinstance(value, list):
        return list(map(summarise_record_messages, value))
    if not isinstance(value, dict):
        return value
    summary = {key: summarise_record_messages(item) for key, item in value.items()}
    if isinstance(revisions := value.get("revisions"), list):
        messages = [item for item in revisions[-1].get("reports", ()) if item["kind"] == "RESULT"]
        summary["has_pending_result"] = any(item["deliveries"][0]["state"] == "pending" for item in messages)
    if "reports" in value:
        summary["reports"] = [item for item in value["reports"] if item["kind"] != "RESULT"]
    return summary


def assert_data_intact(harness, stored_directory, normalise=lambda value: value):
    for command, expected in json.loads((stored_directory / "printed.json").read_text()).items():
        assert_contains(normalise(harness.run_json(*command.split())), normalise(expected))
    with harness.home.database.begin_read() as session:
        exams = session.scalars(select(Exam).order_by(Exam.id).limit(3)).all()
        assert [exam.worklist_priority for exam in exams] == [
            WorklistPriority.GLAUCOMA,
            WorklistPriority.KERATITIS,
            WorklistPriority.UNGRADABLE,
        ]
        assert exams[0].name_key == "phantom eins"
        right, left = session.scalars(select(AnalysedEye).filter_by(exam_id=1, is_latest=True).order_by("id"))
        assert (right.eye_key, right.outcome, left.eye_key, left.outcome) == ("R", "advanced", "L", "none")
        assert left.probability < 0.5 < right.probability
        if exams[1].is_reviewed or accounts.list_accounts(session):  # The earliest archive has neither.
            assert accounts.verify_password(accounts.get_account(session, "reviewer"), PASSWORD)
            assert len(reviews.list_reviews(session, 2)[0].marked_frames) == 7


@pytest.fixture(autouse=True)
def utc_timezone(monkeypatch):
    monkeypatch.setenv("TZ", "UTC")
    time.tzset()
    yield
    monkeypatch.undo()
    time.tzset()


def test_current_version_has_an_archive():
    assert (STORED / f"{ophtha_daemon.__version__}.tar.xz").exists(), "run python -m tests.stored.write"


def test_upgraded_home_is_intact_and_processes_exams(stored_directory):
    harness = DaemonHarness.open_existing(stored_directory / "home")
    harness.run_command("db", "upgrade")
    assert_data_intact(harness, stored_directory)
    before = harness.list_exams()
    with harness.home.database.begin_read() as session:
        files = session.scalars(select(Instance.file).where(Instance.exam_id.in_([1, 2]))).all()
    harness.receive_images(*(harness.home.spool.get_path(file).read_bytes() for file in files))
    assert harness.run_until_idle()[:3] == before[:3], "resent images were not detected as duplicates"
    for patient in ("STORED-1", "STORED-2"):
        harness.run_command("reprocess", "--patient", patient)
    after = harness.run_until_idle()
    assert [get_outcomes(exam) for exam in after[:3]] == [get_outcomes(exam) for exam in before[:3]]
    assert [exam["revision"] for exam in after[:3]] == [3, 2, 1]
    assert (before[-1]["state"], after[-1]["state"]) == ("queued", "delivering")
    harness.home.database.engine.dispose()


def test_backup_of_released_home_restores_to_postgres(stored_directory, make_harness, postgres, tmp_path):
    DaemonHarness.open_existing(stored_directory / "home").run_command("backup", tmp_path / "backup")
    peers = [{"ae_title": "PACS", "host": "127.0.0.1", "port": 104}]
    harness = make_harness(database={"url": postgres.create_database()}, peers=peers)
    harness.run_command("restore", tmp_path / "backup")
    assert_data_intact(harness, stored_directory, summarise_record_messages)


def test_released_model_export_imports_and_activates(stored_directory, make_harness):
    harness = make_harness()
    harness.run_command("models", "import", stored_directory / "model.zip")
    assert "is active" in harness.run_command("models", "activate", "demo-fk")
