"""The schema. A change here needs a migration, and a test checks that the two agree."""

import datetime
from enum import IntEnum, StrEnum
from typing import Any, ClassVar

import sqlalchemy as sa
from sqlalchemy import ForeignKey, Index, UniqueConstraint
from sqlalchemy.orm import DeclarativeBase, Mapped, QueryableAttribute, mapped_column, relationship, validates

from ophtha_daemon.models.findings import Modality, Outcome, Region, Task
from ophtha_daemon.models.reasons import Reason, get_reason_code, load_reason


class UtcDateTime(sa.TypeDecorator[datetime.datetime]):
    """SQLite keeps no time zone, so both databases store UTC without one."""

    impl = sa.DateTime
    cache_ok = True

    def process_bind_param(self, value: datetime.datetime | None, dialect: Any) -> datetime.datetime | None:
        return value and value.astimezone(datetime.UTC).replace(tzinfo=None)

    def process_result_value(self, value: datetime.datetime | None, dialect: Any) -> datetime.datetime | None:
        return value and value.replace(tzinfo=datetime.UTC)


class Base(DeclarativeBase):
    metadata = sa.MetaData(
        naming_convention={
            "ix": "ix_%(table_name)s_%(column_0_N_name)s",
            "uq": "uq_%(table_name)s_%(column_0_N_name)s",
            "fk": "fk_%(table_name)s_%(column_0_name)s",
            "pk": "pk_%(table_name)s",
        }
    )
    type_annotation_map: ClassVar = {
        str: sa.Text,
        datetime.datetime: UtcDateTime,
        dict[str, Any]: sa.JSON,
        list[Any]: sa.JSON,
        StrEnum: sa.Enum(StrEnum, native_enum=False, length=24, values_callable=lambda cls: [*map(str, cls)]),
    }


def _create_partial_index(condition: str, *columns: str, unique: bool = False) -> Index:
    """A partial index stays small while its table grows for years."""
    where = sa.text(condition)
    return Index(None, *columns, unique=unique, sqlite_where=where, postgresql_where=where)


def _create_cascading_key(column: str) -> ForeignKey:
    return ForeignKey(column, ondelete="CASCADE")


class Installation(Base):
    """One row. The spool is marked with its ID, so that another database's files are not swept as orphans."""

    __tablename__ = "installation"
    id: Mapped[str] = mapped_column(primary_key=True)


class Secret(Base):
    """A key that this home generated on first use."""

    __tablename__ = "secrets"
    name: Mapped[str] = mapped_column(primary_key=True)
    value: Mapped[str]


class Lock(Base):
    """A row to lock where the rows to be protected may not exist yet."""

    __tablename__ = "locks"
    name: Mapped[str] = mapped_column(primary_key=True)


class Identity(Base):
    """A name and birth date accepted for a patient key: an ID and issuer, or a study without a real ID."""

    __tablename__ = "identities"
    id: Mapped[int] = mapped_column(primary_key=True)
    patient_key: Mapped[str] = mapped_column("subject", index=True)
    patient_name: Mapped[str]
    birth_date: Mapped[str]


class StudyOwner(Base):
    """A patient key accepted for a study. Only a user can accept a second."""

    __tablename__ = "study_owners"
    study_uid: Mapped[str] = mapped_column(primary_key=True)
    patient_key: Mapped[str] = mapped_column("subject", primary_key=True)


class WorklistPriority(IntEnum):
    """An exam's worklist rank, from the most urgent eye of its latest report. Stored by value."""

    KERATITIS = 10
    KERATITIS_NOT_EXCLUDED = 20
    """Indeterminate, ungradable or not analysed."""
    INDETERMINATE = 30
    """For glaucoma, as are the next two. Includes an exam that was not analysed."""
    GLAUCOMA = 40
    UNGRADABLE = 50
    UNREPORTED = 60
    CLEAR = 70
    WITHDRAWN = 80


