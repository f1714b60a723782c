"""Statements on a patient's visits, and on the prior analyses that reports quoted.

Each query filters by one selective index. A condition that could select another index is applied in Python
or negated, because SQLite's planner has no statistics.
"""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from sqlalchemy import ColumnElement, Select, select, tuple_, update
from sqlalchemy.orm import aliased

from ophtha_daemon.core.results import EyeResult, Prior, deserialize_results, remove_measurements
from ophtha_daemon.core.sign_offs import SignOff
from ophtha_daemon.models.findings import Modality
from ophtha_daemon.store import outbox, tables
from ophtha_daemon.store.database import Session, get_current_time, is_among
from ophtha_daemon.store.patients import STUDY_KEY_PREFIX, get_patient_key
from ophtha_daemon.store.tables import AnalysedEye, Analysis, Exam, Identity, Instance, Mode, Revision
from ophtha_daemon.store.visit_tables import IdentityReplacement, PriorReference

_SECRET_NAME = "tracking"
_IS_LATEST_REPORT = AnalysedEye.is_latest, AnalysedEye.mode != Mode.SHADOW


def list_patient_exams(session: Session, exam_ids: Collection[int]) -> Sequence[Any]:
    """Return every exam with the patient ID of one of `exam_ids`, of any issuer, except for placeholders."""
    given = aliased(Exam)
    has_real_id = ~given.key.contains(f"|{STUDY_KEY_PREFIX}")
    patient_ids = select(given.patient_id).where(is_among(given.id, exam_ids), has_real_id)
    is_held = tables.is_on_hold(Exam.id).label("is_held")
    query = select(Exam.id, Exam.key, Exam.task, Exam.patient_id, Exam.date, is_held)
    return session.execute(query.where(Exam.patient_id.in_(patient_ids))).all()


def list_exam_identities(session: Session, exam_ids: Collection[int]) -> Sequence[Any]:
    """Return each distinct name and birth date among the instances of each exam."""
    query = select(Instance.exam_id, Instance.patient_name, Instance.birth_date).distinct()
    return session.execute(query.where(is_among(Instance.exam_id, exam_ids))).all()


def list_accepted_identities(session: Session, exam_ids: Collection[int]) -> Sequence[Identity]:
    patient_keys = select(Instance.patient_key).where(is_among(Instance.exam_id, exam_ids))
    return session.scalars(select(Identity).where(Identity.patient_key.in_(patient_keys))).all()


def list_latest_analyses(session: Session, exam_ids: Collection[int]) -> Sequence[Any]:
    """Return each exam's latest reported analysis, unless it failed or was withdrawn."""
    eyes = select(AnalysedEye.analysis_id).where(is_among(AnalysedEye.exam_id, exam_ids), *_IS_LATEST_REPORT)
    return _list_analyses(session, eyes)


def list_signed_analyses(session: Session, sign_offs: Mapping[int, SignOff]) -> Sequence[Any]:
    """Return the analysis that each signer saw. `sign_offs` is keyed by exam ID."""
    query = select(Analysis.id, Revision.exam_id, Revision.number).join(Revision).order_by(Revision.number)
    rows = session.execute(query.where(is_among(Revision.exam_id, sign_offs), Analysis.mode != Mode.SHADOW))
    ids = {row.exam_id: row.id for row in rows if row.number <= sign_offs[row.exam_id].revision}
    return _list_analyses(session, list(ids.values()))


def _list_analyses(session: Session, analysis_ids: Select[int] | list[int]) -> Sequence[Any]:
    thresholds = tables.ThresholdSet.values.label("thresholds")
    query = select(Analysis.id, Analysis.bundle_id, Analysis.results, Revision.exam_id, thresholds)
    query = query.join_from(Analysis, Revision).join(Analysis.threshold_set)
    return session.execute(query.where(Analysis.id.in_(analysis_ids))).all()


def get_photograph_devices(session: Session, exam_ids: Collection[int]) -> dict[tuple[int | None, str], str]:
    """Return the device of each photograph, by exam ID and SOP Instance UID."""
    query = select(Instance.exam_id, Instance.sop_instance_uid, Instance.device)
    query = query.where(is_among(Instance.exam_id, exam_ids), Instance.modality == Modality.FUNDUS)
    return {(exam_id, uid): device for exam_id, uid, device in session.execute(query)}


