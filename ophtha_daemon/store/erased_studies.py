"""The studies that `ophtha purge` erased, so that `ophtha fetch` does not retrieve them again."""

import hashlib
from collections.abc import Iterable

from sqlalchemy import exists, select
from sqlalchemy.orm import Mapped, Session, mapped_column

from ophtha_daemon.store.tables import Base, Instance


class ErasedStudy(Base):
    __tablename__ = "erased_studies"
    digest: Mapped[str] = mapped_column(primary_key=True)
    """The SHA-256 of its UID, which can embed a date or a device's serial number."""


def record_erased_studies(session: Session, study_uids: Iterable[str]) -> None:
    for study_uid in set(filter(None, study_uids)):
        session.merge(ErasedStudy(digest=_compute_digest(study_uid)))


def is_erased(session: Session, study_uid: str) -> bool:
    """False if the study has instances: another patient's, or some that were sent again."""
    has_record = exists().where(ErasedStudy.digest == _compute_digest(study_uid))
    return bool(session.scalar(select(has_record & ~exists().where(Instance.study_uid == study_uid))))


def _compute_digest(study_uid: str) -> str:
    return hashlib.sha256(study_uid.encode()).hexdigest()