class Exam(Base):
    __tablename__ = "exams"
    __table_args__ = (
        Index(None, "is_reviewed", "standing", "id"),
        Index(None, "is_reviewed", "standing", "task", "id"),
        Index(None, "is_reviewed", "standing", "date"),
        {"sqlite_autoincrement": True},
    )
    id: Mapped[int] = mapped_column(primary_key=True)
    key: Mapped[str] = mapped_column(unique=True)
    task: Mapped[Task]
    patient_id: Mapped[str] = mapped_column(index=True)
    issuer: Mapped[str]
    date: Mapped[datetime.date | None] = mapped_column(index=True)
    changed_at: Mapped[datetime.datetime | None] = mapped_column(index=True)
    """When its images last changed; None once a revision has frozen them."""
    backlog_admitted_at: Mapped[datetime.datetime | None] = mapped_column(index=True)
    """When an old exam was admitted to the queue."""
    worklist_priority: Mapped[int] = mapped_column(
        "standing", server_default=str(WorklistPriority.UNREPORTED)
    )
    is_reviewed: Mapped[bool] = mapped_column(server_default=sa.false())
    """Each eye has a review of its current images. `update_worklist_fields` sets these three columns."""
    name_key: Mapped[str] = mapped_column(server_default="")
    """The patient's name, as `build_name_key` folds it for searching."""

    revisions: Mapped[list[Revision]] = relationship(
        back_populates="exam", order_by="Revision.number", cascade="all, delete-orphan"
    )


class InstanceState(StrEnum):
    IN_EXAM = "in_exam"
    SKIPPED = "skipped"
    COMPARING = "comparing"
    """Its SOP Instance UID exists already, and a worker will compare the pixels."""
    HELD = "held"
    SUPERSEDED = "set_aside"
    """The version that was rejected when a conflict was resolved. Its file is retained."""


class UnreadCause(StrEnum):
    """Why a skipped object that could be evidence was not read."""

    UNREADABLE = "unreadable"
    OVER_LIMIT = "over_limit"
    NOT_STORED = "not_stored"
    """The transfer did not finish or was rejected, so only the sender has the object."""


class Instance(Base):
    """A received object. Two versions can share a UID."""

    __tablename__ = "images"
    __table_args__ = (
        Index(None, "state", "id"),
        _create_partial_index("file IS NOT NULL", "file"),
        _create_partial_index("file IS NOT NULL", "received_at"),
        _create_partial_index("unread_cause IS NOT NULL", "received_at", "unread_cause"),
        {"sqlite_autoincrement": True},
    )
    id: Mapped[int] = mapped_column(primary_key=True)
    state: Mapped[InstanceState]
    reason: Mapped[str] = mapped_column(default="")
    reason_code: Mapped[str | None]
    """Assigning `reason` sets it. None in rows from release 0.1.0; `get_reason` handles those."""
    exam_id: Mapped[int | None] = mapped_column(ForeignKey("exams.id"), index=True)
    hold_id: Mapped[int | None] = mapped_column(ForeignKey("holds.id"), index=True)
    file: Mapped[str | None]
    """Relative to the spool. None once retention has removed it."""
    size: Mapped[int] = mapped_column(sa.BigInteger, default=0)
    received_at: Mapped[datetime.datetime]
    calling_ae: Mapped[str]
    device: Mapped[str] = mapped_column(default="")
    sop_instance_uid: Mapped[str] = mapped_column(index=True)
    sop_class_uid: Mapped[str] = mapped_column(default="")
    series_uid: Mapped[str] = mapped_column(default="")
    study_uid: Mapped[str] = mapped_column(index=True, default="")
    patient_key: Mapped[str] = mapped_column("subject", default="")
    patient_id: Mapped[str] = mapped_column(index=True, default="")
    issuer: Mapped[str] = mapped_column(default="")
    patient_name: Mapped[str] = mapped_column(default="")
    birth_date: Mapped[str] = mapped_column(default="")
    date: Mapped[datetime.date | None]
    taken_at: Mapped[str] = mapped_column(default="")
    """By the device's clock, in ISO form."""
    modality: Mapped[Modality | None]
    eye: Mapped[str | None]
    contradicted_eye: Mapped[str | None]
    """Equals `eye` if the latest report gave this photograph no eye, because of its anatomy."""
    region: Mapped[Region | None]
    fingerprint: Mapped[bytes | None] = mapped_column(deferred=True)
    """Computed at the first decoding, so that a resend is recognised after the file is deleted."""
    frame_count: Mapped[int | None]
    """None where the header did not show it, and in rows that release 0.1.0 stored."""
    unread_cause: Mapped[UnreadCause | None]
    """Set on a skipped object that could be evidence; None on one that is skipped by its image type."""
    unread_modality: Mapped[Modality | None]
    """The modality of such an object; None if it could be any modality."""

    @validates("reason")
    def _set_reason_code(self, _attribute: str, reason: str) -> str:
        self.reason_code = get_reason_code(reason)
        return reason

    def get_reason(self) -> Reason:
        return load_reason(self.reason, self.reason_code)