def add_references(
    session: Session, analysis: Analysis, results: Sequence[EyeResult], priors: Sequence[Sequence[Prior]]
) -> None:
    """Record that `analysis` quoted `priors`, which is parallel to `results`."""
    session.add_all(
        PriorReference(
            analysis_id=analysis.id,
            eye=result.eye,
            prior_analysis_id=prior.analysis_id,
            is_changed=prior.is_changed,
        )
        for result, eye_priors in zip(results, priors, strict=True)
        for prior in eye_priors
    )


def list_references(session: Session, analysis_id: int) -> Sequence[Any]:
    """Return what the report of `analysis_id` quoted, with each prior's `exam_id` and revision `number`."""
    columns = PriorReference.eye, PriorReference.prior_analysis_id, Revision.exam_id, Revision.number
    query = select(*columns, PriorReference.is_changed, PriorReference.is_withdrawn)
    query = query.join_from(PriorReference, Analysis, Analysis.id == PriorReference.prior_analysis_id)
    query = query.join(Revision).where(PriorReference.analysis_id == analysis_id)
    return session.execute(query.order_by(PriorReference.eye.desc(), Revision.exam_id)).all()


def withdraw_analyses(session: Session, exam: Exam, instance_id: int) -> None:
    """Withdraw the analyses of a locked `exam` that used `instance_id`, and reopen the exams that quote them.

    The caller holds the `intake` lock.
    """
    analyses = (
        revision.reported_analysis for revision in exam.revisions if instance_id in revision.image_ids
    )
    if not (analysis_ids := [analysis.id for analysis in analyses if analysis]):
        return
    eyes = update(AnalysedEye).where(AnalysedEye.analysis_id.in_(analysis_ids), AnalysedEye.is_latest)
    session.execute(eyes.values(is_latest=False))
    _withdraw_references(session, PriorReference.prior_analysis_id.in_(analysis_ids))


def withdraw_measurements(session: Session, exam: Exam, sop_instance_uids: Collection[str]) -> None:
    """Reopen the exams that quote a measurement of a locked `exam` from one of `sop_instance_uids`.

    The caller holds the `intake` lock.
    """
    quoted = [
        (analysis.id, result.eye)
        for analysis in filter(None, (revision.reported_analysis for revision in exam.revisions))
        for result in deserialize_results(analysis.results)
        if remove_measurements(result, sop_instance_uids).finding.measurements[:1]
        != result.finding.measurements[:1]
    ]
    if quoted:
        _withdraw_references(
            session, tuple_(PriorReference.prior_analysis_id, PriorReference.eye).in_(quoted)
        )


def _withdraw_references(session: Session, is_quoted: ColumnElement[bool]) -> None:
    references = (
        update(PriorReference).where(is_quoted, ~PriorReference.is_withdrawn).values(is_withdrawn=True)
    )
    if not (quoting_ids := session.scalars(references.returning(PriorReference.analysis_id)).all()):
        return
    latest = select(AnalysedEye.exam_id).where(
        AnalysedEye.analysis_id.in_(quoting_ids), AnalysedEye.is_latest
    )
    exam_ids = sorted(set(session.scalars(latest)))
    for exam_id in exam_ids:
        session.get_one(Exam, exam_id, with_for_update=True).changed_at = get_current_time(session)
    outbox.withdraw_reports(session, exam_ids)


def reopen_finished_exam(session: Session, exam_id: int) -> None:
    """Schedule a revision, unless one is pending or retention has removed the exam's files."""
    exam = session.get_one(Exam, exam_id, with_for_update=True)
    removed = select(Instance.id).where(Instance.exam_id == exam_id, Instance.file.is_(None))
    if not exam.changed_at and exam.revisions[-1].reported_analysis and not session.scalar(removed.limit(1)):
        exam.changed_at = get_current_time(session)


def record_identity_replacement(session: Session, patient_key: str) -> None:
    count = _count_identity_replacements(session, patient_key) + 1
    session.merge(IdentityReplacement(patient_key=patient_key, replacement_count=count))


def get_tracking_secret(session: Session) -> tables.Secret:
    return session.get_one(tables.Secret, _SECRET_NAME)


def get_tracking_name(session: Session, exam: Exam) -> str:
    """Return a name for the patient of `exam` that changes when a user replaces the patient's identity."""
    patient_key = get_patient_key(exam.key)
    return f"{patient_key}|{_count_identity_replacements(session, patient_key)}"


def _count_identity_replacements(session: Session, patient_key: str) -> int:
    return row.replacement_count if (row := session.get(IdentityReplacement, patient_key)) else 0
