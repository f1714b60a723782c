"""An exam's instances and reports, the patient's other exams, and result views."""

from collections.abc import Sequence

from sqlalchemy import exists, select

from ophtha_daemon.store import tables
from ophtha_daemon.store.database import Database, Session, record_event
from ophtha_daemon.store.tables import Analysis, Delivery, Event, Exam, Instance, ReportObject

_VIEW_ACTION = "see result"


def find_exam(session: Session, exam_id: int) -> Exam | None:
    return session.get(Exam, exam_id)


def find_instance(session: Session, exam_id: int, image_id: int) -> Instance | None:
    return session.scalar(select(Instance).filter_by(id=image_id, exam_id=exam_id))


def is_held(session: Session, exam_id: int) -> bool:
    return bool(session.scalar(select(exists().where(tables.HeldExam.exam_id == exam_id))))


def list_other_exams(session: Session, exam: Exam, patient_key: str, limit: int) -> Sequence[Exam]:
    """Return the patient's other exams, newest first. A placeholder ID's `patient_key` is its study."""
    is_same_patient = exists().where(Instance.exam_id == Exam.id, Instance.patient_key == patient_key)
    exams = select(Exam).where(Exam.patient_id == exam.patient_id, Exam.id != exam.id, is_same_patient)
    return session.scalars(exams.order_by(Exam.date.desc().nulls_last(), Exam.id.desc()).limit(limit)).all()


def list_reports(session: Session, exam: Exam) -> list[tuple[Analysis, bool]]:
    """Return (analysis, is_withdrawn), newest first. A report is withdrawn if an image has left the exam."""
    image_ids = set(session.scalars(select(Instance.id).filter_by(exam_id=exam.id)))
    analyses = filter(None, (revision.reported_analysis for revision in reversed(exam.revisions)))
    return [(analysis, not image_ids.issuperset(analysis.revision.image_ids)) for analysis in analyses]


def get_current_report(session: Session, exam: Exam) -> Analysis | None:
    """Return the newest report, or None if there is none or it is withdrawn."""
    analysis, is_withdrawn = next(iter(list_reports(session, exam)), (None, False))
    return None if is_withdrawn else analysis


def get_delivery_by_destination(session: Session, analysis: Analysis) -> dict[str, Delivery]:
    """Return the delivery with the least progress among the objects of `analysis`, for each destination."""
    rows = session.scalars(select(Delivery).join(ReportObject).where(ReportObject.analysis_id == analysis.id))
    ordered = sorted(rows, key=lambda row: (row.state is not tables.DeliveryState.DELIVERED, row.error))
    return {row.destination: row for row in ordered}


def has_viewed_result(session: Session, user_name: str, exam_id: int) -> bool:
    views = select(Event).filter_by(exam_id=exam_id, action=_VIEW_ACTION, author=user_name)
    return bool(session.scalar(select(views.exists())))


def record_result_views(database: Database, user_name: str, *exam_ids: int) -> None:
    """Record first views. Later reviews of `exam_ids` by `user_name` are not blind, on any page."""
    with database.begin_read() as session:
        new_ids = [exam_id for exam_id in exam_ids if not has_viewed_result(session, user_name, exam_id)]
    if new_ids:
        with database.begin_write() as session:
            for exam_id in new_ids:
                record_event(session, _VIEW_ACTION, author=user_name, exam=exam_id)