class Conflict(StrEnum):
    STUDY = "study"
    PATIENT = "patient"
    IMAGE = "image"


class Hold(Base):
    """Instances that conflict with stored data, until a user resolves the conflict."""

    __tablename__ = "holds"
    id: Mapped[int] = mapped_column(primary_key=True)
    conflict: Mapped[Conflict]
    open_key: Mapped[str | None] = mapped_column(unique=True)
    """Groups the instances of one conflict; None once it is resolved."""
    created_at: Mapped[datetime.datetime]
    resolved_at: Mapped[datetime.datetime | None]
    """None while it is open, and in rows from release 0.1.0."""


class HeldExam(Base):
    """Nothing is analysed or sent for an exam while it has a row here."""

    __tablename__ = "held_exams"
    exam_id: Mapped[int] = mapped_column(ForeignKey("exams.id"), primary_key=True)
    hold_id: Mapped[int] = mapped_column(ForeignKey("holds.id"), primary_key=True)


def is_on_hold(exam_id: QueryableAttribute[Any]) -> sa.Exists:
    return sa.exists().where(HeldExam.exam_id == exam_id)


class Review(Base):
    """A clinician's diagnosis of one eye. Retention skips a reviewed exam, which is training data."""

    __tablename__ = "reviews"
    __table_args__ = (
        _create_partial_index("is_current", "side", "exam_id", unique=True),
        {"sqlite_autoincrement": True},
    )
    id: Mapped[int] = mapped_column(primary_key=True)
    exam_id: Mapped[int] = mapped_column(_create_cascading_key("exams.id"), index=True)
    eye_key: Mapped[str] = mapped_column("side")
    """R, L or, where the eye is not stated, the series' UID."""
    outcome: Mapped[Outcome]
    image_ids: Mapped[list[Any]]
    """The images that the reviewer was shown, ascending."""
    marked_frames: Mapped[list[Any]]
    """Image ID and frame (from 1) of each frame with filaments. May be empty for a positive eye."""
    is_blind: Mapped[bool]
    """The model's result was hidden, or there was none."""
    is_sampled: Mapped[bool]
    """The labelling queue sampled the exam at random. Unbiased metrics use only these reviews."""
    note: Mapped[str]
    is_current: Mapped[bool]
    """False once a later review of the eye has replaced it."""
    created_at: Mapped[datetime.datetime]
    author: Mapped[str]


class Role(StrEnum):
    REVIEWER = "reviewer"
    ADMINISTRATOR = "administrator"


class Account(Base):
    """A console user."""

    __tablename__ = "accounts"
    name: Mapped[str] = mapped_column(primary_key=True)
    role: Mapped[Role]
    password_hash: Mapped[str]
    created_at: Mapped[datetime.datetime]
    full_name: Mapped[str] = mapped_column(server_default="")
    """A DICOM person name, `family^given`, or empty."""
    directory_id: Mapped[str | None] = mapped_column(index=True, unique=True)
    """The LDAP entry's objectGUID or entryUUID. None for a local account, which alone has a password hash."""


