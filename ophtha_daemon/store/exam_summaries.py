"""Queries for listings of exams, and of instances that belong to no exam."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from sqlalchemy import Row, exists, func, select
from sqlalchemy.orm import Session, aliased, selectinload

from ophtha_daemon.store import model_loads, tables
from ophtha_daemon.store.database import get_current_time, is_among
from ophtha_daemon.store.tables import Analysis, Delivery, Exam, Instance, InstanceState, Job, Revision
from ophtha_daemon.store.watch_tables import has_held_files


@dataclass(frozen=True)
class ExamFilter:
    """A field that is None does not restrict. `limit` keeps the most recent rows."""

    patient_id: str | None = None
    study_uid: str | None = None
    limit: int | None = None


@dataclass(frozen=True)
class ExamSummary:
    exam: Exam
    state: str
    image_count: int
    analysis: Analysis | None
    """The reported analysis of the latest revision, never of a previous one."""


def list_exams(session: Session, exam_filter: ExamFilter) -> list[ExamSummary]:
    """Return the matching exams, oldest first."""
    query = select(Exam).order_by(Exam.id.desc()).limit(exam_filter.limit)
    if exam_filter.patient_id is not None:
        query = query.where(Exam.patient_id == exam_filter.patient_id)
    if exam_filter.study_uid is not None:
        query = query.where(Exam.id.in_(select(Instance.exam_id).filter_by(study_uid=exam_filter.study_uid)))
    exams = session.scalars(query.options(selectinload(Exam.revisions).selectinload(Revision.analyses)))
    return summarise_exams(session, exams.all()[::-1])


def summarise_exams(session: Session, exams: Sequence[Exam]) -> list[ExamSummary]:
    exam_ids = [exam.id for exam in exams]
    query = select(Instance.exam_id, func.count()).where(is_among(Instance.exam_id, exam_ids))
    counts = dict(session.execute(query.group_by(Instance.exam_id)).all())
    states, summaries = get_exam_states(session, exam_ids), []
    for exam in exams:
        analysis = exam.revisions[-1].reported_analysis if exam.revisions and exam.id in counts else None
        if analysis and exam.changed_at:
            current_ids = session.scalars(select(Instance.id).filter_by(exam_id=exam.id))
            if not set(current_ids).issuperset(analysis.revision.image_ids):
                analysis = None  # The removed instances may belong to another patient.
        state = states.get(exam.id, "withdrawn")
        summaries.append(ExamSummary(exam, state, counts.get(exam.id, 0), analysis))
    return summaries


def get_exam_states(session: Session, exam_ids: Collection[int]) -> dict[int, str]:
    """Return the processing state of each exam, from "receiving" to "delivered"."""
    later = aliased(Revision)
    is_replaced = exists().where(later.exam_id == Revision.exam_id, later.number > Revision.number)
    latest_jobs = select(Job).join(Revision).where(is_among(Job.exam_id, exam_ids), ~is_replaced)
    jobs = {job.exam_id: job for job in session.scalars(latest_jobs)}
    active_tasks = model_loads.list_serving_tasks(session)
    current_time, deliveries = get_current_time(session), defaultdict(set)
    delivery_states = select(Delivery.exam_id, Delivery.state).where(is_among(Delivery.exam_id, exam_ids))
    for exam_id, state in session.execute(delivery_states):
        deliveries[exam_id].add(state)

    def get_state(exam: Row) -> str:
        if exam.is_held:
            return "held"
        if not exam.has_images:
            return "withdrawn"
        if exam.has_held_files:
            return "unidentified"
        if exam.changed_at:
            return "receiving"
        if (job := jobs.get(exam.id)) and job.state is not tables.JobState.QUEUED:
            return job.state.value
        if job:
            is_running = job.lease and job.available_at > current_time
            return "analysing" if is_running else "queued" if job.task in (None, *active_tasks) else "waiting"
        if tables.DeliveryState.PENDING in deliveries[exam.id]:
            return "delivering"
        return "delivered" if tables.DeliveryState.DELIVERED in deliveries[exam.id] else "reported"

    is_held = exists().where(tables.HeldExam.exam_id == Exam.id).label("is_held")
    has_images = exists().where(Instance.exam_id == Exam.id).label("has_images")
    query = select(Exam.id, Exam.task, Exam.changed_at, is_held, has_images)
    query = query.add_columns(has_held_files(Exam.id).label("has_held_files"))
    return {exam.id: get_state(exam) for exam in session.execute(query.where(is_among(Exam.id, exam_ids)))}


def list_instances(session: Session, exam_filter: ExamFilter, *states: InstanceState) -> list[Instance]:
    """Return the matching instances that have one of `states`, oldest first."""
    values = {"patient_id": exam_filter.patient_id, "study_uid": exam_filter.study_uid}
    values = {name: value for name, value in values.items() if value is not None}
    query = select(Instance).filter_by(**values).order_by(Instance.id.desc()).limit(exam_filter.limit)
    # `=` uses the state index, which is ordered by ID. NOT IN selects the patient or study index instead.
    other_states = [state for state in InstanceState if state not in states]
    conditions = [Instance.state.not_in(other_states)] if values else [Instance.state == s for s in states]
    instances = [instance for condition in conditions for instance in session.scalars(query.where(condition))]
    return sorted(instances, key=lambda instance: instance.id)[-(exam_filter.limit or 0) :]
