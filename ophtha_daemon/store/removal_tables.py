"""The table of withdrawn objects that a user must remove from a destination."""

from sqlalchemy import ForeignKey, UniqueConstraint
from sqlalchemy.orm import Mapped, mapped_column, relationship

from ophtha_daemon.store.tables import Base, Exam


class Removal(Base):
    """An object that was withdrawn after its transmission to `destination`."""

    __tablename__ = "removals"
    __table_args__ = (UniqueConstraint("sop_instance_uid", "destination"), {"sqlite_autoincrement": True})
    id: Mapped[int] = mapped_column(primary_key=True)
    exam_id: Mapped[int] = mapped_column(ForeignKey("exams.id", ondelete="CASCADE"), index=True)
    destination: Mapped[str]
    object_type: Mapped[str]
    study_uid: Mapped[str]
    sop_instance_uid: Mapped[str]
    is_confirmed: Mapped[bool]
    """A user stated that the destination no longer has the object."""

    exam: Mapped[Exam] = relationship()