class Revision(Base):
    __tablename__ = "revisions"
    __table_args__ = (UniqueConstraint("exam_id", "number"), {"sqlite_autoincrement": True})
    id: Mapped[int] = mapped_column(primary_key=True)
    exam_id: Mapped[int] = mapped_column(ForeignKey("exams.id"))
    number: Mapped[int]
    image_ids: Mapped[list[Any]]
    """The frozen inputs."""
    missing_objects: Mapped[list[Any]] = mapped_column(server_default="[]")
    """The `MissingObject` values that counted against the exam when its inputs were frozen."""
    is_requested: Mapped[bool]
    """Made by `reprocess`, not by a change of images."""
    is_signed: Mapped[bool] = mapped_column(default=False, server_default=sa.false())
    """Made by a sign-off. Its analysis is a copy of the previous one, and no model runs."""
    created_at: Mapped[datetime.datetime]

    exam: Mapped[Exam] = relationship(back_populates="revisions")
    jobs: Mapped[list[Job]] = relationship(back_populates="revision", cascade="all, delete-orphan")
    analyses: Mapped[list[Analysis]] = relationship(back_populates="revision", cascade="all, delete")

    @property
    def reported_analysis(self) -> Analysis | None:
        return next((analysis for analysis in self.analyses if analysis.mode is Mode.ACTIVE), None)


class Mode(StrEnum):
    ACTIVE = "active"
    SHADOW = "shadow"


class JobState(StrEnum):
    QUEUED = "queued"
    """Includes running jobs, which have an unexpired lease."""
    UNRELEASED = "unreleased"
    """An old exam past the daily limit."""
    INCOMPLETE = "incomplete"
    """A reported exam that has lost files. Its report stays in effect until they are received again."""
    FAILED = "failed"


class Job(Base):
    """Report a revision, or compare two instances with one UID. Success deletes the row."""

    __tablename__ = "jobs"
    __table_args__ = (
        Index(None, "state", "is_held", "task", "priority", "id"),
        _create_partial_index("lease IS NOT NULL", "lease"),
        {"sqlite_autoincrement": True},
    )
    id: Mapped[int] = mapped_column(primary_key=True)
    state: Mapped[JobState] = mapped_column(default=JobState.QUEUED)
    priority: Mapped[int]
    """Lowest first."""
    task: Mapped[Task | None]
    """None if the job needs no model: a comparison or a signed revision."""
    exam_id: Mapped[int | None] = mapped_column(ForeignKey("exams.id"), index=True)
    revision_id: Mapped[int | None] = mapped_column(ForeignKey("revisions.id"), index=True)
    image_id: Mapped[int | None] = mapped_column(ForeignKey("images.id"), index=True)
    is_held: Mapped[bool] = mapped_column(default=False)
    """Mirrors `HeldExam`, so that a claim need not scan the jobs on hold."""
    attempts: Mapped[int] = mapped_column(default=0)
    uncounted_attempts: Mapped[int] = mapped_column("excused", default=0)
    """Attempts ended by an external SIGKILL. They do not count towards `analysis.max_attempts`."""
    available_at: Mapped[datetime.datetime]
    """The end of a back-off or, while it runs, of its lease."""
    lease: Mapped[str | None]
    """Begins with the name of the worker's process."""
    error: Mapped[str] = mapped_column(default="")

    revision: Mapped[Revision | None] = relationship(back_populates="jobs")


class ShadowJob(Base):
    """Score a revision with its task's shadow model. Separate from `Job`, so that it delays no report."""

    __tablename__ = "shadow_jobs"
    revision_id: Mapped[int] = mapped_column(_create_cascading_key("revisions.id"), primary_key=True)
    task: Mapped[Task]
    attempts: Mapped[int] = mapped_column(server_default="0")
    available_at: Mapped[datetime.datetime]
    """The end of a lease."""


