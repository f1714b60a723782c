"""Backup, restore and schema upgrade. A backup's database is always SQLite."""

import datetime
import os
import shutil
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from ophtha_daemon.core.settings import read_settings
from ophtha_daemon.models.errors import OphthaError
from ophtha_daemon.store import backup
from ophtha_daemon.store.database import (
    SCHEMA_REVISION,
    Database,
    get_installation_id,
    migrate_schema,
    record_event,
)
from ophtha_daemon.store.heartbeats import count_running_roles
from ophtha_daemon.store.home import SETTINGS_FILE, Home
from ophtha_daemon.store.temporary import create_temporary_directory, remove_abandoned_directories

DATABASE_FILE = "database.sqlite"
UPGRADE_BACKUPS = "backups"

_DATA_DIRECTORIES = ("bundles", "held-out", "validation")
_ALL_DIRECTORIES = (*_DATA_DIRECTORIES, "spool")
_MAX_SNAPSHOTS = 10


@dataclass(frozen=True)
class CopyResult:
    file_count: int
    missing_count: int
    """Files that the database references and the spool lacks."""


def create_backup(home: Home, directory: Path, *, with_files: bool = True) -> CopyResult:
    """Safe while the daemon runs. `DATABASE_FILE` is moved in last, so an unfinished backup lacks it."""
    remove_abandoned_directories(home.directory)
    if directory.exists() and any(directory.iterdir()):
        raise OphthaError(f"{directory} is not empty. Specify a new directory for each backup.")
    sources = [(home.directory / name).resolve() for name in _ALL_DIRECTORIES]
    if any(map(directory.resolve().is_relative_to, sources)):
        raise OphthaError(f"{directory} would be copied into itself. Specify a directory outside the home.")
    with home.open_maintenance_database() as database:
        home.check_database_exists(database)
        if not (revision := database.get_revision()):
            raise OphthaError("The database is empty. Check database.url.")
        directory.mkdir(parents=True, exist_ok=True)
        directory.chmod(0o700)
        with create_temporary_directory(home.directory, directory, "unfinished-backup-") as staging:
            snapshot = staging / DATABASE_FILE
            backup.write_snapshot(database, snapshot)
            result = _copy_spool(home, database, snapshot) if with_files else CopyResult(0, 0)
            if with_files:
                _copy_directories(home.directory, staging)
            shutil.copy(home.directory / SETTINGS_FILE, staging)
            os.sync()
            for name in (*_ALL_DIRECTORIES, SETTINGS_FILE, DATABASE_FILE):
                with suppress(FileNotFoundError):
                    (staging / name).rename(directory / name)
        os.sync()
        if revision == SCHEMA_REVISION:
            with database.begin_write() as session:
                record_event(session, "back up", {"folder": str(directory.resolve())})
    return result


def _copy_spool(home: Home, database: Database, snapshot: Path) -> CopyResult:
    """Copy the referenced files. Repeat the snapshot if retention has deleted one since it was taken."""
    spool = snapshot.with_name("spool")
    expected = backup.list_referenced_files(snapshot)
    for _ in range(_MAX_SNAPSHOTS):
        if missing := _copy_files(expected, home.spool.directory, spool):
            backup.write_snapshot(database, snapshot)
            previous, expected = expected, backup.list_referenced_files(snapshot)
            for name in previous - expected:
                (spool / name).unlink(missing_ok=True)
            if not missing <= expected or _copy_files(expected, home.spool.directory, spool) != missing:
                continue
        return CopyResult(len(expected) - len(missing), len(missing))
    raise OphthaError("Spool files were deleted during every snapshot. Retry when retention has finished.")


