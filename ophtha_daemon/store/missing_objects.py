"""Attribution of unread, held and partly received objects to exams.

The relation is derived on demand, so it does not depend on whether the object or the exam was stored first.
Callers that write hold the `intake` lock.
"""

import datetime
from collections.abc import Collection, Sequence
from typing import Any

from sqlalchemy import ColumnElement, Row, exists, select, union, update

from ophtha_daemon.core.results import MISSING_OBJECTS, MissingObject
from ophtha_daemon.store.database import Session, get_current_time, is_among
from ophtha_daemon.store.tables import Exam, HeldExam, Instance, InstanceState, Job, JobState

ATTRIBUTION_WINDOW = datetime.timedelta(seconds=60)
"""An object that names no patient counts against the exams that its sender added to within this time."""

_Member = Row[str, str, str, str, datetime.datetime]


def list_missing_objects(session: Session, exam: Exam) -> list[Any]:
    """Return the objects that count against `exam` now, as JSON for `Revision.missing_objects`."""
    if not (members := _list_members(session, exam)):
        return []
    is_near = _is_received_near([member.received_at for member in members])
    is_unread = Instance.unread_cause.is_not(None)
    is_missing = is_unread | (Instance.state == InstanceState.HELD)
    study_uids = {member.study_uid for member in members}
    candidate_ids = union(
        select(Instance.id).where(is_missing, Instance.study_uid.in_(study_uids)),
        select(Instance.id).where(is_missing, Instance.patient_id == exam.patient_id),
        select(Instance.id).where(is_unread, is_near),
    )
    candidates = select(Instance).where(Instance.id.in_(candidate_ids))
    missing_objects = {
        instance.sop_instance_uid or instance.id: MissingObject(
            instance.sop_instance_uid,
            instance.reason if instance.unread_cause else f"held: {instance.reason}",
            instance.modality or instance.unread_modality,
            instance.eye,  # type: ignore[arg-type]
            instance.series_uid or None,
            instance.frame_count,
        )
        for instance in session.scalars(candidates.order_by(Instance.sop_instance_uid, Instance.id))
        if _can_belong(instance, exam, members)
    }
    return MISSING_OBJECTS.dump_python(list(missing_objects.values()), mode="json")


def list_affected_exams(session: Session, instance: Instance) -> list[Exam]:
    """Return the exams that `instance`, which is in none, could be evidence for."""
    if instance.patient_key:
        is_same_patient = Instance.patient_id == (instance.patient_id or None)
        is_related = (Instance.study_uid == instance.study_uid) | is_same_patient
    else:
        is_related = Instance.file.is_not(None) & _is_received_near([instance.received_at])
    query = select(Exam).where(Exam.id.in_(select(Instance.exam_id).where(is_related))).order_by(Exam.id)
    exams = session.scalars(query).all()
    return [exam for exam in exams if _can_belong(instance, exam, _list_members(session, exam))]


def reopen_affected_exams(session: Session, instance: Instance) -> None:
    """Schedule a revision of each closed exam whose missing objects changed by a change to `instance`.

    An open exam is not modified, so that a sender that retries indefinitely cannot keep it open.
    """
    for exam in list_affected_exams(session, instance):
        session.refresh(exam, with_for_update=True)
        if exam.changed_at or not exam.revisions:
            continue
        is_held = select(exists().where(HeldExam.exam_id == exam.id))
        if instance.state is InstanceState.HELD and session.scalar(is_held):
            continue  # Nothing is reported for it until the hold is resolved.
        if list_missing_objects(session, exam) != exam.revisions[-1].missing_objects:
            exam.changed_at = get_current_time(session)


def reset_quiet_time(session: Session, exam_ids: Collection[int]) -> None:
    """Restart the quiet time of those exams that are open, or closed and not yet reported."""
    is_queued = exists().where(Job.exam_id == Exam.id, Job.state == JobState.QUEUED, Job.task.is_not(None))
    statement = update(Exam).where(is_among(Exam.id, exam_ids), Exam.changed_at.is_not(None) | is_queued)
    session.execute(statement.values(changed_at=get_current_time(session)))


def _is_received_near(times: list[datetime.datetime]) -> ColumnElement[bool]:
    return Instance.received_at.between(min(times) - ATTRIBUTION_WINDOW, max(times) + ATTRIBUTION_WINDOW)


def _list_members(session: Session, exam: Exam) -> Sequence[_Member]:
    columns = Instance.sop_instance_uid, Instance.study_uid, Instance.patient_key, Instance.calling_ae
    return session.execute(select(*columns, Instance.received_at).where(Instance.exam_id == exam.id)).all()


def _can_belong(instance: Instance, exam: Exam, members: Sequence[_Member]) -> bool:
    """Return whether the known attributes of `instance` are consistent with `exam` and its `members`."""
    modality = instance.modality or instance.unread_modality
    if modality and modality.task is not exam.task:
        return False
    if any(member.sop_instance_uid == instance.sop_instance_uid for member in members):
        return False
    is_near = any(
        member.calling_ae == instance.calling_ae
        and abs(member.received_at - instance.received_at) <= ATTRIBUTION_WINDOW
        for member in members
    )
    if not instance.patient_key:
        return is_near
    day_count = abs((instance.date - exam.date).days) if instance.date and exam.date else None
    if any(member.study_uid == instance.study_uid for member in members):
        # A study may span midnight. With a placeholder patient ID, it is one exam on any date.
        return day_count is None or day_count <= 1 or exam.key.endswith(instance.patient_key)
    # A header that ends before the study UID may also lack the issuer, which is part of `patient_key`.
    is_same_patient = any(member.patient_key == instance.patient_key for member in members) or (
        not instance.study_uid and instance.patient_id == exam.patient_id
    )
    return is_same_patient and (is_near if day_count is None else day_count == 0)