class RegisteredBundle(Base):
    __tablename__ = "bundles"
    __table_args__ = (UniqueConstraint("name", "version"),)
    id: Mapped[int] = mapped_column(primary_key=True)
    name: Mapped[str]
    version: Mapped[int]
    task: Mapped[Task]
    sha256: Mapped[str] = mapped_column(unique=True)
    """Also the name of its directory."""
    is_demonstration: Mapped[bool]
    created_at: Mapped[datetime.datetime]

    def __str__(self) -> str:
        return f"{self.name}:{self.version}"


class Activation(Base):
    """The latest row for a task and mode names the active bundle."""

    __tablename__ = "activations"
    id: Mapped[int] = mapped_column(primary_key=True)
    task: Mapped[Task]
    mode: Mapped[Mode] = mapped_column(default=Mode.ACTIVE)
    bundle_id: Mapped[int | None] = mapped_column(ForeignKey("bundles.id"))
    is_withdrawn: Mapped[bool] = mapped_column(default=False)
    """Rolled back: the previous row applies again."""
    created_at: Mapped[datetime.datetime]
    author: Mapped[str]


class ThresholdSet(Base):
    """A bundle's latest set is the current one."""

    __tablename__ = "threshold_sets"
    __table_args__ = (UniqueConstraint("bundle_id", "version"),)
    id: Mapped[int] = mapped_column(primary_key=True)
    bundle_id: Mapped[int] = mapped_column(ForeignKey("bundles.id"))
    version: Mapped[int]
    values: Mapped[dict[str, Any]]
    devices: Mapped[list[Any] | None]
    """The serialized devices that were validated or calibrated at this site."""
    note: Mapped[str]
    created_at: Mapped[datetime.datetime]
    author: Mapped[str]


class TrainingPatient(Base):
    __tablename__ = "training_patients"
    bundle_id: Mapped[int] = mapped_column(ForeignKey("bundles.id"), primary_key=True)
    source: Mapped[str] = mapped_column(primary_key=True)
    patient: Mapped[str] = mapped_column(primary_key=True)
    split: Mapped[str]


class StoredFeatures(Base):
    """The `ImageFeatures` that a bundle extracted from one image, cached for later revisions."""

    __tablename__ = "readings"
    image_id: Mapped[int] = mapped_column(ForeignKey("images.id"), primary_key=True)
    bundle_id: Mapped[int] = mapped_column(ForeignKey("bundles.id"), primary_key=True)
    part: Mapped[str] = mapped_column(primary_key=True)
    """The software version, the backend, and the frame number or a hash of a split volume's IDs."""
    features: Mapped[bytes]
    rejection_reason: Mapped[str | None] = mapped_column("problem")
    reason_code: Mapped[str | None]
    distance: Mapped[float]
    quality: Mapped[float]
    signature: Mapped[bytes | None]
    right_eye_score: Mapped[float | None]
    """Both are None in rows from releases before 0.2.0."""


class Analysis(Base):
    __tablename__ = "analyses"
    __table_args__ = (UniqueConstraint("revision_id", "mode", "bundle_id"),)
    id: Mapped[int] = mapped_column(primary_key=True)
    revision_id: Mapped[int] = mapped_column(ForeignKey("revisions.id"))
    mode: Mapped[Mode]
    bundle_id: Mapped[int | None] = mapped_column(ForeignKey("bundles.id"), index=True)
    threshold_set_id: Mapped[int | None] = mapped_column(ForeignKey("threshold_sets.id"))
    software_version: Mapped[str]
    backend: Mapped[str] = mapped_column("form", server_default="float32")
    """The inference backend that produced the features."""
    scores: Mapped[list[Any]] = mapped_column(deferred=True)
    """The raw scores of each result."""
    results: Mapped[list[Any]]
    """Without the measurements that a sign-off rejects."""
    unfiltered_results: Mapped[list[Any] | None] = mapped_column(sa.JSON(none_as_null=True))
    """`results` with the rejected measurements; None if none is rejected. The signing form needs them."""
    study_attributes: Mapped[dict[str, Any] | None] = mapped_column(deferred=True)
    """For a signed revision after retention has removed the files. None in rows from before release 0.2.0."""
    failure: Mapped[str | None]
    created_at: Mapped[datetime.datetime]

    revision: Mapped[Revision] = relationship(back_populates="analyses")
    bundle: Mapped[RegisteredBundle | None] = relationship()
    threshold_set: Mapped[ThresholdSet | None] = relationship()
    objects: Mapped[list[ReportObject]] = relationship(order_by="ReportObject.id")


