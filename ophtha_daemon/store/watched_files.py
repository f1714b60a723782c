"""Statements on watched directories, their files and the groups of held files."""

import datetime
import re
from collections.abc import Collection, Sequence
from typing import Any

from sqlalchemy import Row, Select, bindparam, delete, exists, func, select, update

from ophtha_daemon.models.findings import Modality
from ophtha_daemon.store.database import Session, get_current_time, is_among
from ophtha_daemon.store.tables import Analysis, Exam, Instance, InstanceState
from ophtha_daemon.store.watch_tables import (
    FileGroup,
    LookupState,
    WatchedDirectory,
    WatchedFile,
    has_held_files,
)

_MIN_EMBEDDED_ID_LENGTH = 5
"""A shorter ID within a name is more likely a frame number or a year."""
# In SQLite, the range selects the index on `group_id`, and `coalesce` prevents the use of another.
_IS_HELD = (WatchedFile.group_id > 0) & (func.coalesce(WatchedFile.image_id, 0) > 0)
_PURGED_VALUES = dict.fromkeys(("date", "eye", "modality", "group_id", "moved_image_id")) | {
    "path": "",
    "patient_id": "",
    "is_purged": True,
    "may_be_incomplete": False,
}

# Statements that run for every file are prebuilt: building takes longer than executing.
_BY_PATH = select(WatchedFile).where(WatchedFile.path_key == bindparam("key"))
_BY_CONTENT = select(WatchedFile).where(WatchedFile.content_digest == bindparam("digest"))
_GROUP_BY_KEY = select(FileGroup).where(FileGroup.key == bindparam("key"))


def get_directory(session: Session, directory: str) -> WatchedDirectory:
    """Return an unsaved row if `directory` was never scanned."""
    unscanned = WatchedDirectory(directory=directory, inode="", waiting_count=0, error="")
    return session.get(WatchedDirectory, directory) or unscanned


def save_directory(session: Session, row: WatchedDirectory) -> None:
    session.merge(row)


def add_file(session: Session, file: WatchedFile) -> None:
    session.add(file)


def add_purged_file(session: Session, file: WatchedFile) -> None:
    """Add only the digests of `file`, which has the content of a purged file."""
    release_path(session, file.path_key)
    for name, value in _PURGED_VALUES.items():
        setattr(file, name, value)
    session.add(file)


def release_path(session: Session, path_key: str | None) -> WatchedFile | None:
    """Take `path_key` from the row that has it, and return that row."""
    if previous := find_file(session, path_key):
        previous.path_key = None
        session.flush()
    return previous


def update_signature(session: Session, file_id: int, signature: str) -> None:
    session.execute(update(WatchedFile).filter_by(id=file_id).values(signature=signature))


def mark_removed(session: Session, image_id: int) -> None:
    """Make the file of a superseded instance neither held nor the original of a later copy."""
    rows = update(WatchedFile).filter_by(image_id=image_id)
    session.execute(rows.values(content_digest=None, group_id=None, moved_image_id=None))


def list_signatures(session: Session, directory: str) -> Sequence[Row[str | None, str]]:
    query = select(WatchedFile.path_key, WatchedFile.signature).filter_by(directory=directory)
    return session.execute(query).all()


def list_incomplete_keys(session: Session, since: datetime.datetime) -> Sequence[str | None]:
    query = select(WatchedFile.path_key).where(WatchedFile.may_be_incomplete, WatchedFile.created_at > since)
    return session.scalars(query).all()


def find_file(session: Session, path_key: str | None) -> WatchedFile | None:
    return session.scalar(_BY_PATH, {"key": path_key})


def list_files(session: Session, file_ids: Collection[int]) -> Sequence[WatchedFile]:
    query = select(WatchedFile).where(is_among(WatchedFile.id, file_ids))
    return session.scalars(query.order_by(WatchedFile.id)).all()


def list_same_content(session: Session, content_digest: str) -> Sequence[WatchedFile]:
    return session.scalars(_BY_CONTENT, {"digest": content_digest}).all()


def find_instance(session: Session, image_id: int | None) -> Instance | None:
    return session.get(Instance, image_id) if image_id else None


