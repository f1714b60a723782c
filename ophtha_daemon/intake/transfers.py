"""Transfers in progress, which other processes see as partial files in the spool.

The file name has the start time and the sender, and the modification time shows progress. A transfer
therefore needs no SQL, and remains on record if the listener is killed.
"""

import contextlib
import datetime
import time
import uuid
from collections.abc import Collection
from pathlib import Path

from ophtha_daemon.dicom.partial_header import parse_partial_header
from ophtha_daemon.intake.classification import classify_unread, create_instance
from ophtha_daemon.intake.receipt import record_unstored_instance
from ophtha_daemon.models.reasons import Reason, ReasonCode
from ophtha_daemon.store import missing_objects, queue
from ophtha_daemon.store.database import acquire_lock, get_current_time
from ophtha_daemon.store.home import Home
from ophtha_daemon.store.instances import list_versions
from ophtha_daemon.store.tables import Instance, UnreadCause

INCOMPLETE_TRANSFER = Reason(ReasonCode.NOT_STORED, "its transfer did not finish; send it again")
MAX_WAIT_SECONDS = 600
"""An exam waits this long for one transfer. It is then reported with the object as missing."""

_TIMEOUT_MARGIN_SECONDS = 5
_SUFFIX = ".transfer"


def create_transfer_path(home: Home, calling_ae: str) -> Path:
    return home.spool.incoming / f"{int(time.time())}-{calling_ae.encode().hex()}-{uuid.uuid4().hex}{_SUFFIX}"


def close_idle_exams(home: Home, excluded_ids: Collection[int] = ()) -> int:
    """Close the quiet exams for which no object is arriving, and return their number."""
    deferred_ids = set(excluded_ids)
    for instance in check_transfers(home):
        with home.database.begin_write() as session:
            acquire_lock(session, "intake")
            exam_ids = [exam.id for exam in missing_objects.list_affected_exams(session, instance)]
            # Every transfer starts with no patient, so a busy sender would otherwise reset every timer.
            if instance.patient_key:
                missing_objects.reset_quiet_time(session, exam_ids)
        deferred_ids.update(exam_ids)
    return queue.close_quiet_exams(home.database, home.settings, deferred_ids)


def check_transfers(home: Home) -> list[Instance]:
    """Record abandoned and overdue transfers as unread. Return unsaved rows for those still in progress."""
    instances = []
    for path in list(home.spool.incoming.glob(f"*{_SUFFIX}")):
        with contextlib.suppress(FileNotFoundError):  # The transfer ended concurrently.
            if instance := _check_transfer(home, path):
                instances.append(instance)
    return instances


def _check_transfer(home: Home, path: Path) -> Instance | None:
    started_at, sender_hex, _ = path.stem.split("-")
    elapsed_seconds = max(0, time.time() - int(started_at))
    path.parent.touch()  # A network file system sets modification times by its own clock.
    idle_seconds = path.parent.stat().st_mtime - path.stat().st_mtime
    is_abandoned = idle_seconds > home.settings.listener.timeout_seconds + _TIMEOUT_MARGIN_SECONDS
    header = parse_partial_header(path)
    instance = create_instance(bytes.fromhex(sender_hex).decode(), reason=INCOMPLETE_TRANSFER)
    classify_unread(instance, header, home.settings, UnreadCause.NOT_STORED)
    with home.database.begin_read() as session:
        instance.received_at = get_current_time(session) - datetime.timedelta(seconds=elapsed_seconds)
        # A resend adds nothing, and a retry counts as missing already.
        is_new = header.uid and not list_versions(session, header.uid)
    if is_new and instance.unread_cause:
        if not is_abandoned and elapsed_seconds <= MAX_WAIT_SECONDS:
            return instance
        record_unstored_instance(home, instance, elapsed_seconds)
    if is_abandoned:
        path.unlink()
    return None
