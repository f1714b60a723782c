"""Decides which exams are visits of one patient, and loads their reported results."""

import datetime
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from ophtha_daemon.core.results import EyeResult, deserialize_results
from ophtha_daemon.core.sign_offs import SignOff
from ophtha_daemon.intake.identity import find_identity, is_same_patient
from ophtha_daemon.models.findings import Finding
from ophtha_daemon.store import registry, visits
from ophtha_daemon.store.database import Session
from ophtha_daemon.store.patients import STUDY_KEY_PREFIX, get_patient_key
from ophtha_daemon.store.sign_off_queries import group_current_sign_offs


@dataclass(frozen=True)
class Visit:
    """The results of one analysis of an exam."""

    exam_id: int
    analysis_id: int | None
    """None until the analysis is stored."""
    bundle_id: int
    thresholds: Mapping[str, float]
    results: Sequence[EyeResult]
    sign_off: SignOff | None = None
    """Set only on a previous visit, whose `results` then have the signed outcomes."""


class PatientHistory:
    """The visits of the patients of `exam_ids`. The query count does not depend on the number of exams.

    It is valid only while `session` is open.
    """

    def __init__(self, session: Session, exam_ids: Collection[int]) -> None:
        self._session = session
        exams = visits.list_patient_exams(session, exam_ids)
        # An ID that was declared a placeholder after its first exams has both kinds of key.
        placeholders = {row.patient_id for row in exams if STUDY_KEY_PREFIX in row.key}
        exams = [row for row in exams if row.patient_id not in placeholders]
        self.former_identity_exam_ids = _find_former_identity_exams(session, exams)
        """Exams whose name or birth date a user has replaced. They may be another person's."""
        exams = [row for row in exams if row.id not in self.former_identity_exam_ids]
        self.identified_exam_ids = {row.id for row in exams}
        self.dates: dict[int, datetime.date] = {row.id: row.date for row in exams if row.date}
        groups = defaultdict(list)
        for exam in sorted((row for row in exams if row.date), key=lambda row: row.date, reverse=True):
            if not exam.is_held:
                groups[exam.task, get_patient_key(exam.key)].append(exam.id)
        self._groups = {exam_id: group for group in groups.values() if group[1:] for exam_id in group}

    def find_visit(self, exam_id: int) -> Visit | None:
        """Return the exam's latest valid analysis. None also if the patient has no other visit."""
        return self._visits.get(exam_id)

    def list_previous_visits(self, exam_id: int) -> list[Visit]:
        """Return the visits for the same task before `exam_id`, newest first, with their signed outcomes."""
        if not (group := self._groups.get(exam_id)):
            return []
        return list(filter(None, map(self._quoted_visits.get, group[group.index(exam_id) + 1 :])))

    def get_latest_exam_id(self, exam_id: int) -> int:
        """Return the latest exam after `exam_id` that has a valid analysis, or else `exam_id`."""
        group = self._groups.get(exam_id, [exam_id])
        return next(filter(self.find_visit, group[: group.index(exam_id)]), exam_id)

    def get_device(self, exam_id: int, result: EyeResult) -> str:
        """Return the device of the photograph that the eye's measurements come from, or an empty string."""
        source = result.sources[result.finding.measurements[0].image_index][0]
        return self._devices.get((exam_id, source.sop_instance_uid), "")

    @cached_property
    def _visits(self) -> dict[int, Visit]:
        return _build_visits(visits.list_latest_analyses(self._session, self._groups) if self._groups else ())

    @cached_property
    def _quoted_visits(self) -> dict[int, Visit]:
        """A signed conclusion is quoted even if its analysis failed or its model was rolled back."""
        withdrawn_ids = registry.list_withdrawn_bundle_ids(self._session)
        quoted = {key: visit for key, visit in self._visits.items() if visit.bundle_id not in withdrawn_ids}
        current = group_current_sign_offs(self._session, self._groups)
        sign_offs = {exam_id: items[0] for exam_id, items in current.items() if items}
        if without_result := {key: item for key, item in sign_offs.items() if key not in quoted}:
            analysed = _build_visits(visits.list_signed_analyses(self._session, without_result))
            quoted |= {key: replace(visit, results=[]) for key, visit in analysed.items()}
        return quoted | {key: _apply_sign_off(quoted[key], item) for key, item in sign_offs.items()}

    @cached_property
    def _devices(self) -> dict[tuple[int | None, str], str]:
        return visits.get_photograph_devices(self._session, self._groups)


def _build_visits(rows: Sequence[Any]) -> dict[int, Visit]:
    return {
        row.exam_id: Visit(
            row.exam_id, row.id, row.bundle_id, row.thresholds, deserialize_results(row.results)
        )
        for row in rows
    }


def _apply_sign_off(visit: Visit, sign_off: SignOff) -> Visit:
    """Replace the model's finding for each signed eye, except its measurements and applicable flags."""
    results = {result.eye_key: result for result in visit.results}
    for eye in sign_off.eyes:
        result = results.get(eye.eye_key) or EyeResult(eye.eye, Finding(eye.outcome), ())
        flagged = () if eye.outcome.is_healthy else result.finding.flagged
        finding = Finding(eye.outcome, flagged=flagged, measurements=result.finding.measurements)
        results[eye.eye_key] = replace(result, finding=finding)
    return replace(visit, results=list(results.values()), sign_off=sign_off)


def _find_former_identity_exams(session: Session, exams: Sequence[Any]) -> set[int]:
    """Return the exams with an identity that is no longer accepted, or too incomplete to differ from one."""
    exam_ids_by_patient = defaultdict(list)
    for exam in exams:
        exam_ids_by_patient[get_patient_key(exam.key)].append(exam.id)
    patient_keys = {exam_id: key for key, ids in exam_ids_by_patient.items() if ids[1:] for exam_id in ids}
    if not patient_keys:
        return set()
    accepted, former = defaultdict(list), defaultdict(list)
    for identity in visits.list_accepted_identities(session, patient_keys):
        accepted[identity.patient_key].append(identity)
    rows = [(patient_keys[row.exam_id], row) for row in visits.list_exam_identities(session, patient_keys)]
    for key, row in rows:
        if not find_identity(accepted[key], row):
            former[key].append(row)
    return {row.exam_id for key, row in rows if any(is_same_patient(other, row) for other in former[key])}
