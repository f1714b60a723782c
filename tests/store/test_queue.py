"""Every test here runs on SQLite and on Postgres."""

import datetime
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from sqlalchemy import select, text, update

from ophtha_daemon.analysis import revision as revision_module
from ophtha_daemon.core.settings import AnalysisSettings
from ophtha_daemon.demo.objects import Study
from ophtha_daemon.models.findings import Task
from ophtha_daemon.store import queue
from ophtha_daemon.store.tables import Base, Exam, Job
from tests.support.harness import get_outcomes, get_sr_text, make_noise, make_photograph
from tests.support.servers import wait_until

LONG_AGO = datetime.datetime(2020, 1, 1, tzinfo=datetime.UTC)


def claim_job(harness, tasks=tuple(Task)):
    with harness.home.database.begin_write() as session:
        return queue.claim_job(session, tasks, 60)


def claim_all_patients(harness):
    with harness.home.database.begin_read() as session:
        patients = dict(session.execute(select(Exam.id, Exam.patient_id)).all())
    return [patients[job.exam_id] for job in iter(lambda: claim_job(harness), None)]


def make_jobs_due(harness):
    with harness.home.database.begin_write() as session:
        session.execute(update(Job).values(available_at=LONG_AGO))


def build_old_study(patient_id, days=15):
    return Study(patient_id, datetime.date.today() - datetime.timedelta(days))


def test_migrations_match_the_table_definitions(harness):
    with harness.home.database.engine.connect() as connection:
        assert compare_metadata(MigrationContext.configure(connection), Base.metadata) == []


def test_commits_are_synchronous_regardless_of_the_server_default(make_harness, postgres):
    url = f"{postgres.create_database()}&options=-csynchronous_commit%3Doff"
    database, setting = make_harness(database={"url": url}).home.database, text("SHOW synchronous_commit")
    with database.begin_read() as reader, database.begin_write() as writer:
        assert (reader.scalar(setting), writer.scalar(setting)) == ("off", "on")


def test_an_exam_closes_only_after_its_quiet_time(make_harness, database):
    harness = make_harness(database=database, grouping={"quiet_seconds": 600})
    harness.receive_images(Study("P1").build_photograph(make_noise()))
    assert harness.close_exams() == 0
    with harness.home.database.begin_write() as session:
        session.execute(update(Exam).values(changed_at=LONG_AGO))
    assert [harness.close_exams(), harness.close_exams()] == [1, 0]


def test_with_no_model_exams_wait_and_late_images_join_the_first_revision(harness, bundles):
    for eye in "RL":
        harness.receive_images(Study("P1").build_photograph(make_photograph(eye=eye), eye))
        assert [(exam["state"], exam["revision"]) for exam in harness.run_until_idle()] == [("waiting", 1)]
    assert harness.run_json("status")["queue"]["waiting"] == 1
    (exam,) = harness.activate_bundles(bundles["glaucoma"]).run_until_idle()
    assert (get_outcomes(exam), exam["revision"]) == ({"R": "none", "L": "none"}, 1)


def test_keratitis_goes_first_and_old_exams_last(harness):
    frame = make_noise(shape=(8, 8))
    harness.receive_images(
        build_old_study("old glaucoma").build_photograph(make_noise()),
        build_old_study("old fk").build_confocal(frame),
    )
    harness.receive_images(build_old_study("glaucoma", days=14).build_photograph(make_noise()))
    harness.close_exams()
    harness.receive_images(Study("fk").build_confocal(frame))
    harness.close_exams()
    assert claim_all_patients(harness) == ["fk", "glaucoma", "old fk", "old glaucoma"]


def test_old_exams_past_the_daily_limit_wait_for_a_release(make_harness, database):
    harness = make_harness(database=database, backlog={"daily_limit": 2})
    harness.receive_images(
        *(build_old_study(f"old{n}", 100 + n).build_photograph(make_noise()) for n in range(5))
    )
    harness.receive_images(Study("today").build_photograph(make_noise()))
    harness.close_exams()
    assert claim_all_patients(harness) == ["today", "old0", "old1"]
    assert harness.run_json("status")["queue"]["unreleased"] == 3

    with (
        harness.home.database.begin_write() as session
    ):  # A new day releases nothing, even after a late image.
        session.execute(
            update(Exam).where(Exam.backlog_admitted_at.is_not(None)).values(backlog_admitted_at=LONG_AGO)
        )
    harness.receive_images(build_old_study("old4", 104).build_photograph(make_noise()))
    harness.close_exams()
    harness.run_command("reprocess", "--since", build_old_study("", 104).date, "--dry-run")
    assert claim_all_patients(harness) == []
    harness.run_command("exams", "release", "--count", 1)
    assert claim_all_patients(harness) == ["old2"]
    harness.run_command("exams", "release", "--all")
    assert sorted(claim_all_patients(harness)) == ["old3", "old4"]


