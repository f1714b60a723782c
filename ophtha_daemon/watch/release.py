"""The release of held files to a patient, and the removal of a file's instance from its exam.

A held file is in the spool as a wrapped object of a provisional study. Its release rewrites the header and
keeps the row, so that features, reviews and, unless the patient has an exam already, the exam remain.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path

from pydicom import Dataset, dcmread

from ophtha_daemon.dicom.header import Header
from ophtha_daemon.intake import grouping
from ophtha_daemon.intake.classification import classify_file, copy_attributes, create_instance
from ophtha_daemon.intake.issuer_matching import assign_stored_issuer
from ophtha_daemon.intake.spool_reader import LOST_FILE, load_header
from ophtha_daemon.models.reasons import Reason, ReasonCode
from ophtha_daemon.store import (
    audit,
    exams,
    eye_results,
    instances,
    outbox,
    patients,
    removals,
    reviews,
    watched_files,
)
from ophtha_daemon.store.database import Session, acquire_lock, get_current_time, record_event
from ophtha_daemon.store.home import Home
from ophtha_daemon.store.image_removals import add_image_removals
from ophtha_daemon.store.missing_objects import reopen_affected_exams
from ophtha_daemon.store.removal_tables import Removal
from ophtha_daemon.store.tables import Instance, InstanceState, UnreadCause
from ophtha_daemon.store.watch_tables import FileGroup, WatchedFile
from ophtha_daemon.watch.patient_lookup import PatientRecord
from ophtha_daemon.watch.wrapping import add_study_uid, set_attributes

_MOVED = Reason(ReasonCode.SUPERSEDED, "its file was moved to another patient, date or eye")
_REWRITTEN_FIELDS = (
    *("file", "size", "sop_class_uid", "series_uid", "study_uid", "patient_key", "patient_id", "issuer"),
    *("patient_name", "birth_date", "date", "taken_at", "device", "modality", "eye", "reason"),
    *("unread_cause", "unread_modality"),
)


def release_confirmed_files(home: Home, group: FileGroup) -> None:
    """Release the files of a confirmed `group` that need no user."""

    def record_release(session: Session, files: Sequence[WatchedFile]) -> None:
        details = {"group": group.id, "images": [file.image_id for file in files]}
        record_event(session, "confirm patient", details, author=audit.DAEMON)

    with home.database.begin_read() as session:
        rows = watched_files.list_held_files(session, [group.id])
    if releasable := [(file, instance) for file, instance in rows if watched_files.is_releasable(file)]:
        release_files(home, releasable, PatientRecord(**group.patient), record_release)


def release_files(
    home: Home,
    held: Sequence[tuple[WatchedFile, Instance]],
    patient: PatientRecord,
    before_commit: Callable[[Session, Sequence[WatchedFile]], None],
) -> list[Removal]:
    """Give `held`, detached rows with their final date, eye and modality, to `patient`.

    Files that changed concurrently are omitted. Return the objects that must be removed from the PACS.
    """
    with ExitStack() as file_cleanup:
        rewritten = {}
        for file, instance in held:
            rewritten[file.id] = (
                file,
                instance.file,
                (new := _rewrite_instance(home, file, instance, patient)),
            )
            file_cleanup.callback(home.spool.delete_files, [new.file])
        with home.database.begin_write() as session:
            acquire_lock(session, "intake")
            moves, files, last_removal_id = [], [], removals.get_last_id(session)
            for row in watched_files.list_files(session, rewritten):
                file, old_file, new = rewritten[row.id]
                current = watched_files.find_instance(session, row.image_id)
                if not current or (row.group_id, row.path, current.file) != (
                    file.group_id,
                    file.path,
                    old_file,
                ):
                    continue
                if original := watched_files.find_instance(session, row.moved_image_id):
                    remove_instance(session, original, _MOVED)
                row.patient_id, row.date, row.eye, row.modality = (
                    patient.patient_id,
                    file.date,
                    file.eye,
                    file.modality,
                )
                row.group_id = row.moved_image_id = None
                moves.append((current, new))
                files.append(row)
            old_files = {current.file for current, _ in moves}
            _move_instances(session, home, moves)
            before_commit(session, files)
            outdated = removals.list_removals_after(session, last_removal_id)
            file_cleanup.pop_all()  # Before the commit, which may succeed even if its response is lost.
    unused_files = {new.file for *_, new in rewritten.values()} - {new.file for _, new in moves}
    home.spool.delete_files(old_files | unused_files)
    return outdated


def remove_instance(session: Session, instance: Instance, reason: str) -> None:
    """Supersede `instance`, and withdraw the reports on it. Requires the `intake` lock."""
    exam_id, was_unread = instance.exam_id, instance.unread_cause
    exams.mark_superseded(session, instance, reason)
    watched_files.mark_removed(session, instance.id)
    add_image_removals(session, [instance])
    if was_unread:
        instance.unread_cause = None
        reopen_affected_exams(session, instance)
    if exam_id:
        eye_results.update_worklist_fields(session, exams.lock_exam(session, exam_id))
        outbox.withdraw_reports(session, [exam_id])


def build_unread_instance(home: Home, dataset: Dataset, file: WatchedFile, instance: Instance) -> Instance:
    """Complete the unsaved `instance` as a file that counts against the exam which `dataset` states."""
    copy_attributes(instance, Header(Path(), dataset, has_pixels=False), home.settings)
    is_over_limit = instance.reason_code == ReasonCode.OVER_LIMIT
    instance.unread_cause = UnreadCause.OVER_LIMIT if is_over_limit else UnreadCause.UNREADABLE
    instance.unread_modality, instance.eye, instance.size = file.modality, file.eye, 0
    instance.frame_count = None if file.path.lower().endswith((".avi", ".tif", ".tiff")) else 1
    return instance


def _rewrite_instance(home: Home, file: WatchedFile, instance: Instance, patient: PatientRecord) -> Instance:
    """Return an unsaved row for `instance` under `patient`, with a new spool file if it has pixels."""
    header = load_header(home, instance)
    device = header.get_text("ManufacturerModelName")
    dataset = dcmread(header.path) if header.has_pixels else Dataset()
    set_attributes(
        dataset, file, add_study_uid(patient, file.directory, file.date), instance.sop_instance_uid, device
    )
    new = create_instance(
        instance.calling_ae, reason=instance.get_reason() if instance.unread_cause else LOST_FILE
    )
    if not header.has_pixels:
        return build_unread_instance(home, dataset, file, new)
    temporary_path = home.spool.make_temporary_path()
    try:
        dataset.save_as(temporary_path, enforce_file_format=True)
        classify_file(new, temporary_path, home.settings)
        new.size = temporary_path.stat().st_size
        new.file = home.spool.store_file(temporary_path)
    finally:
        temporary_path.unlink(missing_ok=True)
    return new


def _move_instances(session: Session, home: Home, moves: Sequence[tuple[Instance, Instance]]) -> None:
    """Copy the attributes of each pair's unsaved row to its stored row, and assign that to its exam."""
    leaving = defaultdict(list)
    for instance, new in moves:
        assign_stored_issuer(session, home, new)
        if instance.exam_id:
            leaving[instance.exam_id].append(new)
    for exam_id, rows in leaving.items():
        exam = exams.lock_exam(session, exam_id)
        exam.changed_at = get_current_time(session)
        for revision in exam.revisions:  # No report with the provisional identity may be sent later.
            revision.jobs.clear()
        outbox.withdraw_reports(session, [exam_id])
        if len(rows) == len(instances.list_exam_instances(session, exam_id)):
            patients.delete_identities(session, patients.get_patient_key(exam.key))
            first = next((row for row in rows if row.modality and row.modality.task is exam.task), None)
            watched_files.rekey_exam(
                session, exam, first or rows[0], grouping.build_exam_key(first) if first else None
            )
    for instance, new in moves:
        for name in _REWRITTEN_FIELDS:
            setattr(instance, name, getattr(new, name))
        instance.exam_id, instance.state = None, InstanceState.SKIPPED
        if instance.modality:
            grouping.assign_to_exam(session, instance, is_new_uid=True)
    for instance, _ in moves:
        if instance.unread_cause:
            reopen_affected_exams(session, instance)
    for exam_id in leaving:
        reviews.move_reviews_with_images(session, exams.lock_exam(session, exam_id))
    for exam_id in {*leaving, *(instance.exam_id for instance, _ in moves if instance.exam_id)}:
        eye_results.update_worklist_fields(session, exams.lock_exam(session, exam_id))
