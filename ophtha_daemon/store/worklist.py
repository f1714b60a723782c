"""Queries for the worklist and the other exam tables of the console."""

import datetime
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

from sqlalchemy import ColumnElement, and_, func, or_, select
from sqlalchemy.orm import aliased

from ophtha_daemon.core.names import list_id_spellings, parse_search_terms
from ophtha_daemon.models.findings import Task
from ophtha_daemon.store import tables
from ophtha_daemon.store.database import Session
from ophtha_daemon.store.tables import AnalysedEye, Exam, Instance, Job, JobState, Review
from ophtha_daemon.store.tables import WorklistPriority as Priority

URGENT_PRIORITIES = (Priority.KERATITIS, Priority.KERATITIS_NOT_EXCLUDED)


@dataclass(frozen=True)
class WorklistFilter:
    is_reviewed: bool | None
    task: Task | None
    days: int
    """1 selects today's exams; 0 disables the date filter."""
    search_text: str


def count_by_priority(session: Session, exam_filter: WorklistFilter, limit: int) -> Counter[Priority]:
    """Count up to `limit` exams of each priority, so that the cost does not grow with the table."""
    exams = select(Exam.id).where(*_iter_conditions(exam_filter)).limit(limit)
    groups = (exams.where(Exam.worklist_priority == priority).subquery() for priority in Priority)
    counts = select(*(select(func.count()).select_from(group).scalar_subquery() for group in groups))
    return Counter(dict(zip(Priority, session.execute(counts).one(), strict=True)))


def list_page(
    session: Session, exam_filter: WorklistFilter, groups: Mapping[tuple[Priority, ...], int], page: range
) -> list[Exam]:
    """Return the exams at positions `page`, ordered by group, then newest first.

    `groups` maps priorities to their exam count. Each review state and priority is one ordered index range.
    """
    order = Exam.id + 0 if exam_filter.days else Exam.id  # `+ 0` makes the planner use the date's index.
    query = select(Exam.id).where(*_iter_conditions(exam_filter)).order_by(order.desc())
    states = (False, True) if exam_filter.is_reviewed is None else (exam_filter.is_reviewed,)
    start, stop, exams = page.start, page.stop, list[Exam]()
    for priorities, count in groups.items():
        if start < count and stop > 0:
            ranges = (query.filter_by(is_reviewed=s, worklist_priority=p) for s in states for p in priorities)
            ids = [exam_id for rows in ranges for exam_id in session.scalars(rows.limit(min(stop, count)))]
            group = list_exams(session, sorted(ids, reverse=True)[start:stop])
            exams += sorted(group, key=lambda exam: -exam.id)
        start, stop = max(0, start - count), stop - count
    return exams


def has_exams(session: Session) -> bool:
    return bool(session.scalar(select(Exam.id).limit(1)))


def has_open_holds(session: Session) -> bool:
    return bool(session.scalar(select(func.count()).where(tables.Hold.open_key.is_not(None))))


def list_exams(session: Session, exam_ids: Collection[int]) -> Sequence[Exam]:
    return session.scalars(select(Exam).where(Exam.id.in_(exam_ids))).all()


def get_job_errors(session: Session, limit: int) -> dict[Exam, str]:
    """Return the errors of the latest `limit` failed or incomplete jobs."""
    jobs = select(Exam, Job.error).join(Job).where(Job.state.in_((JobState.FAILED, JobState.INCOMPLETE)))
    return dict(session.execute(jobs.order_by(Job.id.desc()).limit(limit)).all())


def list_reported_eyes(session: Session, exam_ids: Collection[int]) -> list[AnalysedEye]:
    eyes = session.scalars(select(AnalysedEye).where(AnalysedEye.exam_id.in_(exam_ids)))
    # Filtered in Python: these conditions in SQL make SQLite scan an index of all exams' eyes.
    return [eye for eye in eyes if eye.mode is tables.Mode.ACTIVE and eye.is_latest]


def list_reviews(session: Session, exam_ids: Collection[int]) -> Sequence[Review]:
    return session.scalars(select(Review).where(Review.exam_id.in_(exam_ids)).order_by(Review.id)).all()


def get_patients(session: Session, exam_ids: Collection[int]) -> dict[int, tuple[str, str]]:
    """Return the patient name and birth date in the newest instance of each exam."""
    member = aliased(Instance)
    newest = select(func.max(member.id)).where(member.exam_id == Exam.id).scalar_subquery()
    query = select(Exam.id, Instance.patient_name, Instance.birth_date).join(Instance, Instance.id == newest)
    rows = session.execute(query.where(Exam.id.in_(exam_ids)))
    return {exam_id: (name, birth_date) for exam_id, name, birth_date in rows}


def _iter_conditions(exam_filter: WorklistFilter) -> Iterator[ColumnElement[bool]]:
    if exam_filter.is_reviewed is not None:
        yield from (Exam.is_reviewed == exam_filter.is_reviewed, Exam.worklist_priority < Priority.WITHDRAWN)
    else:
        yield Exam.is_reviewed.in_((False, True))  # The indexes begin with this column.
    if exam_filter.task:
        yield Exam.task == exam_filter.task
    if exam_filter.days:
        yield Exam.date > datetime.date.today() - datetime.timedelta(exam_filter.days)
    if text := exam_filter.search_text:
        has_id = or_(*(Exam.patient_id.icontains(form, autoescape=True) for form in list_id_spellings(text)))
        has_terms = [or_(*map(Exam.name_key.contains, spellings)) for spellings in parse_search_terms(text)]
        yield or_(has_id, and_(*has_terms)) if has_terms else has_id