def restore_backup(home_directory: Path, directory: Path) -> CopyResult:
    """Restore `directory` into a new home, with the backup's settings, or one with an empty database."""
    if not (snapshot := directory / DATABASE_FILE).is_file():
        raise OphthaError(f"{directory} is not a finished `ophtha backup`: it has no {DATABASE_FILE}.")
    is_new = not (home_directory / SETTINGS_FILE).exists()
    home = Home(home_directory, read_settings(directory / SETTINGS_FILE) if is_new else None)
    home_directory.mkdir(parents=True, exist_ok=True)
    home_directory.chmod(0o700)
    if not backup.is_snapshot_intact(snapshot):
        raise OphthaError(f"The database in {directory} is damaged. Copy it again, or restore another.")
    with home.open_maintenance_database() as database:
        installation = _check_empty(database)
        expected = backup.list_referenced_files(snapshot)
        home.spool.create_directories()
        # Files enter the home just before the commit, so an interrupted restore leaves none without a row.
        with create_temporary_directory(home.directory, home.spool.directory, "restore-") as staging:
            absent_files = {name for name in expected if not home.spool.has_file(name)}
            missing = _copy_files(absent_files, directory / "spool", staging / "spool")
            _copy_directories(directory, staging)
            if is_new:
                shutil.copy(directory / SETTINGS_FILE, home.directory)
            os.sync()
            with backup.begin_restore(snapshot, database, installation):
                _move_files(staging, home.directory)
                os.sync()
        with database.begin_write() as session:
            record_event(session, "restore", {"folder": str(directory.resolve())})
    return CopyResult(len(expected) - len(missing), len(missing))


def upgrade_database(home: Home) -> Path | None:
    """Return the directory of the backup made first, or None if the schema was current."""
    with home.open_maintenance_database() as database:
        home.check_database_exists(database)
        if (revision := database.get_revision()) in ("", SCHEMA_REVISION):
            database.ensure_schema()
            return None
        _check_stopped(database)
        name = f"schema-{revision}-{datetime.datetime.now():%Y%m%d-%H%M%S}"
        directory = home.directory / UPGRADE_BACKUPS / name
        create_backup(home, directory, with_files=False)  # A migration changes no file.
        # One transaction: after an error, install.sh restarts the previous release on this database.
        with database.begin_write() as session:
            migrate_schema(session.connection())
            record_event(session, "upgrade", {"schema": SCHEMA_REVISION, "folder": str(directory)})
    return directory


def _check_stopped(database: Database) -> None:
    with database.begin_read() as session:
        if running := [role for role, count in count_running_roles(session).items() if count]:
            raise OphthaError(f"Stop the daemon on every machine first. Still running: {', '.join(running)}.")


def _check_empty(database: Database) -> str:
    """Return the installation ID of `database`, or "" if it has no schema."""
    if not database.get_revision():
        return ""
    with database.begin_read() as session:
        if backup.has_user_data(session):
            hint = "Specify a new home with --home, or set database.url to a new database."
            raise OphthaError(f"The database holds data, which restoring would destroy. {hint}")
        installation = get_installation_id(session)
    _check_stopped(database)
    return installation


def _copy_files(names: set[str], source: Path, target: Path) -> set[str]:
    """Return the `names` that exist in neither `source` nor `target`."""
    missing = set()
    for name in names:
        if not (copy := target / name).exists():
            copy.parent.mkdir(parents=True, exist_ok=True)
            try:
                shutil.copy(source / name, copy)
            except FileNotFoundError:
                missing.add(name)
    return missing


def _move_files(source: Path, target: Path) -> None:
    for path in [path for path in source.rglob("*") if path.is_file()]:
        destination = target / path.relative_to(source)
        destination.parent.mkdir(parents=True, exist_ok=True)
        path.move(destination)


def _copy_directories(source: Path, target: Path) -> None:
    ignore = shutil.ignore_patterns("tmp????????", "*.part", "compiled")  # The last is CPU-specific.
    for name in _DATA_DIRECTORIES:
        if (source / name).is_dir():
            shutil.copytree(source / name, target / name, ignore=ignore, dirs_exist_ok=True)
