"""The state of watched directories, for `ophtha status`, `ophtha doctor` and `/healthz`."""

import datetime
import threading
from concurrent.futures import Future
from typing import Any

from ophtha_daemon.core.settings import Settings
from ophtha_daemon.core.watch_settings import WatchSettings
from ophtha_daemon.models.errors import OphthaError
from ophtha_daemon.monitoring.check_results import FAILED, OK, WARNING, CheckMessages
from ophtha_daemon.store import image_outbox, watched_files
from ophtha_daemon.store.database import Session, get_current_time
from ophtha_daemon.store.home import Home

_MAX_SCAN_AGE = datetime.timedelta(minutes=2)
_NOT_SCANNED = "it is not being scanned; check that the watcher is running, and that the share responds"
_TIMEOUT_SECONDS = 10


def describe_directories(session: Session, settings: Settings) -> list[dict[str, Any]]:
    held_counts, directories = watched_files.count_held_files(session), []
    for watch in settings.watch:
        row = watched_files.get_directory(session, watch.directory)
        is_recent = row.scanned_at and get_current_time(session) - row.scanned_at < _MAX_SCAN_AGE
        directories.append(
            {
                "directory": watch.directory,
                "last_scanned": row.scanned_at and row.scanned_at.astimezone().isoformat(timespec="seconds"),
                "waiting": row.waiting_count,
                "held": held_counts.get(watch.directory, 0),
                "error": row.error or (None if is_recent else _NOT_SCANNED),
            }
        )
    return directories


def describe_unsent_images(session: Session) -> list[dict[str, Any]]:
    rows = image_outbox.summarise_outbox(session)
    return [{"destination": name, "count": count, "error": error or None} for name, count, error in rows]


def check_watched_directory(home: Home, watch: WatchSettings) -> CheckMessages:
    from ophtha_daemon.watch.patient_lookup import find_records
    from ophtha_daemon.watch.scanning import check_directory

    with home.database.begin_read() as session:
        known_inode = watched_files.get_directory(session, watch.directory).inode
        status = describe_directories(session, home.settings)[home.settings.watch.index(watch)]
    result: Future[str] = Future()

    def read_directory() -> None:
        try:
            result.set_result(check_directory(watch.directory, known_inode))
        except OphthaError as error:
            result.set_exception(error)

    threading.Thread(target=read_directory, daemon=True).start()  # A call on a hung share may never return.
    try:
        result.result(_TIMEOUT_SECONDS)
    except (OphthaError, TimeoutError) as error:
        yield (
            FAILED,
            f"{str(error) or f'it does not respond within {_TIMEOUT_SECONDS} s; check the file server'}.",
        )
    else:
        yield (
            (WARNING, f"it can be read, but the daemon reports: {status['error']}.")
            if status["error"]
            else (OK, "it is being scanned.")
        )
    if status["held"]:
        yield WARNING, f"held files: {status['held']}. See `ophtha watch list`."
    if not watch.trusted:
        try:
            find_records(home, "OPHTHA-DOCTOR", datetime.date.today())
        except OphthaError as error:
            yield FAILED, f"patient IDs cannot be confirmed, so plain files are held; {error}."
        else:
            yield OK, "patient IDs can be confirmed by C-FIND."
