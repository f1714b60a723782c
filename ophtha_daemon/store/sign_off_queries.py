"""Reading sign-offs. `store.sign_offs` writes them."""

from collections import defaultdict
from collections.abc import Collection

from pydantic import TypeAdapter
from sqlalchemy import select

from ophtha_daemon.core.sign_offs import SignedEye, SignOff, select_current_sign_offs
from ophtha_daemon.store.database import Session, is_among
from ophtha_daemon.store.sign_off_tables import StoredSignOff
from ophtha_daemon.store.tables import Instance, Revision

SIGNED_EYES = TypeAdapter(tuple[SignedEye, ...])


def get_current_sign_off(session: Session, exam_id: int) -> SignOff | None:
    """Return the newest current sign-off. The exam may have images beyond its `image_ids`."""
    return next(iter(list_current_sign_offs(session, exam_id)), None)


def list_current_sign_offs(session: Session, exam_id: int) -> list[SignOff]:
    """Return each signer's latest sign-off, newest first, unless one of its images has left the exam."""
    return group_current_sign_offs(session, [exam_id]).get(exam_id, [])


def list_sign_offs(session: Session, exam_id: int) -> list[SignOff]:
    """Return the history, oldest first, including amended and withdrawn sign-offs."""
    return group_sign_offs(session, [exam_id]).get(exam_id, [])


def group_sign_offs(session: Session, exam_ids: Collection[int]) -> dict[int, list[SignOff]]:
    """Return `list_sign_offs` for each of `exam_ids` that has a sign-off."""
    query = select(StoredSignOff, Revision.number).join(Revision, Revision.id == StoredSignOff.revision_id)
    query = query.where(is_among(StoredSignOff.exam_id, exam_ids)).order_by(StoredSignOff.number)
    histories = defaultdict(list)
    for row, revision in session.execute(query):
        eyes = SIGNED_EYES.validate_python(row.eyes)
        sign_off = SignOff(row.number, row.account, row.signer_name, row.signed_at, revision, eyes)
        histories[row.exam_id].append(sign_off)
    return dict(histories)


def group_current_sign_offs(session: Session, exam_ids: Collection[int]) -> dict[int, list[SignOff]]:
    """Return `list_current_sign_offs` for each of `exam_ids` that was ever signed."""
    if not (histories := group_sign_offs(session, exam_ids)):
        return {}
    instances = select(Instance.exam_id, Instance.id).where(is_among(Instance.exam_id, histories))
    image_ids = defaultdict(set)
    for exam_id, image_id in session.execute(instances):
        image_ids[exam_id].add(image_id)
    return {key: select_current_sign_offs(history, image_ids[key]) for key, history in histories.items()}
