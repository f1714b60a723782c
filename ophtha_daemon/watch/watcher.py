"""The watcher role: polls each directory on its own thread, and ingests files once they stop changing."""

import contextlib
import datetime
import heapq
import logging
import posixpath
import threading
import time
from dataclasses import dataclass
from pathlib import Path

from ophtha_daemon.core.processes import format_exception_location, log_recurring_error, run_polling_loop
from ophtha_daemon.core.watch_settings import WatchSettings
from ophtha_daemon.intake.transfers import MAX_WAIT_SECONDS
from ophtha_daemon.models.errors import OphthaError
from ophtha_daemon.models.findings import Modality
from ophtha_daemon.store import watched_files
from ophtha_daemon.store.database import get_current_time
from ophtha_daemon.store.home import Home
from ophtha_daemon.watch import scanning
from ophtha_daemon.watch.confirmation import PatientConfirmer
from ophtha_daemon.watch.file_index import FileIndex
from ophtha_daemon.watch.ingestion import FileIngester, IncompleteFileError
from ophtha_daemon.watch.open_exams import extend_open_exams
from ophtha_daemon.watch.path_parsing import PathFields, parse_path
from ophtha_daemon.watch.release import release_confirmed_files

log = logging.getLogger(__name__)

_POLL_INTERVAL_SECONDS = 1
_BATCH_SECONDS = 3
_RETRY_SECONDS = 10
_STOP_SECONDS = 5
_RECHECK_PERIOD = datetime.timedelta(days=1)
"""A file that may have been incomplete is read again for this long, even if its signature is unchanged."""
_MAX_TRACKED_FILE_COUNT = 1000
"""Only this many of the latest waiting files keep exams open."""


@dataclass
class _WaitingFile:
    """Times are monotonic."""

    signature: scanning.Signature
    fields: PathFields
    first_seen_at: float
    changed_at: float
    due_at: float
    digest: str = ""
    is_recorded: bool = False
    """It has a row, and waits only to be read again."""
    header_patient_id: str | None = None
    error_message: str = ""


class Watcher:
    def __init__(self, home: Home) -> None:
        self._watchers = [DirectoryWatcher(home, watch) for watch in home.settings.watch]

    def run(self, stop: threading.Event) -> None:
        # Daemon threads, because a call on a hung share may never return.
        threads = [threading.Thread(target=item.run, args=(stop,), daemon=True) for item in self._watchers]
        for thread in threads:
            thread.start()
        stop.wait()
        deadline = time.monotonic() + _STOP_SECONDS
        for thread in threads:
            thread.join(max(0, deadline - time.monotonic()))


