"""A user's view of held and skipped files, and the decisions to assign or dismiss them."""

import datetime
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

from ophtha_daemon.dicom.client import PeerUnavailableError
from ophtha_daemon.intake.identity import is_placeholder
from ophtha_daemon.models.errors import OphthaError
from ophtha_daemon.models.findings import Modality
from ophtha_daemon.models.reasons import Reason, ReasonCode
from ophtha_daemon.store import watched_files
from ophtha_daemon.store.database import Session, acquire_lock, record_event
from ophtha_daemon.store.home import Home
from ophtha_daemon.store.removal_tables import Removal
from ophtha_daemon.store.tables import Instance
from ophtha_daemon.store.watch_tables import FileGroup, LookupState, WatchedFile
from ophtha_daemon.watch.path_parsing import MAX_ID_LENGTH, is_valid_patient_id
from ophtha_daemon.watch.patient_lookup import PatientRecord, find_records, is_compatible, merge_records
from ophtha_daemon.watch.release import release_files, remove_instance

_DISMISSED = Reason(ReasonCode.SUPERSEDED, "dismissed by a user")
_ALREADY_ASSIGNED = Reason(ReasonCode.SUPERSEDED, "the patient's exam has this image already")

type _HeldFiles = list[tuple[WatchedFile, Instance]]


@dataclass(frozen=True)
class Assignment:
    """What a user states. An absent date, eye or modality leaves that of each file."""

    patient_id: str
    patient_name: str = ""
    birth_date: datetime.date | None = None
    issuer: str = ""
    date: datetime.date | None = None
    eye: str | None = None
    modality: Modality | None = None


def describe_held_groups(session: Session, limit: int | None) -> list[dict[str, Any]]:
    """Return the groups with held files, latest first, in the format of `ophtha watch list --json`."""
    groups, members = watched_files.list_held_groups(session, limit), defaultdict(list)
    for file, instance in watched_files.list_held_files(session, [group.id for group in groups]):
        members[file.group_id].append((file, instance))
    return [
        {
            "group": group.id,
            "directory": group.directory,
            "patient_id": group.patient_id or None,
            "date": group.date,
            "reasons": list(dict.fromkeys(_explain_hold(group, file) for file, _ in members[group.id])),
            "exams": sorted({instance.exam_id for _, instance in members[group.id] if instance.exam_id}),
            "files": [
                {"id": file.id, "path": file.path, "eye": file.eye, "modality": file.modality}
                | {"error": instance.reason if instance.unread_cause else None}
                for file, instance in members[group.id]
            ],
        }
        for group in groups
    ]


def describe_skipped_files(session: Session, limit: int | None) -> list[dict[str, Any]]:
    return [
        {"id": file.id, "directory": file.directory, "path": file.path, "reason": instance.reason}
        | {"reason_code": instance.reason_code}
        for file, instance in watched_files.list_skipped_files(session, limit)
    ]


def assign_files(
    home: Home, group_id: int, file_ids: Collection[int], assignment: Assignment
) -> tuple[PatientRecord, int, list[Removal]]:
    """Assign the group's files among `file_ids`, or all of them if that is empty.

    Return the patient, the file count, and the objects that must be removed from the PACS.
    """
    with home.database.begin_read() as session:
        group, held = _load_files(session, group_id, file_ids)
    for file, instance in held:
        file.date, file.eye = assignment.date or file.date, assignment.eye or file.eye
        file.modality = assignment.modality or file.modality
        required = {"date": file.date, "eye": file.eye, "modality": file.modality or instance.unread_cause}
        if missing := [name for name, value in required.items() if not value]:
            raise OphthaError(f"File {file.id} has no {' and no '.join(missing)}. Specify the {missing[0]}.")
    date = assignment.date or group.date
    assert date
    patient = _identify_patient(home, group, assignment, date)

    def record_assignment(session: Session, files: Sequence[WatchedFile]) -> None:
        if len(files) < len(held):
            raise OphthaError(f"Group {group_id} has just changed, so nothing was assigned. List it again.")
        row = watched_files.find_group_by_id(session, group_id)
        if row and (row.patient_id, row.date) == (patient.patient_id, date) and not file_ids:
            row.state, row.reason, row.patient = (
                LookupState.CONFIRMED,
                "",
                asdict(patient),
            )  # For later files.
        assigned_ids = {file.id for file in files}
        for file in files:
            if _has_assigned_copy(session, file, assigned_ids):
                _remove_file(session, file, _ALREADY_ASSIGNED)
        record_event(
            session, "assign files", {"group": group_id, "images": [file.image_id for file in files]}
        )

    return patient, len(held), release_files(home, held, patient, record_assignment)


