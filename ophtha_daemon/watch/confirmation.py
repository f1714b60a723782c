"""Confirmation of each group's patient on other threads, so that a slow peer delays no analysis."""

import datetime
import logging
import time
from collections import Counter
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import asdict

from ophtha_daemon.core.backoff import compute_backoff_seconds
from ophtha_daemon.core.processes import log_recurring_error
from ophtha_daemon.core.watch_settings import WatchSettings
from ophtha_daemon.dicom.client import PeerUnavailableError
from ophtha_daemon.intake.identity import is_placeholder
from ophtha_daemon.store import watched_files
from ophtha_daemon.store.database import acquire_lock, get_current_time
from ophtha_daemon.store.home import Home
from ophtha_daemon.store.watch_tables import FileGroup, LookupState
from ophtha_daemon.watch.patient_lookup import PatientRecord, find_records, merge_records

log = logging.getLogger(__name__)

_THREAD_COUNT = 4
_FIRST_QUERY_WAIT_SECONDS = 3
_MAX_NO_MATCH_BACKOFF_SECONDS = 600
_NO_MATCH_PERIOD = datetime.timedelta(days=1)
"""Later, a mistyped ID could have been issued to a new patient."""


class PatientConfirmer:
    def __init__(self, home: Home, watch: WatchSettings) -> None:
        self._home, self._watch = home, watch
        self._executor = ThreadPoolExecutor(_THREAD_COUNT, "confirmation")
        self._futures: dict[int, Future[None]] = {}
        self._attempt_counts = Counter[int]()
        self._retry_times: dict[int, float] = {}

    def start_due_queries(self) -> None:
        with self._home.database.begin_read() as session:
            since = get_current_time(session) - _NO_MATCH_PERIOD
            groups = watched_files.list_unconfirmed_groups(session, self._watch.directory, since)
        for group in groups:
            if not self._is_running(group.id) and self._retry_times.get(group.id, 0) <= time.monotonic():
                self._futures[group.id] = self._executor.submit(self._confirm_group, group)

    def run_first_query(self, group: FileGroup) -> None:
        """Wait briefly for the result, unless other queries show that a peer is slow."""
        self._futures = {key: future for key, future in self._futures.items() if not future.done()}
        if group.id not in self._futures and group.id not in self._retry_times:
            timeout_seconds = 0 if self._futures else _FIRST_QUERY_WAIT_SECONDS
            self._futures[group.id] = self._executor.submit(self._confirm_group, group)
            wait([self._futures[group.id]], timeout_seconds)

    def close(self) -> None:
        self._executor.shutdown(wait=False, cancel_futures=True)

    def _is_running(self, group_id: int) -> bool:
        return group_id in self._futures and not self._futures[group_id].done()

    def _confirm_group(self, group: FileGroup) -> None:
        state = LookupState.PENDING
        try:
            state, reason, patient = self._look_up_patient(group)
            with self._home.database.begin_write() as session:
                acquire_lock(session, "intake")
                row = watched_files.find_group_by_id(session, group.id)
                if row and row.state is not LookupState.CONFIRMED:  # A user may have assigned or purged it.
                    row.state, row.reason, row.patient = state, reason, asdict(patient) if patient else {}
            if reason and reason != group.reason:
                log.warning("file group %s is held: %s", group.id, reason)
        except Exception as error:
            state = LookupState.PENDING
            log_recurring_error(error)
        if state in (LookupState.PENDING, LookupState.NO_MATCH):
            self._attempt_counts[group.id] += 1
            max_seconds = self._home.settings.delivery.max_backoff_seconds
            max_seconds = _MAX_NO_MATCH_BACKOFF_SECONDS if state is LookupState.NO_MATCH else max_seconds
            delay_seconds = compute_backoff_seconds(self._attempt_counts[group.id], max_seconds)
            self._retry_times[group.id] = time.monotonic() + delay_seconds

    def _look_up_patient(self, group: FileGroup) -> tuple[LookupState, str, PatientRecord | None]:
        """Return the group's state, the reason that it is held, and its patient."""
        if not group.date:
            return (
                LookupState.MANUAL,
                "the path gives no patient ID and unambiguous date by the pattern",
                None,
            )
        if is_placeholder(group.patient_id, self._home.settings.grouping.placeholder_patient_ids):
            return LookupState.MANUAL, "the patient ID is a placeholder", None
        if self._watch.trusted:
            return LookupState.CONFIRMED, "", PatientRecord(group.patient_id)
        try:
            records = find_records(self._home, group.patient_id, group.date)
        except PeerUnavailableError as error:
            return LookupState.PENDING, f"the patient ID is not yet confirmed; {error}", None
        if not records:
            return LookupState.NO_MATCH, "neither the PACS nor the worklist has this patient ID", None
        if not (patient := merge_records(records)):
            return LookupState.MANUAL, "several patients have this ID", None
        return LookupState.CONFIRMED, "", patient
