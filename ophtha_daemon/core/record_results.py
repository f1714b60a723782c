"""A result for the health record, independent of HL7 v2 and FHIR. `RecordResult` is stored as JSON."""

import datetime
from dataclasses import dataclass, field
from enum import StrEnum

from pydantic import TypeAdapter

from ophtha_daemon.core.results import Eye


class OrderStatus(StrEnum):
    """The status that a message gives its order: one report in the record, which later messages update."""

    PRELIMINARY = "preliminary"
    FINAL = "final"
    CORRECTED = "corrected"
    CANCELLED = "cancelled"
    """A preliminary result that another order replaces."""
    RETRACTED = "retracted"
    """The result used images that have left the exam, possibly another patient's."""

    @property
    def is_signed(self) -> bool:
        return self in (OrderStatus.FINAL, OrderStatus.CORRECTED)

    @property
    def is_closed(self) -> bool:
        return self in (OrderStatus.CANCELLED, OrderStatus.RETRACTED)


class Interpretation(StrEnum):
    NORMAL = "normal"
    ABNORMAL = "abnormal"
    CRITICAL = "critical"
    UNKNOWN = "unknown"
    """Indeterminate, ungradable or not analysed."""


@dataclass(frozen=True)
class Concept:
    code: str
    scheme: str
    """A DICOM coding scheme designator."""
    text: str


@dataclass(frozen=True)
class Observation:
    concept: Concept
    """It includes the eye, because many records file observations by code alone."""
    sub_id: str
    """Distinguishes series without laterality. It is stable across revisions."""
    eye: Eye | None
    value: Concept | float
    unit: str = ""
    """The UCUM code of a number."""
    standard_concept: Concept | None = None
    interpretation: Interpretation | None = None
    notes: tuple[str, ...] = ()

    @property
    def key(self) -> str:
        """Identifies the observation within its order."""
        return f"{self.concept.code}-{self.sub_id}"


@dataclass(frozen=True)
class Patient:
    id: str
    issuer: str
    """As `read_issuer` returns it."""
    name: str
    """A DICOM person name."""
    display_name: str
    birth_date: str
    sex: str


@dataclass(frozen=True)
class Signer:
    account: str
    name: str
    """A DICOM person name."""
    display_name: str


@dataclass(frozen=True)
class RecordResult:
    """One revision, for one accession number."""

    concept: Concept
    patient: Patient
    accession_number: str
    study_uids: tuple[str, ...]
    date: datetime.date | None
    text_lines: tuple[str, ...]
    observations: tuple[Observation, ...]
    algorithm: str
    signer: Signer | None
    is_demonstration: bool

    @property
    def has_finding(self) -> bool:
        diseased = Interpretation.ABNORMAL, Interpretation.CRITICAL
        return any(observation.interpretation in diseased for observation in self.observations)


RECORD_RESULT = TypeAdapter(RecordResult)


@dataclass(frozen=True)
class OutgoingMessage:
    """A result as one destination must receive it, given the messages that it has received before."""

    id: str
    order_id: str
    status: OrderStatus
    created_at: datetime.datetime
    result: RecordResult
    removed: tuple[Observation, ...] = ()
    """Observations of previous messages that are no longer valid."""
    pdf: bytes | None = field(default=None, repr=False)
