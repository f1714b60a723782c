"""The outbox of images from watched directories. An exam's reports wait for its rows."""

from collections.abc import Collection, Sequence

from sqlalchemy import Select, delete, exists, func, select, update

from ophtha_daemon.core.settings import Settings
from ophtha_daemon.models.task_registry import URGENT_TASKS
from ophtha_daemon.store import queue
from ophtha_daemon.store.database import Session, get_current_time
from ophtha_daemon.store.tables import Exam, Instance, Job, JobState, is_on_hold
from ophtha_daemon.store.watch_tables import ImageDelivery, has_held_files


def enqueue_image(session: Session, settings: Settings, instance: Instance) -> None:
    for name in [peer.name for peer in settings.peers] + [server.name for server in settings.dicomweb]:
        session.merge(ImageDelivery(image_id=instance.id, destination=name))


def list_due_exam_ids(session: Session, settings: Settings, destination: str) -> Sequence[int]:
    """Return the exams with images to send: current before old, then urgent first, then latest first.

    An open exam is not due, since a file that is still being copied may replace one of its images.
    """
    pending_ids = select(ImageDelivery.image_id).filter_by(destination=destination)
    query = select(Exam.id).where(
        Exam.id.in_(select(Instance.exam_id).where(Instance.id.in_(pending_ids))),
        Exam.changed_at.is_(None),
        ~exists().where(Job.exam_id == Exam.id, Job.state == JobState.UNRELEASED),
    )
    order = ~queue.is_current(session, Exam, settings), Exam.task.not_in(URGENT_TASKS), Exam.id.desc()
    return session.scalars(query.order_by(*order)).all()


def list_due_images(session: Session, destination: str, exam_id: int, limit: int) -> Sequence[Instance]:
    """Return none while the exam is held. Images that were never rejected come first."""
    is_held = is_on_hold(Exam.id) | has_held_files(Exam.id)
    if session.scalar(select(is_held).where(Exam.id == exam_id)):
        return []
    query = _select_in_exams(select(Instance)).where(Instance.exam_id == exam_id)
    query = query.where(ImageDelivery.destination == destination)
    return session.scalars(query.order_by(ImageDelivery.error, Instance.id).limit(limit)).all()


def delete_deliveries(session: Session, destination: str, image_ids: Collection[int]) -> None:
    """Also delete those of skipped instances whose files retention has removed."""
    is_expired = exists().where(Instance.id == ImageDelivery.image_id, Instance.file.is_(None))
    rows = delete(ImageDelivery).filter_by(destination=destination)
    session.execute(rows.where(ImageDelivery.image_id.in_(image_ids) | is_expired))


def record_error(session: Session, destination: str, image_id: int, error_message: str) -> None:
    rows = update(ImageDelivery).filter_by(destination=destination, image_id=image_id)
    session.execute(rows.values(error=error_message, failed_at=get_current_time(session)))


def summarise_outbox(session: Session) -> list[tuple[str, int, str]]:
    """Return the name, unsent image count and latest error message of each destination with unsent images."""
    counts = _select_in_exams(select(ImageDelivery.destination, func.count()))
    errors = _select_in_exams(select(ImageDelivery.error)).where(ImageDelivery.failed_at.is_not(None))
    latest = errors.order_by(ImageDelivery.failed_at.desc()).limit(1)
    return [
        (name, count, session.scalar(latest.where(ImageDelivery.destination == name)) or "")
        for name, count in session.execute(counts.group_by(ImageDelivery.destination)).all()
    ]


def _select_in_exams[Query: Select](query: Query) -> Query:
    return query.join_from(ImageDelivery, Instance).where(Instance.exam_id.is_not(None))
