"""Removal records. One is added when a transmitted object is withdrawn, and stays open until confirmed."""

from collections import defaultdict
from collections.abc import Collection, Sequence

from sqlalchemy import delete, exists, func, select, update
from sqlalchemy.orm import joinedload

from ophtha_daemon.store.database import Session, is_among, record_event
from ophtha_daemon.store.removal_tables import Removal
from ophtha_daemon.store.tables import Analysis, Delivery, Instance, ReportObject, Revision
from ophtha_daemon.store.visit_tables import PriorReference

IS_TRANSMITTED = Delivery.attempts > Delivery.unstored_attempts
"""An attempt counts from its claim, so this includes a send in progress and one whose response was lost."""
_IS_SAME_OBJECT = Removal.sop_instance_uid == ReportObject.sop_instance_uid
_IS_OPEN = ~Removal.is_confirmed


def add_removals(session: Session, exam_ids: Collection[int], reports: Collection[ReportObject]) -> None:
    """Record the transmitted `reports` of `exam_ids` that use a removed image or quote a withdrawn result."""
    members = set(
        session.execute(select(Instance.exam_id, Instance.id).where(Instance.exam_id.in_(exam_ids)))
    )
    revisions = session.scalars(select(Revision).where(Revision.exam_id.in_(exam_ids)))
    reduced_ids = [
        revision.id
        for revision in revisions
        if not members.issuperset((revision.exam_id, image_id) for image_id in revision.image_ids)
    ]
    quotes_withdrawn = exists().where(PriorReference.analysis_id == Analysis.id, PriorReference.is_withdrawn)
    is_recorded = exists().where(_IS_SAME_OBJECT, Removal.destination == Delivery.destination)
    query = (
        select(Delivery, ReportObject)
        .join(Delivery.object)
        .join(Analysis, Analysis.id == ReportObject.analysis_id)
        .where(is_among(ReportObject.id, [report.id for report in reports]), IS_TRANSMITTED, ~is_recorded)
        .where(Analysis.revision_id.in_(reduced_ids) | quotes_withdrawn)
    )
    session.add_all(
        Removal(
            exam_id=delivery.exam_id,
            destination=delivery.destination,
            object_type=report.report_type,
            study_uid=report.study_uid,
            sop_instance_uid=report.sop_instance_uid,
            is_confirmed=False,
        )
        for delivery, report in session.execute(query.order_by(Delivery.id)).all()
    )


def record_unstored_attempt(session: Session, delivery: Delivery) -> None:
    """Record that the current attempt stored nothing: no connection was made, or the object was rejected.

    If `delivery` was withdrawn during this attempt and is otherwise untransmitted, its record is deleted.
    """
    row = update(Delivery).filter_by(id=delivery.id).values(unstored_attempts=Delivery.unstored_attempts + 1)
    if not session.scalar(row.returning(IS_TRANSMITTED)):
        uids = select(ReportObject.sop_instance_uid).filter_by(id=delivery.object_id)
        is_match = Removal.sop_instance_uid.in_(uids), Removal.destination == delivery.destination
        session.execute(delete(Removal).where(*is_match))


def get_last_id(session: Session) -> int:
    return session.scalar(select(func.max(Removal.id))) or 0


def list_removals_after(session: Session, removal_id: int) -> list[Removal]:
    """Return one record for each object that was added after `get_last_id` returned `removal_id`."""
    rows = session.scalars(select(Removal).where(Removal.id > removal_id).order_by(Removal.id))
    return list({row.sop_instance_uid: row for row in rows}.values())


def list_open_removals(session: Session, limit: int) -> Sequence[Removal]:
    query = select(Removal).where(_IS_OPEN).options(joinedload(Removal.exam))
    return session.scalars(query.order_by(Removal.id).limit(limit)).all()


def count_open_removals(session: Session) -> int:
    return session.execute(select(func.count(Removal.id)).where(_IS_OPEN)).scalar_one()


def confirm_removals(session: Session, removal_ids: Collection[int]) -> None:
    statement = update(Removal).where(is_among(Removal.id, removal_ids), _IS_OPEN).values(is_confirmed=True)
    confirmed_ids = session.scalars(statement.returning(Removal.id)).all()
    for name, table in (("reports", ReportObject), ("images", Instance)):
        query = select(Removal.exam_id, Removal.destination, table.id)
        query = query.join(table, table.sop_instance_uid == Removal.sop_instance_uid)
        row_ids = defaultdict(list)
        for exam_id, destination, row_id in session.execute(query.where(is_among(Removal.id, confirmed_ids))):
            row_ids[exam_id, destination].append(row_id)
        for (exam_id, destination), ids in row_ids.items():
            details = {name: sorted(ids), "destination": destination}
            record_event(session, "confirm removal from the PACS", details, exam=exam_id)
