"""The tables of watched directories. A file's content and its skip reason are in its `Instance`."""

import datetime
from enum import StrEnum
from typing import Any

import sqlalchemy as sa
from sqlalchemy import ForeignKey
from sqlalchemy.orm import Mapped, QueryableAttribute, mapped_column

from ophtha_daemon.models.findings import Modality
from ophtha_daemon.store.tables import Base, Instance


class WatchedDirectory(Base):
    """The result of a directory's latest scan."""

    __tablename__ = "watched_directories"
    directory: Mapped[str] = mapped_column(primary_key=True)
    scanned_at: Mapped[datetime.datetime | None]
    """The start of the latest scan that succeeded."""
    inode: Mapped[str] = mapped_column(default="")
    """The directory's inode number at that scan. The mount point under a share has another."""
    waiting_count: Mapped[int] = mapped_column(default=0)
    error: Mapped[str] = mapped_column(default="")


class LookupState(StrEnum):
    PENDING = "pending"
    """No query has been completed."""
    NO_MATCH = "no_match"
    MANUAL = "manual"
    """Only a user can identify the patient."""
    CONFIRMED = "confirmed"


class FileGroup(Base):
    """The plain files of one patient ID and date or, if their paths state neither, of one subdirectory."""

    __tablename__ = "file_groups"
    __table_args__ = ({"sqlite_autoincrement": True},)
    id: Mapped[int] = mapped_column(primary_key=True)
    key: Mapped[str] = mapped_column(unique=True)
    directory: Mapped[str]
    patient_id: Mapped[str] = mapped_column(index=True)
    date: Mapped[datetime.date | None]
    state: Mapped[LookupState] = mapped_column(index=True)
    reason: Mapped[str]
    """Why the patient is not confirmed."""
    patient: Mapped[dict[str, Any]]
    """The `PatientRecord`; empty until it is confirmed."""
    created_at: Mapped[datetime.datetime]


class WatchedFile(Base):
    """One version of a file. A purge leaves only the digests, so that the file is not ingested again."""

    __tablename__ = "watched_files"
    __table_args__ = ({"sqlite_autoincrement": True},)
    id: Mapped[int] = mapped_column(primary_key=True)
    directory: Mapped[str]
    path: Mapped[str]
    """Relative to `directory`, with undecodable bytes replaced."""
    path_key: Mapped[str | None] = mapped_column(unique=True)
    """A digest of the full path; None once a later version has that path."""
    parent_key: Mapped[str] = mapped_column(index=True)
    """A digest of the file's subdirectory."""
    origin_key: Mapped[str]
    """A digest of the patient ID in the path; empty if it has none."""
    signature: Mapped[str]
    """The size, modification time and change time."""
    file_digest: Mapped[str]
    content_digest: Mapped[str | None] = mapped_column(index=True)
    """Of a plain file's pixels or a DICOM file's bytes. None if it is unreadable, a copy or superseded."""
    may_be_incomplete: Mapped[bool]
    has_confocal_format: Mapped[bool] = mapped_column(default=False)
    is_purged: Mapped[bool] = mapped_column(default=False)
    created_at: Mapped[datetime.datetime]
    patient_id: Mapped[str] = mapped_column(index=True)
    """From the path, or as assigned, like the next three."""
    date: Mapped[datetime.date | None]
    eye: Mapped[str | None]
    modality: Mapped[Modality | None]
    image_id: Mapped[int | None] = mapped_column(ForeignKey("images.id", ondelete="SET NULL"), index=True)
    group_id: Mapped[int | None] = mapped_column(
        ForeignKey("file_groups.id", ondelete="SET NULL"), index=True
    )
    """Set only while the file is held."""
    moved_image_id: Mapped[int | None] = mapped_column(
        ForeignKey("images.id", ondelete="SET NULL"), index=True
    )
    """While the file is held: its instance from before it was moved to another patient, date or eye."""


class ImageDelivery(Base):
    """An instance that a DICOM destination has yet to store. Success deletes the row."""

    __tablename__ = "image_deliveries"
    image_id: Mapped[int] = mapped_column(ForeignKey("images.id", ondelete="CASCADE"), primary_key=True)
    destination: Mapped[str] = mapped_column(primary_key=True)
    error: Mapped[str] = mapped_column(default="")
    failed_at: Mapped[datetime.datetime | None]


def has_held_files(exam_id: QueryableAttribute[Any]) -> sa.ColumnElement[bool]:
    """The condition that the exam's identity is unconfirmed. It is analysed, but nothing is sent."""
    members = sa.select(Instance.id).where(Instance.exam_id == exam_id).correlate_except(Instance)
    is_held = sa.exists().where(WatchedFile.image_id.in_(members), WatchedFile.group_id.is_not(None))
    return is_held | sa.exists().where(WatchedFile.moved_image_id.in_(members))


def has_unsent_images(exam_id: QueryableAttribute[Any], destination: QueryableAttribute[Any]) -> sa.Exists:
    members = sa.select(Instance.id).where(Instance.exam_id == exam_id).correlate_except(Instance)
    return sa.exists().where(ImageDelivery.image_id.in_(members), ImageDelivery.destination == destination)
