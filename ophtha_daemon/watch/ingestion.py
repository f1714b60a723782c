"""The path of one file, from its copy in the spool to its `Instance` and `WatchedFile` rows."""

import os
import posixpath
from functools import partial
from pathlib import Path
from typing import Any

from pydicom import Dataset

from ophtha_daemon.core.watch_settings import WATCH_AE_TITLE, WatchSettings
from ophtha_daemon.dicom.header import is_dicom, try_read_header
from ophtha_daemon.dicom.parsing import read_through_pixel_data
from ophtha_daemon.dicom.partial_header import parse_partial_header
from ophtha_daemon.dicom.pixels import run_isolated
from ophtha_daemon.intake.classification import classify_unread, create_instance
from ophtha_daemon.intake.grouping import assign_to_exam
from ophtha_daemon.intake.identity import build_study_key
from ophtha_daemon.intake.receipt import receive_file, record_unstored_instance
from ophtha_daemon.intake.routing import describe_size_limit
from ophtha_daemon.models.errors import OphthaError, UnreadableImageError
from ophtha_daemon.models.findings import Modality
from ophtha_daemon.models.reasons import Reason, ReasonCode
from ophtha_daemon.store import image_outbox, watched_files
from ophtha_daemon.store.capacity import is_disk_tight
from ophtha_daemon.store.database import Session, acquire_lock, get_current_time
from ophtha_daemon.store.home import Home
from ophtha_daemon.store.tables import Instance, InstanceState, UnreadCause
from ophtha_daemon.store.watch_tables import FileGroup, LookupState, WatchedFile
from ophtha_daemon.watch import plain_files, wrapping
from ophtha_daemon.watch.confirmation import PatientConfirmer
from ophtha_daemon.watch.file_index import FileIndex, Relation
from ophtha_daemon.watch.path_parsing import PathFields, parse_frame_position, parse_path
from ophtha_daemon.watch.patient_lookup import PatientRecord
from ophtha_daemon.watch.release import build_unread_instance, release_confirmed_files, remove_instance
from ophtha_daemon.watch.scanning import FileCopy, to_display_path

_UNSUPPORTED = Reason(ReasonCode.NOT_DICOM, "not a complete DICOM, JPEG, PNG, BMP, TIFF or AVI file")
_COPY = Reason(ReasonCode.SUPERSEDED, "a copy of a file that was received before")
_REPLACED = Reason(ReasonCode.SUPERSEDED, "replaced by a later version of its file")
_HELD = Reason(ReasonCode.UNASSIGNED, "a file from a watched directory; see `ophtha watch list`")
_UNDEFINED_LENGTH = 0xFFFFFFFF


class IncompleteFileError(Exception):
    """The file may still be being written."""