class DirectoryWatcher:
    def __init__(self, home: Home, watch: WatchSettings) -> None:
        self._home, self._watch = home, watch
        self._scanner = scanning.Scanner(watch.directory, home.directory)
        self._confirmer = PatientConfirmer(home, watch)
        self._index = FileIndex(home, watch, self._scanner.has_file)
        self._ingester = FileIngester(home, watch, self._index, self._confirmer)
        self._waiting: dict[str, _WaitingFile] = {}
        self._is_started = False
        with home.database.begin_read() as session:
            self._signatures = dict(watched_files.list_signatures(session, watch.directory))
            """By path key, as stored at startup. Each entry is used once."""
            since = get_current_time(session) - _RECHECK_PERIOD
            self._incomplete_keys = set(watched_files.list_incomplete_keys(session, since))

    def run(self, stop: threading.Event) -> None:
        def run_step() -> bool:
            started_at = time.monotonic()
            if not self.poll_directory():  # A slow share is left idle for as long as a scan takes.
                stop.wait(max(_POLL_INTERVAL_SECONDS, min(time.monotonic() - started_at, _RETRY_SECONDS)))
            return True

        run_polling_loop(run_step, stop)
        self._confirmer.close()

    def poll_directory(self) -> bool:
        """Scan, release confirmed files, and ingest due files for `_BATCH_SECONDS`. True if any was due."""
        self._ingester.start_batch()
        if not self._is_started:
            self._ingester.apply_settings_to_held_files()
            self._is_started = True
        is_available = self._scan_directory()
        self._confirmer.start_due_queries()
        with self._home.database.begin_read() as session:
            groups = watched_files.list_releasable_groups(session, self._watch.directory)
        for group in groups:
            try:
                release_confirmed_files(self._home, group)
            except Exception as error:  # It must not block the other groups and files.
                log_recurring_error(error)
        current_time = time.monotonic()
        due = [item for item in self._waiting.items() if is_available and item[1].due_at <= current_time]
        # Latest date first, so that an archive delays no current exam. A path without a date is new or not.
        today = datetime.date.today()
        due.sort(key=lambda item: (today - (item[1].fields.date or today), -item[1].first_seen_at, item[0]))
        for path, file in due:
            self._process_file(path, file)
            if time.monotonic() > current_time + _BATCH_SECONDS:
                break
        return bool(due)

    def _scan_directory(self) -> bool:
        """Update the waiting files and the directory's row. Return False if the share has gone away."""
        directory = self._watch.directory
        with self._home.database.begin_read() as session:
            row, started_at = watched_files.get_directory(session, directory), get_current_time(session)
        previous_error = row.error
        try:
            row.inode = scanning.check_directory(directory, row.inode)
            active = {posixpath.dirname(path) for path, file in self._waiting.items() if not file.is_recorded}
            self._apply_changes(self._scanner.scan_changes(active))
        except (OphthaError, OSError) as error:
            row.error = (
                str(error) if isinstance(error, OphthaError) else f"it cannot be listed ({error.strerror})"
            )
            waiting = {}
        else:
            waiting = {path: file for path, file in self._waiting.items() if not file.is_recorded}
            row.scanned_at, row.waiting_count = started_at, len(waiting)
            failed = [file for file in waiting.values() if file.error_message]
            row.error = max(failed, key=lambda file: file.due_at).error_message if failed else ""
        visits, group_keys = self._list_copied_visits(waiting)
        with self._home.database.begin_write() as session:
            if waiting:
                extend_open_exams(session, visits, group_keys)
            watched_files.save_directory(session, row)
        if row.error != previous_error:
            level = logging.WARNING if row.error else logging.INFO
            log.log(level, "watched directory %s: %s", directory, row.error or "it is available again")
        return row.scanned_at == started_at

    def _apply_changes(self, changes: dict[str, scanning.Signature | None]) -> None:
        current_time = time.monotonic()
        for path, signature in changes.items():
            previous = self._waiting.pop(path, None)
            if signature is None:
                continue
            key = self._index.compute_key(path)
            is_recorded = self._signatures.pop(key, None) == scanning.format_signature(signature)
            if is_recorded and key not in self._incomplete_keys:
                continue
            first_seen_at = previous.first_seen_at if previous and not previous.is_recorded else current_time
            fields = parse_path(self._watch.pattern, scanning.to_display_path(path))
            due_at = current_time + self._watch.stable_seconds
            self._waiting[path] = _WaitingFile(
                signature, fields, first_seen_at, current_time, due_at, is_recorded=is_recorded
            )

    def _list_copied_visits(
        self, waiting: dict[str, _WaitingFile]
    ) -> tuple[set[tuple[str, datetime.date | None]], set[str]]:
        """Return the patient IDs with dates, and the group keys, for which files are being copied."""
        visits: set[tuple[str, datetime.date | None]] = set()
        group_keys = set()
        for path, file in heapq.nlargest(
            _MAX_TRACKED_FILE_COUNT, waiting.items(), key=lambda item: item[1].changed_at
        ):
            if time.monotonic() - file.first_seen_at > MAX_WAIT_SECONDS:
                continue
            if file.header_patient_id is None and not file.fields.patient_id:
                file.header_patient_id = self._scanner.read_patient_id(path)
            if patient_id := file.fields.patient_id or file.header_patient_id:
                visits.add((patient_id, file.fields.date))
            group_keys.add(
                self._index.compute_group_key(scanning.to_display_path(path), file.fields, Modality.IVCM)
            )
        return visits, group_keys

    def _process_file(self, path: str, file: _WaitingFile) -> None:
        temporary_path = self._home.spool.make_temporary_path()
        file.error_message = ""
        try:
            self._ingest_file(path, file, temporary_path)
        except IncompleteFileError:
            current_time = time.monotonic()
            delay_seconds = max(self._watch.stable_seconds, current_time - file.changed_at)
            file.due_at = min(current_time + delay_seconds, file.changed_at + self._watch.stall_seconds)
        except Exception as error:
            cause = error if isinstance(error, OphthaError) else format_exception_location(error)
            file.error_message, file.due_at = (
                f"a file cannot be received: {cause}",
                time.monotonic() + _RETRY_SECONDS,
            )
        finally:
            with contextlib.suppress(OSError):
                temporary_path.unlink(missing_ok=True)

    def _ingest_file(self, path: str, file: _WaitingFile, temporary_path: Path) -> None:
        max_bytes = self._home.settings.limits.object_megabytes * 2**20
        copy = self._scanner.copy_file(path, file.signature, temporary_path, max_bytes)
        current_time = time.monotonic()
        if copy is None:  # The next scan finds its new signature.
            file.due_at = current_time + _POLL_INTERVAL_SECONDS
            return
        if file.digest and copy.digest != file.digest:  # Writes to a preallocated file may change no time.
            file.changed_at, file.is_recorded = current_time, False
        file.digest, idle_seconds = copy.digest, current_time - file.changed_at
        is_stalled = idle_seconds >= self._watch.stall_seconds
        row = self._ingester.ingest_file(
            path, scanning.format_signature(file.signature), copy, is_stalled=is_stalled
        )
        if row.may_be_incomplete and idle_seconds < _RECHECK_PERIOD.total_seconds():
            file.is_recorded, file.due_at = True, current_time + 2 * idle_seconds + _POLL_INTERVAL_SECONDS
        else:
            del self._waiting[path]
