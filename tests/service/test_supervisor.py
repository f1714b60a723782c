import logging
import os
import signal
import socket
import struct

import pytest
from sqlalchemy import select
from sqlalchemy.exc import OperationalError

from benchmarks.trials import kills, privacy
from benchmarks.trials.deployment import TrialEnvironment
from ophtha_daemon.core import systemd
from ophtha_daemon.core.processes import ExitReason, get_process_name
from ophtha_daemon.models.findings import Task
from ophtha_daemon.service import supervisor
from ophtha_daemon.store import queue
from ophtha_daemon.store.heartbeats import unregister_process
from ophtha_daemon.store.tables import Job
from tests.support.exam_lifecycle import build_frame, shift_timestamps_back
from tests.support.servers import wait_until


@pytest.mark.parametrize("database_type", ["sqlite", "postgres"])
def test_killing_roles_during_traffic_loses_nothing(tmp_path, postgres, bundles, database_type):
    ground = TrialEnvironment(tmp_path, postgres if database_type == "postgres" else None, bundles[Task.FK])
    # A worker is slow to start, and test_queue.py kills one on Postgres.
    weights = {"listener": 2, "sender": 2, "scheduler": 1, "watcher": 1}
    weights["worker"] = int(database_type == "sqlite")
    assert kills.run_trial(ground, sum(weights.values()), weights, in_flight=8)["kills"] == weights


def test_daemon_connects_only_to_peers_and_leaks_no_patient_data(tmp_path, bundles):
    assert privacy.run_trial(TrialEnvironment(tmp_path, None, bundles[Task.FK]))["exams"] == 2


@pytest.mark.parametrize(
    ("exit_reason", "times", "state"),
    [
        (ExitReason.STOPPED, 14, "reported"),
        (ExitReason.KILLED, 12, "reported"),
        (ExitReason.KILLED, 13, "failed"),
        (ExitReason.OUT_OF_MEMORY, 3, "failed"),
        (ExitReason.CRASHED, 3, "failed"),
    ],
)
def test_attempt_counting_depends_on_exit_reason(make_harness, bundles, exit_reason, times, state):
    harness = make_harness().activate_bundles(bundles[Task.FK])
    harness.receive_images(build_frame("A"))
    harness.close_exams()
    for _ in range(times):
        with harness.home.database.begin_write() as session:
            assert queue.claim_job(session, [Task.FK], 3600)
        unregister_process(harness.home.database, get_process_name()[:-1], exit_reason)
        assert not harness.worker.process_next_batch()
        unregister_process(harness.home.database, get_process_name(), exit_reason)
        shift_timestamps_back(harness, hours=1)
    assert harness.run_until_idle()[0]["state"] == state


def test_database_outage_during_job_counts_no_attempt(make_harness, postgres, bundles, monkeypatch):
    harness = make_harness(database={"url": postgres.create_database()}).activate_bundles(bundles[Task.FK])
    harness.receive_images(build_frame("A"))
    harness.close_exams()
    model = harness.worker.models.refresh_models()[Task.FK].model
    monkeypatch.setattr(type(model), "render_illustrations", lambda *_: postgres.stop_server() or [])
    with pytest.raises(OperationalError):
        harness.worker.process_next_batch()
    postgres.start_server()
    monkeypatch.undo()
    monkeypatch.setattr(queue, "claim_job", lambda *_, **__: None)
    harness.worker.process_next_batch()
    with harness.home.database.begin_read() as session:
        assert session.execute(select(Job.attempts, Job.lease)).one() == (0, None)


def test_hung_role_is_killed(make_harness, monkeypatch):
    child = supervisor._RoleProcess(make_harness().home.directory, "scheduler", is_first=True)
    try:
        wait_until(lambda: child.poll_heartbeats() or child.is_ready)
        os.kill(child.process.pid, signal.SIGSTOP)
        monkeypatch.setattr(supervisor, "_HEARTBEAT_TIMEOUT_SECONDS", 1)
        wait_until(lambda: child.poll_heartbeats() or not child.process.is_alive())
        assert child.get_exit_reason() is ExitReason.CRASHED
    finally:
        child.process.kill()


def test_journal_message_cannot_inject_fields(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(systemd, "JOURNAL_SOCKET", "journal")
    record = logging.makeLogRecord({"msg": "a\nPRIORITY=0", "levelno": logging.WARNING, "exam": 12})
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as journal:
        journal.bind("journal")
        systemd.JournalHandler("sender").emit(record)
        entry, fields = journal.recv(4096), {}
    while entry:
        name, _, remaining = entry.partition(b"\n")
        end = 8 + struct.unpack_from("<Q", remaining)[0]
        fields[name.decode()], entry = remaining[8:end].decode(), remaining[end + 1 :]
    assert fields == {
        "MESSAGE": "sender: a\nPRIORITY=0",
        "PRIORITY": "4",
        "SYSLOG_IDENTIFIER": "ophtha",
        "OPHTHA_ROLE": "sender",
        "OPHTHA_EXAM": "12",
    }
