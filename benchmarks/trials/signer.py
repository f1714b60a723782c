"""Signing reported exams during a trial, and the check of the signed SRs."""

import random

from sqlalchemy import select

from benchmarks.trials.archive import ImageArchive
from benchmarks.trials.deployment import TrialResult
from benchmarks.trials.exporting_device import ExportingDevice
from ophtha_daemon.store.database import Session
from ophtha_daemon.store.sign_offs import StaleSignOffError
from ophtha_daemon.store.tables import Analysis, Exam, ReportObject, Revision
from tests.support.harness import DaemonHarness
from tests.support.signing import sign_exam

_CANDIDATE_COUNT = 6
"""Choosing among so few of the latest exams signs some twice, which amends the sign-off."""


class Signer:
    def __init__(self, harness: DaemonHarness, archive: ImageArchive, device: ExportingDevice) -> None:
        self._harness, self._archive, self._device = harness, archive, device
        self._rng = random.Random(0)
        self.signed_revisions: set[tuple[int, int]] = set()
        """The exam ID and revision number of each sign-off."""

    def sign_next_exam(self) -> None:
        """Add one sign-off per two reported exams. The first is on a watched exam.

        A watched exam then gets another file, so that a preliminary result follows the signed one.
        """
        patient_ids = list(self._archive.cited)
        if not self.signed_revisions:
            patient_ids = [key for key in patient_ids if key in self._device.pixel_digests]
        if len(patient_ids) <= 2 * len(self.signed_revisions):
            return
        patient_id = self._rng.choice(patient_ids[-_CANDIDATE_COUNT:])
        with self._harness.home.database.begin_read() as session:
            exam_id = session.scalars(select(Exam.id).filter_by(patient_id=patient_id)).one()
        try:
            sign_off = sign_exam(self._harness, exam_id, R="negative")
        except StaleSignOffError:  # The exam has an image that is not analysed yet.
            return
        self.signed_revisions.add((exam_id, sign_off.revision))
        if patient_id in self._device.pixel_digests:
            self._device.request_late_file(patient_id)

    def check_reports(self, session: Session) -> TrialResult:
        """Assert that each signed revision, and no other, has one VERIFIED SR in the archive."""
        reports = select(Revision.exam_id, Revision.number, ReportObject.sop_instance_uid)
        reports = reports.select_from(ReportObject).join(Analysis).join(Revision)
        rows = session.execute(reports.where(ReportObject.report_type == "SR"))
        verified = sorted(
            (exam_id, number) for exam_id, number, uid in rows if uid in self._archive.verified_uids
        )
        assert verified == sorted(self.signed_revisions), "the VERIFIED SRs differ from the sign-offs"
        return {"sign-offs": len(verified), "signed exams": len(dict(verified))}