def list_sibling_modalities(session: Session, parent_key: str) -> set[Modality]:
    query = select(WatchedFile.modality).filter_by(parent_key=parent_key).distinct()
    return set(filter(None, session.scalars(query)))


def mark_siblings_confocal(session: Session, parent_key: str) -> None:
    """Set the modality of the subdirectory's files that were held although they have the confocal format."""
    rows = update(WatchedFile).filter_by(parent_key=parent_key, modality=None, has_confocal_format=True)
    session.execute(rows.values(modality=Modality.IVCM))


def find_group(session: Session, key: str) -> FileGroup | None:
    return session.scalar(_GROUP_BY_KEY, {"key": key})


def get_or_create_group(session: Session, key: str, file: WatchedFile) -> FileGroup:
    """Requires the `intake` lock."""
    if not (group := find_group(session, key)):
        group = FileGroup(key=key, directory=file.directory, patient_id=file.patient_id, date=file.date)
        group.state, group.reason, group.patient = LookupState.PENDING, "", {}
        group.created_at = get_current_time(session)
        session.add(group)
    return group


def find_group_by_id(session: Session, group_id: int) -> FileGroup | None:
    return session.get(FileGroup, group_id)


def list_unconfirmed_groups(
    session: Session, directory: str, since: datetime.datetime
) -> Sequence[FileGroup]:
    """Return the groups with held files to query for: all pending ones, and unmatched ones from `since`."""
    is_open = FileGroup.state.in_((LookupState.PENDING, LookupState.NO_MATCH))
    is_recent = (FileGroup.state == LookupState.PENDING) | (FileGroup.created_at > since)
    has_files = exists().where(WatchedFile.group_id == FileGroup.id)
    query = select(FileGroup).filter_by(directory=directory).where(is_open, is_recent, has_files)
    return session.scalars(query.order_by(FileGroup.id.desc())).all()


def list_releasable_groups(session: Session, directory: str) -> Sequence[FileGroup]:
    """Return the confirmed groups with a held file that `is_releasable`."""
    has_type = WatchedFile.modality.is_not(None) | WatchedFile.content_digest.is_(None)
    is_complete = has_type, WatchedFile.eye.is_not(None), func.coalesce(WatchedFile.moved_image_id, 0) == 0
    query = select(FileGroup).where(
        FileGroup.id.in_(select(WatchedFile.group_id).where(_IS_HELD, *is_complete))
    )
    groups = session.scalars(query.filter_by(directory=directory))
    return [group for group in groups if group.state is LookupState.CONFIRMED]


def is_releasable(file: WatchedFile) -> bool:
    """Return whether `file` needs no user once its patient is confirmed."""
    return bool(file.eye and (file.modality or not file.content_digest) and not file.moved_image_id)


def list_held_groups(session: Session, limit: int | None) -> Sequence[FileGroup]:
    query = select(FileGroup).where(FileGroup.id.in_(select(WatchedFile.group_id).where(_IS_HELD)))
    return session.scalars(query.order_by(FileGroup.id.desc()).limit(limit)).all()


def list_held_files(session: Session, group_ids: Collection[int]) -> Sequence[Row[WatchedFile, Instance]]:
    query = _select_with_instances().where(is_among(WatchedFile.group_id, group_ids))
    return session.execute(query.order_by(WatchedFile.id)).all()


def list_skipped_files(session: Session, limit: int | None) -> Sequence[Row[WatchedFile, Instance]]:
    """Return the latest files that are neither held nor in an exam."""
    is_skipped = Instance.state.in_((InstanceState.SKIPPED, InstanceState.SUPERSEDED))
    query = _select_with_instances().where(is_skipped, func.coalesce(WatchedFile.group_id, 0) == 0)
    return session.execute(query.order_by(WatchedFile.id.desc()).limit(limit)).all()


def count_held_files(session: Session) -> dict[str, int]:
    """Return the count by directory."""
    query = select(FileGroup.directory, func.count()).join_from(WatchedFile, FileGroup).where(_IS_HELD)
    return dict(session.execute(query.group_by(FileGroup.directory)).all())


