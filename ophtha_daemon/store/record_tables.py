"""The tables behind messages to the health record."""

import datetime
from typing import Any

from sqlalchemy import ForeignKey, func, select
from sqlalchemy.orm import Mapped, mapped_column, relationship

from ophtha_daemon.core.record_results import OrderStatus
from ophtha_daemon.store.tables import Analysis, Base, ReportObject

RESULT, CANCELLATION, RETRACTION = MESSAGE_TYPES = "RESULT", "CANCELLATION", "RETRACTION"
"""The `report_type` values of messages. Every other report object is a DICOM object."""


class RecordMessage(Base):
    """The content of a report object that has no file, and whose `sop_instance_uid` is the message ID.

    It outlives retention, so that a result can be retracted after its exam's files were removed.
    """

    __tablename__ = "record_messages"
    object_id: Mapped[int] = mapped_column(
        ForeignKey("report_objects.id", ondelete="CASCADE"), primary_key=True
    )
    exam_id: Mapped[int] = mapped_column(ForeignKey("exams.id", ondelete="CASCADE"), index=True)
    order_id: Mapped[str] = mapped_column(index=True)
    status: Mapped[OrderStatus]
    content: Mapped[dict[str, Any]]
    """A serialized `RecordResult`."""
    created_at: Mapped[datetime.datetime]
    """For a signed result, the time of the signature."""
    restored_at: Mapped[datetime.datetime | None]
    """When it was last restored from a backup, which lacks any later message of its order."""

    object: Mapped[ReportObject] = relationship()

    @property
    def accession_number(self) -> str:
        return self.content["accession_number"]

    @property
    def may_be_signed(self) -> bool:
        """Whether the record may hold a signed result for the order, if this is its latest message."""
        return self.status.is_signed or self.restored_at is not None


QUEUED_AT = func.coalesce(
    select(RecordMessage.created_at).where(RecordMessage.object_id == ReportObject.id).scalar_subquery(),
    Analysis.created_at,
)
"""When a report object entered the outbox. A retraction is later than its analysis."""
