"""A device that slowly copies BMP files into a watched directory, and the check of its images."""

import datetime
import io
import random
import time
from collections import defaultdict, deque
from pathlib import Path

import numpy as np
from PIL import Image
from sqlalchemy import select

from benchmarks.trials.archive import ImageArchive, compute_digest
from benchmarks.trials.deployment import TrialResult, make_frames
from ophtha_daemon.store.database import Session
from ophtha_daemon.store.record_tables import MESSAGE_TYPES
from ophtha_daemon.store.tables import Analysis, Exam, Instance, ReportObject, Revision

_STABLE_SECONDS = 0.1
_MAX_PAUSE_SECONDS = 1.5
"""Longer than the watcher's poll interval plus `_STABLE_SECONDS`, so that it reads some truncated files."""


class ExportingDevice:
    def __init__(self, directory: Path, archive: ImageArchive, in_flight: int) -> None:
        directory.mkdir()
        self._directory, self._archive, self._in_flight = directory.absolute(), archive, in_flight
        self._rng, self._date = random.Random(0), datetime.date.today()
        self._late_patient_ids: deque[str] = deque()
        self.settings = {"directory": str(self._directory), "stable_seconds": _STABLE_SECONDS}
        self.pixel_digests: dict[str, list[str]] = defaultdict(list)
        """Of each file, by patient ID."""
        self.late_file_count = 0

    def request_late_file(self, patient_id: str) -> None:
        self._late_patient_ids.append(patient_id)

    def export_next_files(self) -> None:
        """Copy a requested late file or, if fewer than `in_flight` exams are unreported, a new exam."""
        if self._late_patient_ids:
            self._copy_frames(self._late_patient_ids.popleft(), 1)
            self.late_file_count += 1
        elif len(self.pixel_digests.keys() - self._archive.cited.keys()) < self._in_flight:
            self._copy_frames(f"WATCH-{len(self.pixel_digests) + 1}", 3)

    def _copy_frames(self, patient_id: str, frame_count: int) -> None:
        """Write each file in two parts, with a random pause between them."""
        exam_directory = self._directory / f"{patient_id}/{self._date}/OD"
        exam_directory.mkdir(parents=True, exist_ok=True)
        for frame in make_frames()[:frame_count]:
            pixels, buffer = np.roll(frame, self._count_files()), io.BytesIO()  # Unique in the trial.
            Image.fromarray(pixels).save(buffer, "BMP")
            self.pixel_digests[patient_id].append(compute_digest(pixels.tobytes()))
            content = buffer.getvalue()
            offset = self._rng.randrange(len(content))
            with (exam_directory / f"frame{len(self.pixel_digests[patient_id])}.bmp").open("wb", 0) as file:
                file.write(content[:offset])
                time.sleep(self._rng.random() ** 2 * _MAX_PAUSE_SECONDS)
                file.write(content[offset:])

    def _count_files(self) -> int:
        return sum(map(len, self.pixel_digests.values()))

    def get_image_uids(self) -> dict[str, set[str]]:
        return {patient_id: set(images) for patient_id, images in self._archive.pixel_digests.copy().items()}

    def are_files_archived(self) -> bool:
        return sum(map(len, self.get_image_uids().values())) >= self._count_files()

    def check_images(self, session: Session) -> TrialResult:
        """Assert that the archive stored one image with each file's pixels, before its reports."""
        expected = {patient_id: sorted(digests) for patient_id, digests in self.pixel_digests.items()}
        actual = {key: sorted(images.values()) for key, images in self._archive.pixel_digests.items()}
        assert actual == expected, "the archived images differ from the files"
        uids = dict(session.execute(select(Instance.id, Instance.sop_instance_uid)).all())
        reports = select(ReportObject.sop_instance_uid, Revision.image_ids).select_from(ReportObject)
        reports = reports.join(Analysis).join(Revision).join(Exam).where(Exam.patient_id.in_(expected))
        indexes = self._archive.arrival_indexes
        for uid, image_ids in session.execute(reports.where(ReportObject.report_type.not_in(MESSAGE_TYPES))):
            last_index = max(indexes[uids[image_id]] for image_id in image_ids)
            assert last_index < indexes[uid], f"report {uid} was stored before one of its images"
        return {
            "watched exams": len(expected),
            "watched files": self._count_files(),
            "files added after a sign-off": self.late_file_count,
            "images sent again under the same UID": self._archive.image_store_count - self._count_files(),
        }