class AnalysedEye(Base):
    """A summary of one of an analysis's results, for queries over many exams."""

    __tablename__ = "eye_results"
    __table_args__ = (
        Index(None, "bundle_id", "is_latest", "id"),
        Index(None, "mode", "is_latest", "uncertainty"),
        {"sqlite_autoincrement": True},
    )
    id: Mapped[int] = mapped_column(primary_key=True)
    analysis_id: Mapped[int] = mapped_column(_create_cascading_key("analyses.id"), index=True)
    exam_id: Mapped[int] = mapped_column(_create_cascading_key("exams.id"), index=True)
    eye_key: Mapped[str] = mapped_column("side")
    """As in `Review`."""
    task: Mapped[Task]
    mode: Mapped[Mode]
    bundle_id: Mapped[int] = mapped_column(ForeignKey("bundles.id"))
    outcome: Mapped[Outcome]
    probability: Mapped[float | None]
    """The probability of disease; None for an ungradable eye."""
    uncertainty: Mapped[float]
    """From 0 to 1; at least 0.5 if and only if the eye is indeterminate."""
    is_latest: Mapped[bool]
    """Active: from the exam's latest report. Shadow: from this bundle's latest analysis of the exam."""
    created_at: Mapped[datetime.datetime]

    devices: Mapped[list[EyeDevice]] = relationship(cascade="all, delete-orphan", passive_deletes=True)


class EyeDevice(Base):
    """Statistics of one device's images of an analysed eye. An eye may have several devices."""

    __tablename__ = "eye_devices"
    __table_args__ = (Index(None, "device", "eye_id"),)
    eye_id: Mapped[int] = mapped_column(_create_cascading_key("eye_results.id"), primary_key=True)
    device: Mapped[str] = mapped_column(primary_key=True)
    modality: Mapped[Modality] = mapped_column(primary_key=True)
    image_count: Mapped[int] = mapped_column("pictures")
    rejected: Mapped[int]
    """The count of images with a rejection reason."""
    distance: Mapped[float | None]
    """The images' median distance from the training images; None if none has a feature vector."""


class DriftBaseline(Base):
    """A user accepted a device's current results; drift is measured from `accepted_at`."""

    __tablename__ = "drift_baselines"
    key: Mapped[str] = mapped_column(primary_key=True)
    """A hash of bundle, device and modality."""
    accepted_at: Mapped[datetime.datetime]


class ReportObject(Base):
    """An SR, key object selection or PDF, written before its first send so that a retry is idempotent."""

    __tablename__ = "report_objects"
    __table_args__ = (_create_partial_index("file IS NOT NULL", "file"),)
    id: Mapped[int] = mapped_column(primary_key=True)
    analysis_id: Mapped[int] = mapped_column(ForeignKey("analyses.id"), index=True)
    report_type: Mapped[str] = mapped_column("kind")
    """Its DICOM modality: SR, KO or DOC."""
    study_uid: Mapped[str]
    series_uid: Mapped[str]
    sop_class_uid: Mapped[str]
    sop_instance_uid: Mapped[str] = mapped_column(unique=True)
    file: Mapped[str | None]
    """None once retention has removed it, which requires that no delivery is pending."""

    deliveries: Mapped[list[Delivery]] = relationship(back_populates="object")


