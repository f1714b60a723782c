"""Removal records for the images that Ophtha sent from watched directories.

The audit trail records each image before its first transmission, so a lost response hides none.
"""

from collections.abc import Collection

from sqlalchemy import delete, exists, select

from ophtha_daemon.store import audit
from ophtha_daemon.store.database import Session, record_event
from ophtha_daemon.store.removal_tables import Removal
from ophtha_daemon.store.tables import Event, Exam, Instance, InstanceState
from ophtha_daemon.store.watch_tables import ImageDelivery

IMAGE_TYPE = "IMAGE"
"""The `Removal.object_type` of an image."""
_ACTION = "send images"


def record_transmission(session: Session, exam_id: int, destination: str, image_ids: Collection[int]) -> None:
    """Commit this before sending `image_ids`. They may have been superseded since they were listed."""
    if not (exam := session.get(Exam, exam_id, with_for_update=True)):
        return
    recorded_ids = {
        image_id
        for _, name, sent_ids in _list_transmissions(session, exam.patient_id)
        if name == destination
        for image_id in sent_ids
    }
    if new_ids := sorted(set(image_ids) - recorded_ids):
        details = {"images": new_ids, "destination": destination}
        record_event(session, _ACTION, details, author=audit.DAEMON, exam=exam_id)
    superseded = select(Instance).where(Instance.id.in_(new_ids), Instance.state == InstanceState.SUPERSEDED)
    add_image_removals(session, session.scalars(superseded).all())


def add_image_removals(session: Session, instances: Collection[Instance]) -> None:
    """Record the superseded `instances` for each destination that they were sent to."""
    for patient_id in {instance.patient_id for instance in instances}:
        for exam_id, destination, sent_ids in _list_transmissions(session, patient_id):
            for instance in (row for row in instances if row.id in sent_ids):
                key = {"destination": destination, "sop_instance_uid": instance.sop_instance_uid}
                if not session.scalar(select(Removal.id).filter_by(**key)):
                    values = {"exam_id": exam_id, "study_uid": instance.study_uid, "is_confirmed": False}
                    session.add(Removal(object_type=IMAGE_TYPE, **key, **values))
                # It is sent again only if it returns to an exam.
                session.merge(ImageDelivery(image_id=instance.id, destination=destination))


def delete_image_removals(session: Session, destination: str, image_ids: Collection[int]) -> None:
    """Delete the records of `image_ids` that are in an exam again, and that `destination` has just stored."""
    is_stored = exists().where(
        Instance.id.in_(image_ids),
        Instance.exam_id == Removal.exam_id,
        Instance.sop_instance_uid == Removal.sop_instance_uid,
    )
    session.execute(delete(Removal).where(Removal.destination == destination, is_stored))


def _list_transmissions(session: Session, patient_id: str) -> list[tuple[int, str, set[int]]]:
    """Return exam ID, destination and image IDs. A new route can move an image between a patient's exams."""
    events = select(Exam.id, Event.details).join(Event, Event.exam_id == Exam.id)
    rows = session.execute(events.where(Exam.patient_id == patient_id, Event.action == _ACTION))
    return [(exam_id, details["destination"], set(details["images"])) for exam_id, details in rows]
