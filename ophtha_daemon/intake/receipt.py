"""Durable receipt of an object: its file in the spool, then its row in the database."""

import datetime
import filecmp
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from ophtha_daemon.core.watch_settings import WATCH_AE_TITLE
from ophtha_daemon.dicom.header import try_read_header
from ophtha_daemon.intake.classification import apply_routing, classify_file, create_instance
from ophtha_daemon.intake.grouping import assign_to_exam
from ophtha_daemon.intake.issuer_matching import assign_stored_issuer
from ophtha_daemon.intake.routing import Routing, route_object
from ophtha_daemon.models.reasons import ReasonCode
from ophtha_daemon.store import audit, instances
from ophtha_daemon.store.capacity import check_capacity
from ophtha_daemon.store.database import Session, acquire_lock, get_current_time
from ophtha_daemon.store.home import Home
from ophtha_daemon.store.missing_objects import reopen_affected_exams
from ophtha_daemon.store.spool import start_sync
from ophtha_daemon.store.tables import Instance, InstanceState, UnreadCause

type CommitHook = Callable[[Session, Instance], None]
"""Called in the receipt's transaction, under the `intake` lock, with the row that the receipt returns."""


def receive_file(
    home: Home,
    temporary_path: Path,
    calling_ae: str,
    declared_uid: str = "",
    *,
    skip_reason: str = "",
    before_commit: CommitHook | None = None,
) -> Instance:
    """Parse and route an object, check capacity, commit its file, assign its exam and commit its row.

    Return the row, which for an exact resend is the existing one. Raise `OphthaError` if space is lacking.
    """
    started_at = time.monotonic()
    pending_sync = None if temporary_path.is_symlink() else start_sync(temporary_path)  # Runs during parsing.
    instance = create_instance(calling_ae, declared_uid)
    classify_file(instance, temporary_path, home.settings)
    if skip_reason:
        apply_routing(instance, Routing(None, skip_reason))
    if instance.reason_code == ReasonCode.OWN_REPORT:
        temporary_path.unlink()
    else:
        instance.size = temporary_path.lstat().st_size
        check_capacity(home, instance)
        instance.file = home.spool.store_file(temporary_path, pending_sync)
    unused_files = [instance.file]
    try:
        with home.database.begin_write() as session:
            versions = _lock_versions(session, home, instance)
            if stored := _find_equivalent_version(home, instance, versions):
                status, replaced = "resent", [instance]
                if stored.state is InstanceState.SUPERSEDED and stored.hold_id:
                    assign_to_exam(session, stored)  # The PACS may have reversed its correction.
            else:
                _route_by_first_sender(home, instance, versions)
                replaced = _save_instance(session, instance, versions)
                stored, status = instance, instance.state
            audit.record_receipt(session, stored, calling_ae, status, time.monotonic() - started_at)
            if before_commit:
                before_commit(session, stored)
            unused_files = []  # A commit that raises may have succeeded; if not, the sweep cleans up.
        unused_files = [row.file for row in replaced]
    finally:
        home.spool.delete_files(unused_files)
    return stored


def record_unstored_instance(
    home: Home, instance: Instance, elapsed_seconds: float = 0, before_commit: CommitHook | None = None
) -> None:
    """Commit the row of an object that has no file, and whose transfer began `elapsed_seconds` ago."""
    with home.database.begin_write() as session:
        instance.received_at = get_current_time(session) - datetime.timedelta(seconds=elapsed_seconds)
        versions = _lock_versions(session, home, instance)
        stored = _find_equivalent_version(home, instance, versions)
        replaced = [] if stored else _save_instance(session, instance, versions)
        audit.record_receipt(session, stored or instance, instance.calling_ae, "refused", 0)
        if before_commit:
            before_commit(session, stored or instance)
    home.spool.delete_files(row.file for row in replaced)


