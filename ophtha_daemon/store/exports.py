"""Queries for exporting results and the audit trail, and the secret that keys export pseudonyms."""

import datetime
import secrets
from collections.abc import Iterable, Sequence
from typing import Any

from sqlalchemy import func, select

from ophtha_daemon.models.findings import Task
from ophtha_daemon.store import tables
from ophtha_daemon.store.database import Database, Session, acquire_lock, is_among
from ophtha_daemon.store.tables import AnalysedEye, Analysis, Event, Exam, Revision, ThresholdSet

_SECRET_NAME = "pseudonyms"


def ensure_secret(database: Database) -> None:
    """Create the secret if it is absent. It is in the database so that backups and all machines share it."""
    with database.begin_write() as session:
        acquire_lock(session, "registry")
        if not get_secret(session):
            session.add(tables.Secret(name=_SECRET_NAME, value=secrets.token_hex(32)))


def get_secret(session: Session) -> bytes | None:
    return secret.value.encode() if (secret := session.get(tables.Secret, _SECRET_NAME)) else None


def list_exams(
    session: Session, task: Task | None, since: datetime.date | None, until: datetime.date | None
) -> Sequence[Any]:
    """Return (ID, patient ID, issuer, date, task) for the matching exams, in ID order."""
    conditions = [Exam.task == task] if task else []
    conditions += [Exam.date >= since] if since else []
    conditions += [Exam.date <= until] if until else []
    query = select(Exam.id, Exam.patient_id, Exam.issuer, Exam.date, Exam.task)
    return session.execute(query.where(*conditions).order_by(Exam.id)).all()


def load_latest_reports(
    session: Session, exam_ids: Iterable[int]
) -> tuple[dict[tuple[int, str], float | None], Sequence[Any]]:
    """Return the probabilities by exam ID and eye key, and one row for each exam's latest active analysis."""
    latest = select(func.max(Analysis.id)).join(Revision).group_by(Revision.exam_id)
    latest = latest.where(Analysis.mode == tables.Mode.ACTIVE, is_among(Revision.exam_id, exam_ids))
    eyes = select(AnalysedEye.exam_id, AnalysedEye.eye_key, AnalysedEye.probability)
    eyes = eyes.where(AnalysedEye.analysis_id.in_(latest), AnalysedEye.is_latest)
    probabilities = {(exam_id, eye_key): value for exam_id, eye_key, value in session.execute(eyes)}
    reports = select(Revision.exam_id, Revision.number, ThresholdSet.version).select_from(Analysis)
    reports = reports.add_columns(Analysis.bundle_id, Analysis.created_at, Analysis.failure, Analysis.results)
    reports = reports.join(Revision).outerjoin(ThresholdSet, ThresholdSet.id == Analysis.threshold_set_id)
    return probabilities, session.execute(reports.where(Analysis.id.in_(latest))).all()


def has_patient(session: Session, patient_id: str) -> bool:
    return bool(session.scalar(select(Exam.id).filter_by(patient_id=patient_id).limit(1)))


def is_exam_recorded(session: Session, exam_id: int) -> bool:
    """Whether the exam exists, or was purged and has audit events."""
    return bool(session.get(Exam, exam_id) or session.scalar(select(Event.id).filter_by(exam_id=exam_id)))


def list_events(
    session: Session,
    action: str,
    exam_id: int | None,
    patient_id: str | None,
    since: datetime.datetime | None,
    limit: int | None,
) -> Sequence[Event]:
    """Return the latest `limit` matching events, oldest first. `action` is matched as a substring."""
    query = select(Event).where(Event.action.icontains(action, autoescape=True))
    if exam_id:
        query = query.where(Event.exam_id == exam_id)
    if patient_id is not None:
        query = query.where(Event.exam_id.in_(select(Exam.id).filter_by(patient_id=patient_id)))
    if since:
        query = query.where(Event.created_at >= max(since, datetime.datetime(1971, 1, 1)).astimezone())
    return session.scalars(query.order_by(Event.id.desc()).limit(limit)).all()[::-1]