class FileIngester:
    def __init__(
        self, home: Home, watch: WatchSettings, index: FileIndex, confirmer: PatientConfirmer
    ) -> None:
        self._home, self._watch, self._index, self._confirmer = home, watch, index, confirmer
        self._groups: dict[str, FileGroup] = {}
        self._sibling_modalities: dict[str, set[Modality]] = {}

    def start_batch(self) -> None:
        self._groups.clear()
        self._sibling_modalities.clear()

    def ingest_file(self, path: str, signature: str, copy: FileCopy, *, is_stalled: bool) -> WatchedFile:
        """Commit and return the file's row. Raise `IncompleteFileError` to wait, unless it `is_stalled`."""
        path_key = self._index.compute_key(path)
        with self._home.database.begin_read() as session:
            previous, current_time = watched_files.find_file(session, path_key), get_current_time(session)
        if copy.error_message:
            if not is_stalled:  # Windows denies access to a file that is open for writing.
                raise IncompleteFileError
            if previous:
                return previous
            signature = ""  # So that every restart tries again.
        if previous and previous.file_digest == copy.digest:
            if previous.signature != signature:
                with self._home.database.begin_write() as session:
                    watched_files.update_signature(session, previous.id, signature)
            return previous
        file = WatchedFile(directory=self._watch.directory, path=to_display_path(path), path_key=path_key)
        file.parent_key, file.signature = self._index.compute_key(posixpath.dirname(path)), signature
        file.file_digest, file.created_at = copy.digest, current_time
        file.may_be_incomplete = False
        self._index.set_fields(file, fields := parse_path(self._watch.pattern, file.path))
        file.modality = self._get_declared_modality(fields)
        if copy.may_be_preallocated or not copy.path.stat().st_size:
            _mark_incomplete(file, is_stalled)
        if copy.error_message:
            self._skip_file(file, Reason(ReasonCode.UNREADABLE, copy.error_message))
        elif is_dicom(copy.path):
            self._ingest_dicom(file, copy, previous, is_stalled)
        else:
            self._ingest_plain_file(file, copy, previous, is_stalled)
        return file

    def apply_settings_to_held_files(self) -> None:
        """Parse the paths of held files again, since the pattern or the modality may have been corrected."""
        with self._home.database.begin_read() as session:
            group_ids = [group.id for group in watched_files.list_held_groups(session, None)]
            files = [file for file, _ in watched_files.list_held_files(session, group_ids)]
        for file in files:
            fields = parse_path(self._watch.pattern, file.path)
            modality = file.modality or self._get_declared_modality(fields)
            has_changed = PathFields(file.patient_id, file.date, file.eye) != PathFields(
                fields.patient_id, fields.date, fields.eye
            )
            if file.directory == self._watch.directory and (has_changed or modality != file.modality):
                self._index.set_fields(file, fields)
                file.modality = modality
                self._update_original(file.id, file)

    def _ingest_dicom(
        self, file: WatchedFile, copy: FileCopy, previous: WatchedFile | None, is_stalled: bool
    ) -> None:
        """The header identifies the patient, and a repeated UID is resolved as for C-STORE."""
        self._index.set_fields(file, PathFields())
        header, file.modality = parse_partial_header(copy.path), None
        if copy.is_over_limit:
            instance = create_instance(WATCH_AE_TITLE, reason=describe_size_limit(self._home.settings.limits))
            classify_unread(instance, header, self._home.settings, UnreadCause.OVER_LIMIT)
            record_unstored_instance(self._home, instance, before_commit=partial(self._save_file, file))
            return
        if _has_complete_pixel_data(copy.path):
            file.content_digest = copy.digest
            if self._resolve_known_content(file):
                return
        else:
            _mark_incomplete(file, is_stalled)
        if previous and previous.may_be_incomplete:
            with self._home.database.begin_write() as session:
                acquire_lock(session, "intake")
                old = watched_files.find_instance(session, previous.image_id)
                if old and old.sop_instance_uid in (header.uid, "") and not previous.group_id:
                    remove_instance(session, old, _REPLACED)
        receive_file(self._home, copy.path, WATCH_AE_TITLE, before_commit=partial(self._save_file, file))

    def _ingest_plain_file(
        self, file: WatchedFile, copy: FileCopy, previous: WatchedFile | None, is_stalled: bool
    ) -> None:
        if not file.path.lower().endswith(plain_files.SUFFIXES):
            if plain_files.has_image_prefix(copy.path) and not is_stalled:
                raise IncompleteFileError  # A temporary name lacks the frame number, and will be replaced.
            if file.may_be_incomplete or not plain_files.has_image_prefix(copy.path):
                self._skip_file(file, _UNSUPPORTED)
                return
        limits, sibling_modalities = self._home.settings.limits, self._list_sibling_modalities(file)
        try:
            if copy.is_over_limit:
                raise UnreadableImageError(describe_size_limit(limits))
            arguments = copy.path, file.modality, Modality.IVCM in sibling_modalities, limits
            converted = run_isolated(partial(plain_files.convert_file, *arguments))
        except UnreadableImageError as error:
            if error.reason.code is not ReasonCode.OVER_LIMIT:
                _mark_incomplete(file, is_stalled)
            if (previous and previous.content_digest) or not file.path.lower().endswith(plain_files.SUFFIXES):
                self._skip_file(file, error.reason)  # It is missing from no exam.
            else:
                if not file.modality and len(sibling_modalities) == 1:
                    (file.modality,) = sibling_modalities
                self._wrap_file(file, Dataset(), copy.path, error.reason)
            return
        file.content_digest, file.modality = converted.content_digest, converted.modality
        file.has_confocal_format = converted.has_confocal_format
        if not self._resolve_known_content(file):
            self._wrap_file(file, converted.dataset, copy.path)

    def _resolve_known_content(self, file: WatchedFile) -> bool:
        """Return True if `file` is recorded without a new image."""
        with self._home.database.begin_read() as session:
            relation, original = self._index.find_relation(session, file)
        if original and relation is Relation.MOVED:
            file.moved_image_id = original.image_id
        elif original:
            self._update_original(original.id, file)
        elif relation is Relation.COPIED:
            self._skip_file(file, _COPY)
        elif relation is Relation.PURGED:
            with self._home.database.begin_write() as session:
                watched_files.add_purged_file(session, file)
        return relation not in (Relation.NEW, Relation.MOVED)

    def _update_original(self, file_id: int, file: WatchedFile) -> None:
        """Give a stored row the path of `file` and, if it is held, the fields that this path states."""
        with self._home.database.begin_read() as session:
            is_held = any(row.group_id for row in watched_files.list_files(session, [file_id]))
        group = self._get_group(file) if is_held and file.patient_id else None
        with self._home.database.begin_write() as session:
            acquire_lock(session, "intake")
            (row,) = watched_files.list_files(session, [file_id])
            if row.is_purged:
                raise IncompleteFileError
            if (previous := watched_files.release_path(session, file.path_key)) and previous is not row:
                self._remove_if_unreadable(session, previous)
            copied = ["path", "path_key", "parent_key", "signature", "file_digest", "may_be_incomplete"]
            if group and row.group_id:
                row.group_id, row.modality = group.id, file.modality or row.modality
                copied += ["patient_id", "date", "eye", "origin_key"]
            elif row.group_id:
                row.modality = row.modality or file.modality
            for name in copied:
                setattr(row, name, getattr(file, name))

    def _wrap_file(self, file: WatchedFile, dataset: Dataset, path: Path, unread_reason: str = "") -> None:
        """Receive `dataset` under the confirmed patient, or else hold it under a provisional one."""
        group = self._get_group(file)
        origin = (file.patient_id, file.date, file.eye) if file.patient_id else (group.key,)
        frame_number = parse_frame_position(file.path).frame_number
        uid = wrapping.derive_uid("image", file.content_digest or file.file_digest, frame_number, *origin)
        is_analysed = True
        if group.state is LookupState.CONFIRMED and watched_files.is_releasable(file):
            patient = wrapping.add_study_uid(PatientRecord(**group.patient), file.directory, file.date)
        else:
            is_analysed = file.modality is Modality.IVCM and not file.moved_image_id
            if not is_analysed and is_disk_tight(self._home):
                raise OphthaError("the spool's disk is too full to hold files")
            file.group_id = group.id
            patient = wrapping.build_provisional_patient(file, group.key if is_analysed else uid)
        wrapping.set_attributes(dataset, file, patient, uid, self._watch.device)
        save_file = partial(self._save_plain_file, file, not is_analysed and not unread_reason)
        if unread_reason:
            instance = build_unread_instance(
                self._home, dataset, file, create_instance(WATCH_AE_TITLE, uid, unread_reason)
            )
            record_unstored_instance(self._home, instance, before_commit=save_file)
        else:
            dataset.save_as(path, enforce_file_format=True)
            skip_reason = "" if is_analysed else _HELD
            receive_file(self._home, path, WATCH_AE_TITLE, skip_reason=skip_reason, before_commit=save_file)
        if file.modality:
            self._sibling_modalities[file.parent_key].add(file.modality)

    def _skip_file(self, file: WatchedFile, reason: str) -> None:
        file.content_digest = file.modality = None
        uid = wrapping.derive_uid("skipped", file.path_key, file.file_digest)
        instance = create_instance(WATCH_AE_TITLE, uid, reason)
        instance.study_uid, instance.patient_key = uid, build_study_key(uid)  # By which a purge deletes it.
        record_unstored_instance(self._home, instance, before_commit=partial(self._save_file, file))

    def _save_plain_file(
        self, file: WatchedFile, is_held: bool, session: Session, instance: Instance
    ) -> None:
        previous = watched_files.find_file(session, file.path_key)
        # An assigned or held file's path does not state its patient, so it may be reused for another.
        if previous and file.patient_id and not previous.is_purged:
            was_stated = (previous.patient_id, previous.date) == (file.patient_id, file.date)
            old = watched_files.find_instance(session, previous.image_id)
            if was_stated and old and old is not instance and old.state is not InstanceState.SUPERSEDED:
                remove_instance(session, old, _REPLACED)
        if is_held:
            instance.state, instance.reason = InstanceState.HELD, _HELD
        elif instance.state is InstanceState.SUPERSEDED and instance.modality:  # An earlier version is back.
            assign_to_exam(session, instance)
        if file.modality is Modality.IVCM and file.modality not in self._sibling_modalities[file.parent_key]:
            watched_files.mark_siblings_confocal(session, file.parent_key)
        self._save_file(file, session, instance)

    def _save_file(self, file: WatchedFile, session: Session, instance: Instance) -> None:
        previous = watched_files.release_path(session, file.path_key)
        if previous and previous.image_id != instance.id and not instance.patient_id:
            self._remove_if_unreadable(session, previous)
        file.image_id, file.patient_id = instance.id, file.patient_id or instance.patient_id
        watched_files.add_file(session, file)
        if instance.file and file.content_digest:
            image_outbox.enqueue_image(session, self._home.settings, instance)

    def _remove_if_unreadable(self, session: Session, previous: WatchedFile) -> None:
        instance = watched_files.find_instance(session, previous.image_id)
        if instance and not previous.content_digest and instance.state is not InstanceState.SUPERSEDED:
            remove_instance(session, instance, _REPLACED)

    def _get_group(self, file: WatchedFile) -> FileGroup:
        """Return the group as it was first seen in this batch, with its releasable files released."""
        key = self._index.compute_group_key(file.path, PathFields(file.patient_id, file.date), file.modality)
        if group := self._groups.get(key):
            return group
        with self._home.database.begin_write() as session:
            acquire_lock(session, "intake")
            group = watched_files.get_or_create_group(session, key, file)
        if group.state is LookupState.PENDING:
            self._confirmer.run_first_query(group)
            with self._home.database.begin_read() as session:
                group = watched_files.find_group(session, key) or group
        if group.state is LookupState.CONFIRMED:  # First, so that their exam becomes the patient's.
            release_confirmed_files(self._home, group)
        return self._groups.setdefault(key, group)

    def _get_declared_modality(self, fields: PathFields) -> Modality | None:
        return fields.modality or (Modality(self._watch.modality) if self._watch.modality else None)

    def _list_sibling_modalities(self, file: WatchedFile) -> set[Modality]:
        if file.parent_key not in self._sibling_modalities:
            with self._home.database.begin_read() as session:
                modalities = watched_files.list_sibling_modalities(session, file.parent_key)
            self._sibling_modalities[file.parent_key] = modalities
        return self._sibling_modalities[file.parent_key]


def _mark_incomplete(file: WatchedFile, is_stalled: bool) -> None:
    if not is_stalled:
        raise IncompleteFileError
    file.may_be_incomplete = True


def _has_complete_pixel_data(path: Path) -> bool:
    if not ((header := try_read_header(path)) and header.has_pixels):
        return False
    with path.open("rb") as file:
        try:
            dataset = read_through_pixel_data(file, defer_size=1024)
            element: Any = dataset.get_item("PixelData", keep_deferred=True)
            if element.length == _UNDEFINED_LENGTH:
                return True  # pydicom omits the element if its delimiter is missing.
            if header.dataset.file_meta.TransferSyntaxUID.is_deflated:
                return True  # A truncated stream cannot be inflated.
            return bool(element.value_tell + element.length <= os.fstat(file.fileno()).st_size)
        except Exception:  # pydicom raises many types on a corrupt stream.
            return False
