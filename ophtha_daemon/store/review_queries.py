"""Bulk queries that match reviews with instances, training patients and model outcomes."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

from sqlalchemy import select

from ophtha_daemon.models.findings import Outcome, Task
from ophtha_daemon.store import tables
from ophtha_daemon.store.database import Session, is_among
from ophtha_daemon.store.eye_results import get_eye_key
from ophtha_daemon.store.tables import AnalysedEye, Exam, Instance, RegisteredBundle, Review, ShadowJob

EyeOutcomes = dict[tuple[int, str], Outcome]
"""By exam ID and eye key."""


def group_reviews(session: Session, exam_ids: Iterable[int]) -> defaultdict[int, list[Review]]:
    """Return the reviews of `exam_ids` by exam ID, oldest first, including superseded and invalid ones."""
    groups = defaultdict(list)
    reviews = session.scalars(select(Review).where(is_among(Review.exam_id, exam_ids)))
    for review in sorted(reviews, key=lambda review: review.id):
        groups[review.exam_id].append(review)
    return groups


def list_reviewed_exam_ids(session: Session, task: Task, *, only_sampled: bool) -> Sequence[int]:
    reviewed = select(Review.exam_id).where(*[Review.is_sampled] * only_sampled)
    return session.scalars(
        select(Exam.id).where(Exam.task == task, Exam.id.in_(reviewed)).order_by(Exam.id)
    ).all()


def group_instances_by_eye(
    session: Session, exam_ids: Iterable[int]
) -> defaultdict[int, dict[str, list[Any]]]:
    """Return the ID, device and patient columns of the instances of `exam_ids`, by exam ID, then eye key."""
    query = select(Instance.id, Instance.exam_id, Instance.eye, Instance.series_uid, Instance.device)
    query = query.add_columns(Instance.patient_key, Instance.patient_id, Instance.issuer, Instance.study_uid)
    query = query.add_columns(Instance.contradicted_eye)
    groups = defaultdict[int, dict[str, list[Any]]](dict)
    for row in session.execute(query.where(is_among(Instance.exam_id, exam_ids))):
        eye_key = get_eye_key(row.eye, row.series_uid, row.contradicted_eye)
        groups[row.exam_id].setdefault(eye_key, []).append(row)
    return groups


def list_held_exam_ids(session: Session) -> set[int]:
    return set(session.scalars(select(tables.HeldExam.exam_id)))


def list_shadow_queue_exam_ids(session: Session, task: Task) -> set[int]:
    return set(session.scalars(select(tables.Revision.exam_id).join(ShadowJob).where(ShadowJob.task == task)))


def list_training_patients(session: Session, bundle: RegisteredBundle) -> Iterable[str]:
    return session.scalars(select(tables.TrainingPatient.patient).filter_by(bundle_id=bundle.id)).all()


def list_exam_patients(session: Session, task: Task) -> Iterable[tuple[int, str]]:
    return session.connection().execute(select(Exam.id, Exam.patient_id).where(Exam.task == task)).all()


def get_latest_outcomes(
    session: Session, bundle: RegisteredBundle, *, only_sampled: bool = False
) -> EyeOutcomes:
    """Return the latest outcome of `bundle` for each eye, in active or shadow mode."""
    eyes = select(AnalysedEye.exam_id, AnalysedEye.eye_key, AnalysedEye.outcome).order_by(AnalysedEye.id)
    eyes = eyes.where(AnalysedEye.bundle_id == bundle.id, AnalysedEye.is_latest)
    if only_sampled:
        eyes = eyes.where(AnalysedEye.exam_id.in_(select(Review.exam_id).where(Review.is_sampled)))
    return {(exam_id, eye_key): outcome for exam_id, eye_key, outcome in session.connection().execute(eyes)}
