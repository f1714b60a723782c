"""The tables behind sign-offs."""

import datetime
from typing import Any

from sqlalchemy import ForeignKey, UniqueConstraint
from sqlalchemy.orm import Mapped, mapped_column

from ophtha_daemon.store.tables import Base


class StoredSignOff(Base):
    """A `SignOff`. The table is append-only."""

    __tablename__ = "sign_offs"
    __table_args__ = (UniqueConstraint("exam_id", "number"),)
    revision_id: Mapped[int] = mapped_column(ForeignKey("revisions.id", ondelete="CASCADE"), primary_key=True)
    """The revision that carries it."""
    exam_id: Mapped[int] = mapped_column(ForeignKey("exams.id", ondelete="CASCADE"))
    number: Mapped[int]
    account: Mapped[str]
    signer_name: Mapped[str]
    signed_at: Mapped[datetime.datetime]
    eyes: Mapped[list[Any]]
    """The serialized `SignedEye` values."""
