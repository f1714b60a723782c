"""Eye keys, and the worklist columns of `Exam` that derive from each eye's results and reviews."""

from collections import defaultdict

from sqlalchemy import exists, select, update
from sqlalchemy.orm import Session

from ophtha_daemon.core.names import build_name_key
from ophtha_daemon.core.results import get_eye_key as get_eye_key
from ophtha_daemon.models.findings import Outcome, Task
from ophtha_daemon.models.task_registry import URGENT_TASKS
from ophtha_daemon.store import tables
from ophtha_daemon.store.tables import AnalysedEye, Analysis, Instance, Review, Revision, WorklistPriority


def group_image_ids_by_eye(session: Session, exam_id: int) -> dict[str, list[int]]:
    """Return the exam's current instance IDs in ascending order, by eye key."""
    ids_by_eye = defaultdict(list)
    images = select(Instance.id, Instance.eye, Instance.series_uid, Instance.contradicted_eye)
    for image_id, *columns in session.execute(images.filter_by(exam_id=exam_id).order_by(Instance.id)):
        ids_by_eye[get_eye_key(*columns)].append(image_id)
    return dict(ids_by_eye)


def update_worklist_fields(session: Session, exam: tables.Exam) -> None:
    """Call after any change to a locked exam's revisions, results or reviews, or a removal of instances."""
    ids_by_eye = group_image_ids_by_eye(session, exam.id)
    reviews = select(Review.eye_key, Review.image_ids).where(Review.exam_id == exam.id, Review.is_current)
    reviewed = dict(session.execute(reviews).all())
    exam.is_reviewed = bool(ids_by_eye) and all(reviewed.get(key) == ids for key, ids in ids_by_eye.items())
    names = select(Instance.patient_name).where(Instance.exam_id == exam.id).order_by(Instance.id.desc())
    exam.name_key = build_name_key(session.scalar(names.limit(1)) or "")
    priority = _apply_latest_report(session, exam, set().union(*ids_by_eye.values()))
    has_failed = exists().where(tables.Job.exam_id == exam.id, tables.Job.state == tables.JobState.FAILED)
    if session.scalar(select(has_failed)):
        priority = min(priority, _get_priority(exam.task, Outcome.INDETERMINATE))
    exam.worklist_priority = priority if ids_by_eye else WorklistPriority.WITHDRAWN


def _apply_latest_report(session: Session, exam: tables.Exam, image_ids: set[int]) -> WorklistPriority:
    """A report is void once one of its images has left `image_ids`, and cannot clear later images."""
    is_own, mode = Revision.exam_id == exam.id, tables.Mode.ACTIVE
    reports = select(Revision.number, Revision.image_ids, Analysis.failure).join(Analysis)
    latest = reports.where(is_own, Analysis.mode == mode).order_by(Revision.number.desc())
    if (report := session.execute(latest.limit(1)).first()) is None:
        return WorklistPriority.UNREPORTED
    if not image_ids.issuperset(report.image_ids):
        void = select(Analysis.id).join(Revision).where(is_own, Revision.number <= report.number)
        session.execute(update(AnalysedEye).where(AnalysedEye.analysis_id.in_(void)).values(is_latest=False))
    if report.failure:
        return _get_priority(exam.task, Outcome.INDETERMINATE)
    outcomes = select(AnalysedEye.outcome).filter_by(exam_id=exam.id, mode=mode).where(AnalysedEye.is_latest)
    priorities = [_get_priority(exam.task, outcome) for outcome in session.scalars(outcomes)]
    waiting_ids = session.scalar(select(Revision.image_ids).where(is_own, Revision.number > report.number))
    if not priorities or waiting_ids not in (None, report.image_ids):
        priorities.append(WorklistPriority.UNREPORTED)
    return min(priorities)


def _get_priority(task: Task, outcome: Outcome) -> WorklistPriority:
    if outcome.is_healthy:
        return WorklistPriority.CLEAR
    if task in URGENT_TASKS:
        return WorklistPriority.KERATITIS if outcome.is_diseased else WorklistPriority.KERATITIS_NOT_EXCLUDED
    if outcome.is_diseased:
        return WorklistPriority.GLAUCOMA
    return WorklistPriority.UNGRADABLE if outcome is Outcome.UNGRADABLE else WorklistPriority.INDETERMINATE
