"""Statements on holds and held exams. Callers that write hold the `intake` lock."""

from collections.abc import Sequence

from sqlalchemy import ColumnElement, Date, bindparam, delete, func, select

from ophtha_daemon.models.errors import OphthaError
from ophtha_daemon.store import queue
from ophtha_daemon.store.database import Session, acquire_lock, get_current_time, list_column_values
from ophtha_daemon.store.tables import Conflict, Exam, HeldExam, Hold, Instance, InstanceState

_IS_SAME_STUDY = Instance.study_uid == bindparam("study_uid")
_IS_SAME_DATE = Instance.date.is_not_distinct_from(bindparam("date", type_=Date))
_IS_SAME_PATIENT = (Hold.conflict == Conflict.PATIENT) & (Instance.patient_key == bindparam("key"))
_IS_RELATED = _IS_SAME_STUDY | (_IS_SAME_PATIENT & _IS_SAME_DATE)
_IS_OPEN = Instance.state == InstanceState.HELD, Hold.conflict != Conflict.IMAGE
_OPEN_HOLD_IDS = select(Hold.id).join(Instance).where(*_IS_OPEN, _IS_RELATED).distinct()


def add_to_hold(session: Session, instance: Instance, conflict: Conflict, key: str, exam_key: str) -> Hold:
    """Return the open hold with `key`, created if necessary, and add the exams that `conflict` affects."""
    if not (hold := session.scalar(select(Hold).where(Hold.open_key == key))):
        session.add(hold := Hold(conflict=conflict, open_key=key, created_at=get_current_time(session)))
        session.flush()
    is_related = Instance.sop_instance_uid == instance.sop_instance_uid
    if conflict is not Conflict.IMAGE:
        is_related |= Instance.study_uid == instance.study_uid
    is_affected: ColumnElement[bool] = Exam.id.in_(select(Instance.exam_id).where(is_related))
    if conflict is Conflict.PATIENT:
        is_affected |= Exam.key == exam_key
    query = select(Exam.id).where(is_affected)
    _add_exams(session, hold.id, session.scalars(query.order_by(Exam.id).with_for_update()).all())
    return hold


def extend_holds(session: Session, exam: Exam, instance: Instance) -> None:
    """Add `exam` to the open holds on the study of `instance`, or on its patient and date."""
    parameters = {"key": instance.patient_key, "date": instance.date, "study_uid": instance.study_uid}
    for hold_id in list_column_values(session, _OPEN_HOLD_IDS, parameters):
        _add_exams(session, hold_id, [exam.id])


def lock_hold(session: Session, hold_id: int) -> Hold:
    """Acquire the `intake` lock and lock the hold's exams. Workers also lock an exam before its jobs."""
    acquire_lock(session, "intake")
    if not (hold := session.get(Hold, hold_id)):
        raise OphthaError(f"There is no hold {hold_id}. `ophtha exams holds` lists them.")
    exam_ids = select(HeldExam.exam_id).where(HeldExam.hold_id == hold.id)
    session.execute(select(Exam.id).where(Exam.id.in_(exam_ids)).order_by(Exam.id).with_for_update())
    return hold


def close_hold(session: Session, hold: Hold) -> None:
    hold.open_key, hold.resolved_at = None, get_current_time(session)
    statement = delete(HeldExam).where(HeldExam.hold_id == hold.id).returning(HeldExam.exam_id)
    queue.update_held_flags(session, session.scalars(statement).all())


def list_open_holds(session: Session, limit: int | None) -> Sequence[Hold]:
    query = select(Hold).where(Hold.open_key.is_not(None)).order_by(Hold.id)
    return session.scalars(query.limit(limit)).all()


def list_reopenable_holds(session: Session, limit: int) -> list[tuple[Hold, Instance, int]]:
    """Return (hold, its first superseded instance, their count), most recently resolved first."""
    superseded = (
        select(Instance.hold_id, func.min(Instance.id).label("first_id"), func.count().label("image_count"))
        .where(Instance.state == InstanceState.SUPERSEDED)
        .group_by(Instance.hold_id)
        .subquery()
    )
    query = (
        select(Hold, Instance, superseded.c.image_count)
        .join_from(Hold, superseded, superseded.c.hold_id == Hold.id)
        .join(Instance, Instance.id == superseded.c.first_id)
        .order_by(Hold.resolved_at.desc().nulls_last(), Hold.id.desc())
    )
    return list(session.execute(query.limit(limit)))


def list_hold_instances(session: Session, hold: Hold, state: InstanceState) -> Sequence[Instance]:
    query = select(Instance).where(Instance.hold_id == hold.id, Instance.state == state)
    return session.scalars(query.order_by(Instance.id)).all()


def list_held_exam_ids(session: Session, hold: Hold) -> Sequence[int]:
    return session.scalars(select(HeldExam.exam_id).where(HeldExam.hold_id == hold.id)).all()


def list_held_exam_instances(session: Session, hold: Hold) -> Sequence[Instance]:
    exam_ids = select(HeldExam.exam_id).where(HeldExam.hold_id == hold.id)
    return session.scalars(select(Instance).where(Instance.exam_id.in_(exam_ids)).order_by(Instance.id)).all()


def _add_exams(session: Session, hold_id: int, exam_ids: Sequence[int]) -> None:
    for exam_id in exam_ids:
        session.merge(HeldExam(exam_id=exam_id, hold_id=hold_id))
    queue.update_held_flags(session, exam_ids)
