"""Keeping an exam open while its files are being copied, and until a scan shows that none is."""

import datetime
from collections.abc import Collection

from ophtha_daemon.store import watched_files
from ophtha_daemon.store.database import Session, acquire_lock, get_current_time
from ophtha_daemon.store.home import Home
from ophtha_daemon.store.missing_objects import reset_quiet_time


def extend_open_exams(
    session: Session, visits: Collection[tuple[str, datetime.date | None]], group_keys: Collection[str]
) -> None:
    """Restart the quiet time of the exams of `visits` (patient ID, date) and of the groups' held files."""
    acquire_lock(session, "intake")
    exams = watched_files.list_exams(session, {patient_id for patient_id, _ in visits}, group_keys)
    exams = [
        row
        for row in exams
        if not row.patient_id or {(row.patient_id, row.date), (row.patient_id, None)} & set(visits)
    ]
    reset_quiet_time(session, [row.id for row in exams])


def list_unscanned_exam_ids(home: Home, uptime_seconds: float) -> set[int]:
    """Return the exams whose directory has not been scanned since their quiet time ended.

    After a restart, an exam would otherwise close before the watcher finds its remaining files. A directory
    that cannot be scanned delays its exams by at most `stall_seconds`.
    """
    exam_ids: set[int] = set()
    quiet_time = datetime.timedelta(seconds=home.settings.grouping.quiet_seconds)
    for watch in home.settings.watch:
        with home.database.begin_read() as session:
            if scanned_at := watched_files.get_directory(session, watch.directory).scanned_at:
                age_seconds = (get_current_time(session) - scanned_at).total_seconds()
                if min(age_seconds, uptime_seconds) < watch.stall_seconds:
                    exam_ids.update(
                        watched_files.list_changed_exam_ids(session, watch.directory, scanned_at - quiet_time)
                    )
    return exam_ids
