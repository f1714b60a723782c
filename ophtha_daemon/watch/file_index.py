"""Recognition of a file that was ingested before, under the same path or another."""

import datetime
import hmac
import os
import posixpath
from collections.abc import Callable
from enum import Enum, auto

from ophtha_daemon.core.watch_settings import WatchSettings
from ophtha_daemon.models.findings import Modality
from ophtha_daemon.store import visits, watched_files
from ophtha_daemon.store.database import Session
from ophtha_daemon.store.home import Home
from ophtha_daemon.store.watch_tables import WatchedFile
from ophtha_daemon.watch.path_parsing import PathFields, parse_frame_position, parse_path


class Relation(Enum):
    """How a file relates to the known files with the same content."""

    NEW = auto()
    PURGED = auto()
    RENAMED = auto()
    """The original is gone, and either is still held or has the same patient, date and eye."""
    COPIED = auto()
    MOVED = auto()
    """The original is gone, and is filed under another patient, date or eye."""


class FileIndex:
    """`is_present` tells whether the latest scan listed a path with a signature."""

    def __init__(self, home: Home, watch: WatchSettings, is_present: Callable[[str, str], bool]) -> None:
        self._watch, self._is_present = watch, is_present
        with home.database.begin_read() as session:
            self._secret = visits.get_tracking_secret(session).value.encode()

    def compute_key(self, *parts: str) -> str:
        """Return a digest of `parts` within the directory. It is stored after the patient is purged."""
        return hmac.digest(self._secret, os.fsencode("\0".join((self._watch.directory, *parts))), "sha256")[
            :16
        ].hex()

    def compute_group_key(self, path: str, fields: PathFields, modality: Modality | None) -> str:
        """Without a patient ID, frames of two series or days may be two patients', so are never fused."""
        if fields.patient_id:
            return self.compute_key("visit", fields.patient_id, str(fields.date))
        name = (
            parse_frame_position(path).series_name if modality is Modality.IVCM else posixpath.dirname(path)
        )
        return self.compute_key("unmatched", name, str(datetime.date.today()))

    def set_fields(self, file: WatchedFile, fields: PathFields) -> None:
        file.patient_id, file.date, file.eye = fields.patient_id, fields.date, fields.eye
        file.origin_key = fields.patient_id and self._compute_patient_key(fields.patient_id)

    def find_relation(self, session: Session, file: WatchedFile) -> tuple[Relation, WatchedFile | None]:
        """Return the relation of the unsaved `file`, and the original if it is `RENAMED` or `MOVED`."""
        assert file.content_digest
        rows = watched_files.list_same_content(session, file.content_digest)
        for row in rows:
            if row.is_purged and (
                row.origin_key == file.origin_key or not (row.origin_key and file.origin_key)
            ):
                return Relation.PURGED, None
        position = parse_frame_position(file.path)
        # Of several identical frames, the original is the one with the same number.
        rows = sorted(
            (row for row in rows if not row.is_purged),
            key=lambda row: (
                not row.group_id,
                parse_frame_position(row.path).frame_number != position.frame_number,
            ),
        )
        absent = [
            row
            for row in rows
            if row.directory == file.directory and not self._is_present(row.path, row.signature)
        ]
        matches = [row for row in rows if self._has_same_fields(row, file)]
        if original := next((row for row in absent if row in matches or row.group_id), None):
            return Relation.RENAMED, original
        if matches:
            others = [parse_frame_position(row.path) for row in matches]
            in_series = {other.frame_number for other in others if other.series_name == position.series_name}
            is_repeated_frame = file.modality is Modality.IVCM or file.has_confocal_format
            if is_repeated_frame and in_series and position.frame_number not in in_series:
                return Relation.NEW, None
            return Relation.COPIED, None
        return (Relation.MOVED, absent[0]) if absent else (Relation.NEW, None)

    def _has_same_fields(self, original: WatchedFile, file: WatchedFile) -> bool:
        """Return whether `file` states nothing that differs from the path or the assignment of `original`."""
        return any(
            not file.patient_id
            or (
                (other.patient_id, other.date) == (file.patient_id, file.date)
                and file.eye in (None, other.eye)
            )
            for other in (original, parse_path(self._watch.pattern, original.path))
        )

    def _compute_patient_key(self, patient_id: str) -> str:
        return hmac.digest(self._secret, f"origin {patient_id}".encode(), "sha256")[:16].hex()