def dismiss_files(home: Home, group_id: int, file_ids: Collection[int]) -> int:
    """Delete the spool's copies of held files, and list them as skipped. Return their count."""
    with home.database.begin_write() as session:
        acquire_lock(session, "intake")
        _, held = _load_files(session, group_id, file_ids)
        spool_files = [instance.file for _, instance in held]
        for file, instance in held:
            _remove_file(session, file, _DISMISSED)
            instance.file = None
        record_event(session, "dismiss files", {"group": group_id, "images": [row.id for _, row in held]})
    home.spool.delete_files(spool_files)
    return len(held)


def _load_files(session: Session, group_id: int, file_ids: Collection[int]) -> tuple[FileGroup, _HeldFiles]:
    group, rows = (
        watched_files.find_group_by_id(session, group_id),
        watched_files.list_held_files(session, [group_id]),
    )
    if not (group and rows):
        raise OphthaError(f"Group {group_id} has no held files. `ophtha watch list` shows the groups.")
    selected_ids = set(file_ids)
    if unknown_ids := selected_ids - {file.id for file, _ in rows}:
        raise OphthaError(f"File {min(unknown_ids)} is not held in group {group_id}.")
    return group, [(file, instance) for file, instance in rows if not selected_ids or file.id in selected_ids]


def _identify_patient(
    home: Home, group: FileGroup, assignment: Assignment, date: datetime.date
) -> PatientRecord:
    """Return the peers' record. The user's statement replaces it only if the peers have none."""
    birth_date = f"{assignment.birth_date:%Y%m%d}" if assignment.birth_date else ""
    stated = PatientRecord(assignment.patient_id.strip(), assignment.patient_name.strip(), birth_date)
    stated = replace(stated, issuer=assignment.issuer.strip())
    _check_statement(home, stated, date)
    is_trusted = any(watch.trusted for watch in home.settings.watch if watch.directory == group.directory)
    records, explanation = [], "Neither the PACS nor the worklist has that patient ID"
    try:
        records = [] if is_trusted else find_records(home, stated.patient_id, date)
    except PeerUnavailableError as error:
        explanation = f"The patient ID cannot be confirmed ({error})"
    if not records:
        if stated.patient_name or is_trusted:
            return stated
        raise OphthaError(f"{explanation}. Check the ID; if it is correct, also specify the patient's name.")
    matches = [record for record in records if is_compatible(stated, record)]
    if patient := merge_records(matches):
        return patient
    fields = ((record.patient_name, record.birth_date, record.issuer) for record in records)
    choices = "; ".join(dict.fromkeys(", ".join(filter(None, values)) for values in fields))
    raise OphthaError(
        f"That ID belongs to: {choices}. Specify the name, birth date or issuer of one of them."
    )


def _check_statement(home: Home, stated: PatientRecord, date: datetime.date) -> None:
    if is_placeholder(stated.patient_id, home.settings.grouping.placeholder_patient_ids):
        raise OphthaError("The patient ID is empty or a placeholder. Specify the patient's own ID.")
    for name, text in {
        "patient ID": stated.patient_id,
        "name": stated.patient_name,
        "issuer": stated.issuer,
    }.items():
        if text and not is_valid_patient_id(text):
            raise OphthaError(
                f"The {name} must be at most {MAX_ID_LENGTH} printable characters, with no backslash."
            )
    if not datetime.date(1901, 1, 1) <= date <= datetime.date.today() + datetime.timedelta(days=1):
        raise OphthaError(f"The exam date {date} is in the future or before 1901.")


def _has_assigned_copy(session: Session, file: WatchedFile, excluded_ids: Collection[int]) -> bool:
    others = watched_files.list_same_content(session, file.content_digest) if file.content_digest else ()
    return any(
        (other.patient_id, other.date, other.eye) == (file.patient_id, file.date, file.eye)
        for other in others
        if other.id not in excluded_ids and not other.group_id
    )


def _remove_file(session: Session, file: WatchedFile, reason: str) -> None:
    if instance := watched_files.find_instance(session, file.image_id):
        remove_instance(session, instance, reason)


def _explain_hold(group: FileGroup, file: WatchedFile) -> str:
    if file.moved_image_id:
        return "the file was moved here from another patient, date or eye, under which it is filed"
    if group.state is not LookupState.CONFIRMED:
        return group.reason or "the patient ID is being confirmed"
    if not file.eye:
        return "the path states no eye, or both"
    if not watched_files.is_releasable(file):
        return "neither clearly a fundus photograph nor clearly a corneal confocal frame"
    return "the patient is confirmed, and the watcher will release the file"
