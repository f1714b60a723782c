"""The urgent exams that await review, for the console's alerts."""

from sqlalchemy import false, func, select

from ophtha_daemon.store.database import Session
from ophtha_daemon.store.tables import Exam, Revision
from ophtha_daemon.store.worklist import URGENT_PRIORITIES

UrgentKey = tuple[int, int, int | None]
"""Exam ID, priority and latest revision number. It changes when an exam becomes urgent again or more so."""


def list_urgent_keys(session: Session) -> list[UrgentKey]:
    revision_number = select(func.max(Revision.number)).where(Revision.exam_id == Exam.id).scalar_subquery()
    query = select(Exam.id, Exam.worklist_priority, revision_number)
    query = query.where(Exam.is_reviewed == false(), Exam.worklist_priority.in_(URGENT_PRIORITIES))
    return [(exam_id, priority, number) for exam_id, priority, number in session.execute(query)]