def test_the_time_window_defers_only_glaucoma(make_harness, database, bundles):
    later = [(datetime.datetime.now() + datetime.timedelta(hours=n)).strftime("%H:%M") for n in (2, 3)]
    harness = make_harness(database=database, analysis={"glaucoma_window": later}).activate_bundles(
        *bundles.values()
    )
    harness.receive_images(
        Study("P1").build_photograph(make_noise()), Study("P1").build_confocal(make_noise(shape=(64, 64)))
    )
    assert {exam["task"]: exam["state"] for exam in harness.run_until_idle()} == {
        "glaucoma": "queued",
        "fk": "reported",
    }
    overnight = AnalysisSettings(glaucoma_window=("19:00", "07:00"))
    assert [overnight.allows_glaucoma_at(datetime.time(hour)) for hour in (6, 7, 18, 19)] == [
        True,
        False,
        False,
        True,
    ]


def test_each_job_is_claimed_once_during_concurrent_receipt(harness):
    harness.receive_images(*(Study(f"P{n}").build_photograph(make_noise()) for n in range(30)))
    harness.close_exams()
    with ThreadPoolExecutor(8) as pool:
        receipts = [
            pool.submit(harness.receive_images, Study(f"Q{n}").build_photograph(make_noise()))
            for n in range(10)
        ]
        claims = [pool.submit(claim_all_patients, harness) for _ in range(6)]
    assert [receipt.result() for receipt in receipts] == [None] * 10
    assert sorted(patient for claim in claims for patient in claim.result()) == sorted(
        f"P{n}" for n in range(30)
    )


def test_a_worker_that_lost_its_lease_stores_nothing(harness, bundles):
    harness.activate_bundles(bundles["glaucoma"]).receive_images(
        Study("P1").build_photograph(make_photograph())
    )
    harness.close_exams()
    stale = claim_job(harness)
    assert claim_job(harness) is None
    make_jobs_due(harness)
    current = claim_job(harness)
    assert (current.id, current.attempts) == (stale.id, 2)
    loaded_model = harness.worker.models.refresh_models()[Task.GLAUCOMA]
    revision_module.process_revision(harness.home, stale, loaded_model)
    assert (harness.read_reports(), len(harness.list_spool_files())) == ([], 1)
    revision_module.process_revision(harness.home, current, loaded_model)
    assert len(harness.read_reports()) == 1


def test_an_exam_that_keeps_failing_is_reported_as_not_analysed(harness, bundles, monkeypatch, caplog):
    harness.activate_bundles(bundles["glaucoma"]).receive_images(
        Study("SECRET").build_photograph(make_photograph())
    )
    with monkeypatch.context() as patch:
        model = harness.worker.models.refresh_models()[Task.GLAUCOMA].model
        patch.setattr(type(model), "score_eye", lambda *_: {}["SECRET"])
        for _ in range(harness.home.settings.analysis.max_attempts):
            assert harness.run_until_idle()[0]["state"] == "queued"
            make_jobs_due(harness)
        (exam,) = harness.run_until_idle()
    assert (exam["state"], exam["results"]) == ("failed", [])
    assert "not analysed" in get_sr_text(harness.read_reports()[0]).lower()
    assert "KeyError" in caplog.text
    assert "SECRET" not in caplog.text
    harness.run_command("reprocess", "--failed")
    (exam,) = harness.run_until_idle()
    assert (get_outcomes(exam), exam["revision"], harness.run_json("status")["queue"]["failed"]) == (
        {"R": "none"},
        2,
        0,
    )


def test_a_damaged_bundle_makes_exams_wait_not_fail(harness, bundles, caplog):
    harness.activate_bundles(bundles["glaucoma"]).receive_images(
        Study("P1").build_photograph(make_photograph())
    )
    next(harness.home.bundles.rglob("*.safetensors")).write_bytes(b"")
    assert harness.run_until_idle()[0]["state"] == "waiting"
    assert "damaged" in caplog.text


@pytest.mark.parametrize("exit_cause", ["killed", "past its deadline"])
def test_a_job_is_retried_after_its_worker_exits(make_harness, postgres, bundles, exit_cause):
    analysis = {"lease_seconds": 1} | ({} if exit_cause == "killed" else {"deadline_seconds": 8})
    database = {"url": postgres.create_database()} if exit_cause == "killed" else {}
    harness = make_harness(database=database, analysis=analysis).activate_bundles(bundles["glaucoma"])
    harness.receive_images(Study("P1").build_photograph(make_photograph()))
    harness.close_exams()
    (file,) = harness.list_spool_files()
    content = file.read_bytes()
    file.unlink()
    os.mkfifo(file)  # Reading it hangs, as on a dead network share.
    with harness.run_daemon("worker") as daemon, file.open("wb"):
        worker = find_worker_process(daemon)
        file.unlink()
        file.write_bytes(content)
        if exit_cause == "killed":
            os.kill(worker.pid, signal.SIGKILL)
        wait_until(lambda: harness.list_exams()[0]["state"] == "reported")
        assert find_worker_process(daemon).pid != worker.pid
    assert get_outcomes(harness.list_exams()[0]) == {"R": "none"}


def find_worker_process(daemon):
    return next(
        child for child in psutil.Process(daemon.pid).children() if "spawn_main" in " ".join(child.cmdline())
    )