def _lock_versions(session: Session, home: Home, instance: Instance) -> Sequence[Instance]:
    """Acquire the `intake` lock, set the receipt time and issuer, and return the rows with the same UID."""
    acquire_lock(session, "intake")
    if instance.file:
        home.spool.get_path(instance.file).lstat()  # Raises if the orphan sweep had the lock and deleted it.
    instance.received_at = instance.received_at or get_current_time(session)
    assign_stored_issuer(session, home, instance)
    return instances.list_versions(session, instance.sop_instance_uid)


def _find_equivalent_version(home: Home, instance: Instance, versions: Sequence[Instance]) -> Instance | None:
    for version in versions:
        is_redundant = instance.unread_cause and _is_more_informative(version, instance)
        if is_redundant or _is_copy(home, instance, version) or _is_returned_by_pacs(instance, version):
            return version
    return None


def _is_returned_by_pacs(instance: Instance, version: Instance) -> bool:
    """Return whether `instance` is the PACS's copy of a watched file that was replaced or moved."""
    is_replaced = version.state is InstanceState.SUPERSEDED and not version.hold_id
    is_forwarded = version.calling_ae == WATCH_AE_TITLE != instance.calling_ae
    return is_replaced and is_forwarded and version.study_uid == instance.study_uid


def _route_by_first_sender(home: Home, instance: Instance, versions: Sequence[Instance]) -> None:
    """Route a correction that the PACS forwards by the AE title of the device that sent the original."""
    for version in versions:
        is_candidate = version.state is InstanceState.IN_EXAM and not instance.modality
        if is_candidate and instance.file and (header := try_read_header(home.spool.get_path(instance.file))):
            apply_routing(instance, route_object(header, home.settings, version.calling_ae))


def _save_instance(session: Session, instance: Instance, versions: Sequence[Instance]) -> list[Instance]:
    """Add `instance` to its exam or as skipped. Delete and return the skipped versions that it replaces."""
    replaced = [version for version in versions if _is_replaced_by(version, instance)]
    for version in replaced:
        instances.delete_instance(session, version)
        if instance.unread_cause and version.unread_cause and not instance.patient_key:
            instance.received_at = version.received_at  # Only this time attributes the object to an exam.
    if instance.modality:
        assign_to_exam(session, instance, is_new_uid=not versions)
    else:
        readable_studies = {row.study_uid for row in versions if row.state is not InstanceState.SKIPPED}
        if readable_studies and instance.study_uid in {"", *readable_studies}:
            instance.unread_cause = None  # A defective copy of an image that was received before.
        instances.add_instance(session, instance, InstanceState.SKIPPED)
    for changed in (*replaced, instance):
        if changed.unread_cause:
            reopen_affected_exams(session, changed)
    return replaced


def _is_copy(home: Home, instance: Instance, version: Instance) -> bool:
    """Return whether `version` is not skipped and its file is byte-identical to that of `instance`."""
    if version.state is InstanceState.SKIPPED or not (instance.file and version.file):
        return False
    path, stored_path = map(home.spool.get_path, (instance.file, version.file))
    return stored_path.exists() and filecmp.cmp(path, stored_path, shallow=False)


def _is_replaced_by(version: Instance, instance: Instance) -> bool:
    is_same_study = (version.patient_key, version.study_uid) == (instance.patient_key, instance.study_uid)
    is_resend = bool(version.unread_cause) and version.study_uid in ("", instance.study_uid)
    return version.state is InstanceState.SKIPPED and (is_same_study or is_resend)


def _is_more_informative(stored: Instance, unread: Instance) -> bool:
    """Return whether `unread`, a later attempt to send the same UID, adds no information to `stored`."""
    is_retry = unread.unread_cause is UnreadCause.NOT_STORED
    if stored.study_uid and unread.study_uid not in ("", stored.study_uid):
        return False
    if stored.state is not InstanceState.SKIPPED:
        return is_retry
    if not stored.unread_cause:  # It is skipped by its type, which a partial header cannot override.
        return unread.frame_count is None and stored.frame_count is not None
    stored_rank, unread_rank = (
        (bool(row.patient_key), bool(row.study_uid), row.frame_count is not None, bool(row.file))
        for row in (stored, unread)
    )
    return stored_rank > unread_rank or (stored_rank == unread_rank and is_retry)