class DeliveryState(StrEnum):
    PENDING = "pending"
    DELIVERED = "delivered"
    WITHDRAWN = "withdrawn"
    """Not to be sent: a user decided that it is based on the wrong images."""


class Delivery(Base):
    """The outbox."""

    __tablename__ = "deliveries"
    __table_args__ = (Index(None, "state", "destination", "priority", "id"),)
    id: Mapped[int] = mapped_column(primary_key=True)
    object_id: Mapped[int] = mapped_column(ForeignKey("report_objects.id"), index=True)
    exam_id: Mapped[int] = mapped_column(ForeignKey("exams.id"), index=True)
    revision: Mapped[int]
    report_type: Mapped[str] = mapped_column("kind")
    destination: Mapped[str]
    sop_class_uid: Mapped[str] = mapped_column(default="")
    """The class under which it was last sent; an SR may fall back to another."""
    priority: Mapped[int]
    state: Mapped[DeliveryState] = mapped_column(default=DeliveryState.PENDING)
    attempts: Mapped[int] = mapped_column(default=0)
    available_at: Mapped[datetime.datetime]
    """The end of a back-off or of a sender's lease."""
    delivered_at: Mapped[datetime.datetime | None]
    error: Mapped[str] = mapped_column(default="")
    failed_at: Mapped[datetime.datetime | None]
    """When `error` was recorded; None in rows from release 0.1.0."""
    unstored_attempts: Mapped[int] = mapped_column(default=0, server_default="0")
    """Attempts that are known to have stored nothing at the destination."""

    object: Mapped[ReportObject] = relationship(back_populates="deliveries")


class DestinationStatus(Base):
    """The result of the last attempt to connect to a destination."""

    __tablename__ = "destinations"
    name: Mapped[str] = mapped_column(primary_key=True)
    tried_at: Mapped[datetime.datetime]
    error: Mapped[str]


class Event(Base):
    """The audit trail. It names rows, never patients, and so outlives a purge."""

    __tablename__ = "events"
    id: Mapped[int] = mapped_column(primary_key=True)
    created_at: Mapped[datetime.datetime] = mapped_column(index=True)
    author: Mapped[str]
    action: Mapped[str]
    exam_id: Mapped[int | None] = mapped_column(index=True)
    details: Mapped[dict[str, Any]]


class Alert(Base):
    """The webhook's outbox. A row that was sent stays, so that its key is not raised again."""

    __tablename__ = "alerts"
    key: Mapped[str] = mapped_column(primary_key=True)
    alert_type: Mapped[str] = mapped_column("kind", index=True)
    exam_id: Mapped[int | None] = mapped_column(ForeignKey("exams.id"), index=True)
    text: Mapped[str]
    created_at: Mapped[datetime.datetime]
    attempts: Mapped[int] = mapped_column(default=0)
    due_at: Mapped[datetime.datetime | None] = mapped_column(index=True)
    """The end of a back-off or a lease; None once it is sent."""


class ModelLoad(Base):
    """The inference backend on which a machine's workers last loaded a bundle."""

    __tablename__ = "model_loads"
    bundle_id: Mapped[int] = mapped_column(ForeignKey("bundles.id"), primary_key=True)
    host: Mapped[str] = mapped_column(primary_key=True)
    device: Mapped[str]
    backend: Mapped[str]
    skipped_backends: Mapped[dict[str, str]] = mapped_column(sa.JSON)
    """The reason that each faster backend does not serve."""
    loaded_at: Mapped[datetime.datetime]
    error: Mapped[str] = mapped_column(server_default="")
    """Why the load failed; empty if it succeeded."""


class RunningRole(Base):
    """A heartbeat, which a supervisor updates while the role's process responds."""

    __tablename__ = "running_roles"
    process: Mapped[str] = mapped_column(primary_key=True)
    role: Mapped[str]
    seen_at: Mapped[datetime.datetime]
