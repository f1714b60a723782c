import errno
import os
import shutil

import pytest
from sqlalchemy import inspect, select

from ophtha_daemon.core.processes import ExitReason
from ophtha_daemon.maintenance import backup, retention
from ophtha_daemon.models.bundle import COMPILED
from ophtha_daemon.models.errors import OphthaError
from ophtha_daemon.models.findings import Task
from ophtha_daemon.service.heartbeat import HeartbeatWriter
from ophtha_daemon.store import database as databases
from ophtha_daemon.store.backup import drop_schema
from ophtha_daemon.store.exports import ensure_secret
from ophtha_daemon.store.home import Home
from ophtha_daemon.store.tables import Base, Role
from tests.support.exam_lifecycle import (
    PEERS,
    add_account,
    add_review,
    build_frame,
    process_and_deliver,
    shift_timestamps_back,
)
from tests.support.servers import wait_until


@pytest.fixture(autouse=True)
def disable_sync(monkeypatch):
    monkeypatch.setattr(os, "sync", lambda: None)


NEXT_MIGRATION = """
import sqlalchemy as sa
from alembic import op

revision, down_revision = "9000", "{}"

def upgrade():
    op.create_table("later", sa.Column("id", sa.Integer()))
    {}
"""


def dump_tables(home):
    with home.database.begin_read() as session:
        return {
            table.name: sorted(map(repr, session.execute(select(table))))
            for table in Base.metadata.sorted_tables
            if table.name not in ("events", "installation")
        }


@pytest.mark.parametrize("target", ["sqlite", "postgres"])
def test_a_backup_restores_to_either_database(make_harness, database, postgres, target, bundles, tmp_path):
    old = make_harness(database=database, peers=PEERS).activate_bundles(bundles[Task.FK])
    process_and_deliver(old, build_frame("A"))
    add_review(old, 1)
    add_account(old, "ann", Role.REVIEWER)
    ensure_secret(old.home.database)
    old.receive_images(build_frame("B"), build_frame("purged"))
    old.run_command("purge", "--patient", "purged")
    (next(old.home.bundles.iterdir()) / COMPILED).mkdir()
    assert "Spooled files: 4" in old.run_command("backup", tmp_path / "backup")
    assert not list(tmp_path.glob(f"backup/bundles/*/{COMPILED}"))
    new = make_harness(
        database={"url": postgres.create_database()} if target == "postgres" else {}, peers=PEERS
    )
    new.run_command("restore", tmp_path / "backup")
    assert dump_tables(new.home) == dump_tables(old.home)
    assert all(dump_tables(new.home)[name] for name in ("reviews", "eye_results", "accounts", "secrets"))
    assert [path.read_bytes() for path in new.list_spool_files()] == [
        path.read_bytes() for path in old.list_spool_files()
    ]
    assert new.run_json("audit")["events"][:-1] == old.run_json("audit")["events"][:-1]
    process_and_deliver(new, build_frame("C"))
    assert [(exam["id"], exam["state"]) for exam in new.list_exams()] == [(n, "delivered") for n in (1, 2, 4)]
    assert len(Home(new.home.directory).spool.list_installations()) == 1


def test_restore_creates_new_home_and_never_overwrites_data(make_harness, tmp_path):
    harness = make_harness()
    harness.receive_images(build_frame("A"))
    harness.run_command("backup", tmp_path / "backup")
    assert (tmp_path / "backup").stat().st_mode & 0o077 == 0
    os.utime(tmp_path / "backup", (0, 0))
    backup.restore_backup(tmp_path / "new", tmp_path / "backup")
    assert (tmp_path / "backup").stat().st_mtime == 0, "restore wrote to the backup directory"
    add_account(with_account := make_harness(), "ann", Role.REVIEWER)
    with pytest.raises(OphthaError, match="holds data"):
        with_account.run_command("restore", tmp_path / "backup")
    assert dump_tables(Home(tmp_path / "new")) == dump_tables(harness.home)
    for command, directory, expected in (
        ("restore", tmp_path / "backup", "holds data"),
        ("restore", tmp_path, "not a finished `ophtha backup`"),
        ("backup", tmp_path / "backup", "not empty"),
        ("backup", harness.home.bundles / "inside", "outside the home"),
    ):
        with pytest.raises(OphthaError, match=expected):
            harness.run_command(command, directory)


def test_backup_is_consistent_under_concurrent_retention(
    make_harness, database, bundles, tmp_path, monkeypatch
):
    harness = make_harness(database=database, peers=PEERS).activate_bundles(bundles[Task.FK])
    harness.receive_images(build_frame("A"))
    copy_files = backup._copy_files

    def copy_after_retention(*arguments):
        monkeypatch.undo()
        process_and_deliver(harness)
        shift_timestamps_back(harness, days=31)
        retention.remove_expired(harness.home)
        harness.receive_images(build_frame("B"))
        return copy_files(*arguments)

    monkeypatch.setattr(backup, "_copy_files", copy_after_retention)
    assert backup.create_backup(harness.home, tmp_path / "backup") == backup.CopyResult(
        file_count=1, missing_count=0
    )
    restored = make_harness(peers=PEERS)
    restored.run_command("restore", tmp_path / "backup")
    assert [exam["state"] for exam in restored.run_until_idle()] == ["delivered", "delivering"]


def test_failed_backup_leaves_no_files_and_can_be_retried(make_harness, tmp_path, monkeypatch):
    def raise_disk_full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    harness = make_harness()
    harness.receive_images(build_frame("A"))
    with monkeypatch.context() as patch:
        patch.setattr(backup, "_copy_directories", raise_disk_full)
        with pytest.raises(OSError, match="No space"):
            harness.run_command("backup", tmp_path / "backup")
    assert not list((tmp_path / "backup").iterdir())
    assert "Spooled files: 1." in harness.run_command("backup", tmp_path / "backup")


