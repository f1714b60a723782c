"""Queries that select exams for the labelling queue."""

import datetime
from collections.abc import Collection

from sqlalchemy import BigInteger, ColumnElement, and_, cast, exists, func, select

from ophtha_daemon.core.settings import Settings
from ophtha_daemon.models.findings import Task
from ophtha_daemon.store.database import Session, get_current_time
from ophtha_daemon.store.registry import get_active_bundle
from ophtha_daemon.store.tables import AnalysedEye, Exam, HeldExam, Instance, Mode, Review
from ophtha_daemon.store.tables import WorklistPriority as Priority

_SAMPLE_FRACTION = 0.1
_HASH_MULTIPLIER = 2_654_435_761
"""Fibonacci hashing of exam IDs, which does not correlate with any periodic clinic schedule."""
_UNSCORED_UNCERTAINTY = 0.5
"""Ranks an unscored exam after every indeterminate eye and before every definite one."""
_UNSCORED_PRIORITIES = (Priority.UNREPORTED, Priority.INDETERMINATE, Priority.KERATITIS_NOT_EXCLUDED)


def list_candidate_ids(
    session: Session, settings: Settings, task: Task | None, limit: int, excluded_ids: Collection[int]
) -> tuple[list[int], list[int]]:
    """Return the newest exams due in the random sample, and the most uncertain of the other exams.

    The sample includes exams reviewed from the worklist, and the second list includes no sampled exam.
    Otherwise the sample would lack exactly the exams that the model flagged.
    """
    # After the retention period only reviewed exams have files, and those are not a random selection.
    retention = datetime.timedelta(days=min(settings.storage.retention_days, 36_500))
    is_due = and_(
        cast(Exam.id, BigInteger) * _HASH_MULTIPLIER % 2**32 < round(_SAMPLE_FRACTION * 2**32),
        exists().where(
            Instance.exam_id == Exam.id, Instance.received_at > get_current_time(session) - retention
        ),
        ~exists().where(Review.exam_id == Exam.id, Review.is_sampled),
    )
    is_ready = and_(_is_ready(task), Exam.id.not_in(excluded_ids))
    sample = session.scalars(select(Exam.id).where(is_due, is_ready).order_by(Exam.id.desc()).limit(limit))
    return list(sample), _rank_by_uncertainty(session, and_(~Exam.is_labelled, ~is_due, is_ready), limit)


def count_reviewed(session: Session) -> int:
    return session.scalar(select(func.count()).where(Exam.is_labelled)) or 0


def count_unreviewed(session: Session, task: Task | None = None) -> int:
    """Count the exams that have no review and are ready for one."""
    return session.scalar(select(func.count(Exam.id)).where(~Exam.is_labelled, _is_ready(task))) or 0


def _is_ready(task: Task | None) -> ColumnElement[bool]:
    """Match the exams of `task` that are closed, are not on hold, and have files in the spool."""
    return and_(
        Exam.changed_at.is_(None),
        Exam.id.not_in(select(HeldExam.exam_id)),
        exists().where(Instance.exam_id == Exam.id, Instance.file.is_not(None)),
        *([Exam.task == task] if task else []),
    )


def _rank_by_uncertainty(session: Session, is_eligible: ColumnElement[bool], limit: int) -> list[int]:
    """Order exam IDs by the highest uncertainty of the active or the shadow model about any of their eyes."""
    if not session.scalar(select(Exam.id).where(is_eligible).order_by(Exam.id.desc()).limit(1)):
        return []  # Avoids scanning every eye.
    model_filters = [AnalysedEye.mode == Mode.ACTIVE]
    if shadow_ids := [model.id for task in Task if (model := get_active_bundle(session, task, Mode.SHADOW))]:
        model_filters.append(and_(AnalysedEye.mode == Mode.SHADOW, AnalysedEye.bundle_id.in_(shadow_ids)))
    eyes = select(AnalysedEye.uncertainty, Exam.id).join(Exam).where(is_eligible)
    eyes = eyes.order_by(AnalysedEye.uncertainty.desc(), AnalysedEye.id.desc()).limit(2 * limit)
    unscored = select(Exam.id).where(is_eligible).order_by(Exam.id).limit(limit)
    ranked: list[tuple[float, int]] = []
    for model_filter in model_filters:
        ranked += session.execute(eyes.where(model_filter, AnalysedEye.is_latest)).all()
        is_scored = exists().where(AnalysedEye.exam_id == Exam.id, AnalysedEye.is_latest, model_filter)
        unscored = unscored.where(~is_scored)
    # Each condition uses an index. A review of some images can raise an unscored exam's priority.
    conditions = Exam.worklist_priority.in_(_UNSCORED_PRIORITIES), Exam.id.in_(select(Review.exam_id))
    unscored_ids = sorted({row for item in conditions for row in session.scalars(unscored.where(item))})
    ranked += [(_UNSCORED_UNCERTAINTY, exam_id) for exam_id in unscored_ids]
    return list(dict.fromkeys(exam_id for _, exam_id in sorted(ranked, key=lambda pair: -pair[0])))[:limit]