def list_exams(session: Session, patient_ids: Collection[str], group_keys: Collection[str]) -> Sequence[Any]:
    """Return the ID, patient ID and date of the exams of `patient_ids`, and of the groups' held files."""
    group_ids = select(FileGroup.id).where(FileGroup.key.in_(group_keys))
    image_ids = select(WatchedFile.image_id).where(WatchedFile.group_id.in_(group_ids))
    is_held = Exam.id.in_(select(Instance.exam_id).where(Instance.id.in_(image_ids)))
    query = select(Exam.id, Exam.patient_id, Exam.date)
    return session.execute(query.where(Exam.patient_id.in_(patient_ids)).union(query.where(is_held))).all()


def is_unidentified(session: Session, exam_id: int) -> bool:
    return bool(session.scalar(select(has_held_files(Exam.id)).where(Exam.id == exam_id)))


def is_provisional_report(session: Session, report: Analysis) -> bool:
    """Return whether `report` predates the release of its files, which changed their study and maybe eye."""
    study_uids = {row.study_uid for row in report.objects}
    is_in_study = Instance.exam_id == report.revision.exam_id, Instance.study_uid.in_(study_uids)
    return bool(study_uids) and not session.scalar(select(exists().where(*is_in_study)))


def list_changed_exam_ids(session: Session, directory: str, since: datetime.datetime) -> Sequence[int]:
    """Return the open exams that changed after `since` and have a file from `directory`."""
    members = select(Instance.id).where(Instance.exam_id == Exam.id).correlate(Exam)
    has_file = exists().where(WatchedFile.image_id.in_(members), WatchedFile.directory == directory)
    return session.scalars(select(Exam.id).where(Exam.changed_at > since, has_file)).all()


def rekey_exam(session: Session, exam: Exam, instance: Instance, key: str | None) -> None:
    """Give an exam of held files the patient of `instance`, and `key` unless another exam has it."""
    if not key or session.scalar(select(exists().where(Exam.key == key))):
        key = f"{exam.task}|{instance.patient_key}|merged {exam.id}"  # A purge finds it by the patient key.
    exam.key = key
    exam.patient_id, exam.issuer, exam.date = instance.patient_id, instance.issuer, instance.date
    session.flush()


def purge_unidentified_files(session: Session, patient_id: str) -> set[str]:
    """Purge the rows of held and skipped files whose paths state `patient_id`, and its groups.

    Return the study UIDs of their instances, which have no patient ID and which the caller deletes.
    """
    in_path = (WatchedFile.patient_id == "") & WatchedFile.path.contains(patient_id, autoescape=True)
    query = select(WatchedFile, Instance).outerjoin(Instance, Instance.id == WatchedFile.image_id)
    query = query.where((WatchedFile.patient_id == patient_id) | in_path)
    rows = [
        (file, instance)
        for file, instance in session.execute(query.where(func.coalesce(Instance.patient_id, "") == ""))
        if file.patient_id or _has_patient_id(file.path, patient_id)
    ]
    _purge_files(session, is_among(WatchedFile.id, [file.id for file, _ in rows]))
    session.execute(delete(FileGroup).filter_by(patient_id=patient_id))
    return {instance.study_uid for _, instance in rows if instance and instance.study_uid}


def purge_instance_files(session: Session, instance_ids: Select[int]) -> None:
    _purge_files(session, WatchedFile.image_id.in_(instance_ids))


def _purge_files(session: Session, condition: Any) -> None:
    rows = update(WatchedFile).where(condition).execution_options(synchronize_session=False)
    session.execute(rows.values(_PURGED_VALUES))


def _has_patient_id(path: str, patient_id: str) -> bool:
    if len(patient_id) < _MIN_EMBEDDED_ID_LENGTH:
        return patient_id in path.split("/")[:-1]
    return bool(re.search(rf"(?<![^\W_]){re.escape(patient_id)}(?![^\W_])", path))


def _select_with_instances() -> Select[WatchedFile, Instance]:
    return select(WatchedFile, Instance).join(Instance, Instance.id == WatchedFile.image_id)
