"""Statements that create, lock and select exams."""

import datetime
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from sqlalchemy import ColumnElement, bindparam, exists, select
from sqlalchemy.orm import aliased

from ophtha_daemon.core.names import build_name_key
from ophtha_daemon.store import instances, registry, visits
from ophtha_daemon.store.database import Session, get_current_time
from ophtha_daemon.store.home import Home
from ophtha_daemon.store.tables import Analysis, Exam, Instance, InstanceState, Job, JobState, Mode, Revision

_EXAM_BY_KEY = select(Exam).where(Exam.key == bindparam("key")).with_for_update()


@dataclass(frozen=True)
class Selection:
    """A filter for exams and their instances. Every field that is set must match."""

    study: str | None = None
    patient: str | None = None
    since: datetime.date | None = None
    failed: bool = False
    model: str | None = None
    exam: int | None = None

    @property
    def is_explicit(self) -> bool:
        """Only an explicit selection overrides `backlog.daily_limit`."""
        return bool(self.study or self.patient or self.exam)


def find_and_lock_exam(session: Session, exam_id: int) -> Exam | None:
    return session.get(Exam, exam_id, with_for_update=True)


def lock_exam(session: Session, exam_id: int | None) -> Exam:
    return session.get_one(Exam, exam_id, with_for_update=True)


def lock_or_create_exam(session: Session, key: str, instance: Instance) -> Exam:
    if exam := session.scalar(_EXAM_BY_KEY, {"key": key}):
        return exam
    assert instance.modality
    exam = Exam(key=key, task=instance.modality.task, patient_id=instance.patient_id, issuer=instance.issuer)
    exam.date, exam.name_key = instance.date, build_name_key(instance.patient_name)
    session.add(exam)
    session.flush()
    return exam


def mark_superseded(session: Session, instance: Instance, reason: str) -> None:
    """Remove `instance` from its exam, if any, and schedule a revision. The file is retained."""
    if instance.exam_id:
        exam = lock_exam(session, instance.exam_id)
        exam.changed_at = get_current_time(session)
        visits.withdraw_analyses(session, exam, instance.id)
    instance.state, instance.exam_id, instance.reason = InstanceState.SUPERSEDED, None, reason


def set_exam_date(session: Session, exam_id: int, date: datetime.date) -> None:
    """Move an exam and its instances to `date`, unless the patient has an exam of that task on `date`."""
    exam = lock_exam(session, exam_id)
    key = f"{exam.key.rpartition('|')[0]}|{date}"
    if session.scalar(select(Exam.id).where(Exam.key == key)) is None:
        exam.key, exam.date = key, date
        for instance in instances.list_exam_instances(session, exam_id):
            instance.date = date
        session.flush()


def list_selected_exams(session: Session, selection: Selection) -> Sequence[Exam]:
    query = select(Exam).where(Exam.id.in_(select(Instance.exam_id).where(*_build_conditions(selection))))
    if selection.failed:
        query = query.where(Exam.id.in_(select(Job.exam_id).where(Job.state == JobState.FAILED)))
    if selection.model is not None:
        later, bundle = aliased(Revision), registry.get_bundle(session, selection.model)
        is_latest = ~exists().where(later.exam_id == Revision.exam_id, later.number > Revision.number)
        is_reported = Analysis.bundle_id == bundle.id, Analysis.mode == Mode.ACTIVE, is_latest
        query = query.where(Exam.id.in_(select(Revision.exam_id).join(Analysis).where(*is_reported)))
    if not selection.is_explicit:
        query = query.where(~exists().where(Job.exam_id == Exam.id, Job.state == JobState.UNRELEASED))
    return session.scalars(query.order_by(Exam.id)).all()


def iter_selected_instances(
    session: Session, selection: Selection, state: InstanceState, instance_id: int | None = None
) -> Iterator[Instance]:
    """Yield the instances in `state` that have a file and match `selection` and, if set, `instance_id`."""
    conditions = Instance.file.is_not(None), Instance.state == state, *_build_conditions(selection)
    if instance_id:
        return iter(session.scalars(select(Instance).where(*conditions, Instance.id == instance_id)).all())
    return iter(session.scalars(select(Instance).where(*conditions).execution_options(yield_per=500)))


def copy_required_models(source: Session, target: Session, target_home: Home) -> None:
    """Activate in `target` the active bundles of `source`, only for tasks that have an exam in `target`.

    The secret is copied too, so that reports from both have the same Tracking UIDs.
    """
    target.merge(visits.get_tracking_secret(source))
    for task in target.scalars(select(Exam.task).distinct()).all():
        if bundle := registry.get_active_bundle(source, task):
            target.merge(bundle)
            target.flush()
            target.merge(registry.get_current_thresholds(source, bundle))
            registry.activate_bundle(target, target_home, bundle)


def _build_conditions(selection: Selection) -> list[ColumnElement[bool]]:
    columns = Instance.study_uid, Instance.patient_id, Instance.exam_id
    pairs = zip(columns, (selection.study, selection.patient, selection.exam), strict=True)
    conditions = [column == value for column, value in pairs if value is not None]
    return [*conditions, Instance.date >= selection.since] if selection.since else conditions