def test_a_lost_database_is_restored_and_never_replaced_by_an_empty_one(make_harness, tmp_path):
    harness = make_harness()
    harness.receive_images(build_frame("A"))
    harness.run_command("backup", tmp_path / "backup")
    harness.home.database.engine.dispose()
    (harness.home.directory / "ophtha.db").unlink()
    for command in (["status"], ["db", "upgrade"], ["backup", tmp_path / "later"]):
        with pytest.raises(OphthaError, match="database of this home is missing"):
            harness.run_command(*command)
    harness.run_command("restore", tmp_path / "backup")
    assert [exam["patient_id"] for exam in harness.list_exams()] == ["A"]


def test_damaged_backup_is_rejected_without_changes(make_harness, tmp_path):
    harness, path = make_harness(), tmp_path / "backup" / backup.DATABASE_FILE
    harness.run_command("backup", path.parent)
    original = path.read_bytes()
    for damaged in (
        b"",
        b"not a database" * 100,
        original[: len(original) // 2],
        original[:-4096] + bytes(4096),
    ):
        path.write_bytes(damaged)
        with pytest.raises(OphthaError, match="is damaged"):
            harness.run_command("restore", path.parent)
    assert harness.list_exams() == []


def test_missing_spool_file_is_counted(make_harness, tmp_path):
    harness = make_harness()
    harness.receive_images(build_frame("A"), build_frame("B"))
    harness.list_spool_files()[0].unlink()
    assert backup.create_backup(harness.home, tmp_path / "a backup? #1 %20") == backup.CopyResult(
        file_count=1, missing_count=1
    )


def reset_to_first_schema(harness):
    with harness.home.database.writer.begin() as connection:
        drop_schema(connection)
        databases.migrate_schema(connection, "0001")


@pytest.mark.parametrize("is_target_old", [False, True])
def test_a_backup_of_the_first_schema_restores(make_harness, database, tmp_path, is_target_old):
    old, new = make_harness(), make_harness(database=database)
    for harness in (old, *[new] * is_target_old):
        reset_to_first_schema(harness)
    with old.home.database.writer.begin() as connection:
        connection.exec_driver_sql(
            "INSERT INTO exams (key, task, patient_id, issuer) VALUES ('', 'fk', 'A', '')"
        )
        connection.exec_driver_sql(
            "INSERT INTO jobs "
            "(state, priority, mode, exam_id, is_held, attempts, excused, available_at, error) "
            "VALUES ('queued', 1, 'active', 1, 0, 0, 0, '2026-01-05 09:00:00.000000', '')"
        )
    old.run_command("backup", tmp_path / "backup")
    new.run_command("restore", tmp_path / "backup")
    new.receive_images(build_frame("B"))
    new.close_exams()
    assert [exam["patient_id"] for exam in new.list_exams()] == ["A", "B"]
    assert len(dump_tables(new.home)["jobs"]) == 2


def simulate_next_release(monkeypatch, directory, last_line=""):
    shutil.copytree(databases.MIGRATIONS, directory)
    (directory / "versions/9000.py").write_text(NEXT_MIGRATION.format(databases.SCHEMA_REVISION, last_line))
    monkeypatch.setattr(databases, "MIGRATIONS", directory)
    for module in (databases, backup):
        monkeypatch.setattr(module, "SCHEMA_REVISION", "9000")


def test_upgrade_is_explicit_and_its_backup_restores(harness, make_harness, tmp_path, monkeypatch):
    harness.receive_images(build_frame("A"))
    assert "up to date" in harness.run_command("db", "upgrade")
    simulate_next_release(monkeypatch, tmp_path / "migrations")
    with pytest.raises(OphthaError, match="ophtha db upgrade"):
        harness.list_exams()
    heartbeat_writer = HeartbeatWriter(harness.home.database)
    heartbeat_writer.set_live_roles({"elsewhere:1": "worker"})
    wait_until(lambda: dump_tables(harness.home)["running_roles"])
    with pytest.raises(OphthaError, match="Still running: worker"):
        harness.run_command("db", "upgrade")
    heartbeat_writer.record_exit("elsewhere:1", ExitReason.STOPPED)
    heartbeat_writer.close()
    assert "Upgraded" in harness.run_command("db", "upgrade")
    assert len(harness.list_exams()) == 1

    monkeypatch.undo()
    for command in (["status"], ["db", "upgrade"], ["backup", tmp_path / "backup"]):
        with pytest.raises(OphthaError, match="later release"):
            harness.run_command(*command)
    restored = make_harness()
    restored.run_command("restore", *(harness.home.directory / "backups").iterdir())
    assert len(restored.list_exams()) == 1


@pytest.mark.parametrize("failing_step", ["migration", "audit event"])
def test_a_failed_upgrade_changes_nothing(harness, tmp_path, monkeypatch, failing_step):
    if failing_step == "migration":
        simulate_next_release(monkeypatch, tmp_path / "migrations", "raise ArithmeticError")
    else:
        simulate_next_release(monkeypatch, tmp_path / "migrations")
        monkeypatch.setattr(backup, "record_event", lambda *_: 1 / 0)
    with pytest.raises(ArithmeticError):
        harness.run_command("db", "upgrade")
    monkeypatch.undo()
    assert harness.list_exams() == [] and not inspect(harness.home.database.engine).has_table("later")
