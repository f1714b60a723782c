"""Queries for drift detection."""

import datetime
from collections.abc import Iterable
from typing import Any

from sqlalchemy import ColumnElement, case, func, select
from sqlalchemy.orm import Session

from ophtha_daemon.models.findings import Outcome
from ophtha_daemon.store.database import get_current_time, record_event
from ophtha_daemon.store.tables import AnalysedEye, DriftBaseline, Exam, EyeDevice, Instance


def iter_exam_signals(session: Session, bundle_id: int) -> Iterable[Any]:
    """Yield (device, modality, exam ID, date, receipt time, analysis time, distance, *flags).

    There is one row per exam and device. The flags are 1 if any eye is ungradable, indeterminate or positive.
    """

    def build_any(condition: ColumnElement[bool]) -> ColumnElement[int]:
        return func.max(case((condition, 1), else_=0))

    # An eye can be graded from its volume, which would hide a camera whose photographs are all rejected.
    is_rejected = (EyeDevice.rejected == EyeDevice.image_count) & EyeDevice.distance.is_not(None)
    first_receipt = (
        select(func.min(Instance.received_at)).where(Instance.exam_id == Exam.id).scalar_subquery()
    )
    analysed_at = func.max(AnalysedEye.created_at)
    return session.connection().execute(
        select(EyeDevice.device, EyeDevice.modality, Exam.id, Exam.date)
        .add_columns(
            func.coalesce(first_receipt, analysed_at),
            analysed_at,
            func.avg(EyeDevice.distance),
            build_any((AnalysedEye.outcome == Outcome.UNGRADABLE) | is_rejected),
            build_any(AnalysedEye.outcome == Outcome.INDETERMINATE),
            build_any(AnalysedEye.outcome.in_([outcome for outcome in Outcome if outcome.is_diseased])),
        )
        .select_from(AnalysedEye)
        .join(EyeDevice)
        .join(Exam, Exam.id == AnalysedEye.exam_id)
        .where(AnalysedEye.bundle_id == bundle_id, AnalysedEye.is_latest)
        .group_by(Exam.id, EyeDevice.device, EyeDevice.modality)
    )


def get_baseline_time(session: Session, key: str) -> datetime.datetime | None:
    return session.scalar(select(DriftBaseline.accepted_at).filter_by(key=key))


def reset_baseline(session: Session, key: str, author: str, **details: Any) -> None:
    session.merge(DriftBaseline(key=key, accepted_at=get_current_time(session)))
    record_event(session, "accept drift", details, author=author)
