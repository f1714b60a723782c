"""The settings schema, loaded from `ophtha.toml` and `OPHTHA_<SECTION>__<KEY>` variables."""

import datetime
import os
import socket
import tomllib
from itertools import permutations
from pathlib import Path
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import AfterValidator, BaseModel, Field, ValidationError, model_validator
from pydantic.types import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, SecretStr
from pydantic_core import ErrorDetails
from pydantic_settings import BaseSettings, PydanticBaseSettingsSource, SettingsConfigDict, SettingsError

from ophtha_daemon.core.backoff import compute_backoff_seconds
from ophtha_daemon.core.ldap_settings import LdapSettings
from ophtha_daemon.core.record_settings import FhirDestination, Hl7Destination, RecordDestination
from ophtha_daemon.core.setting_types import (
    BaseUrl,
    BearerToken,
    DestinationName,
    Host,
    Port,
    SettingsSection,
    is_loopback,
)
from ophtha_daemon.core.watch_settings import WatchSettings
from ophtha_daemon.models.errors import OphthaError
from ophtha_daemon.models.findings import Region

ENVIRONMENT_PREFIX = "OPHTHA_"


def _check_ae_title(title: str) -> str:
    title = title.strip()
    if not 0 < len(title) <= 16 or not title.isascii() or not title.isprintable() or "\\" in title:
        raise ValueError("an AE title is 1 to 16 ASCII characters, with no backslash")
    return title


def _check_attribute(name: str) -> str:
    from pydicom.tag import Tag  # Slow to import, and only routes need it.

    try:
        Tag(name)
    except ValueError, OverflowError:
        raise ValueError(f'"{name}" is neither a DICOM keyword nor a tag such as "00081090"') from None
    return name


AeTitle = Annotated[str, AfterValidator(_check_ae_title)]
Attribute = Annotated[str, AfterValidator(_check_attribute)]
SrClass = Literal["comprehensive-3d", "comprehensive", "enhanced"]


class SiteSettings(SettingsSection):
    demonstration: bool = False
    organisation: Annotated[str, Field(max_length=64, pattern=r"^[^\\\x00-\x1f]*$")] = ""


class Source(SettingsSection):
    """A DICOM node that sends images."""

    ae_title: AeTitle
    host: Host


class DicomServer(Source):
    """A DICOM node to which Ophtha connects."""

    port: Port
    tls: bool = False
    certificate_name: str = ""

    def __str__(self) -> str:
        return f"{self.ae_title}@{self.host}:{self.port}"


class Peer(DicomServer):
    """A DICOM node that sends images and receives reports."""

    sr_class: SrClass = "comprehensive-3d"
    commitment: bool = False
    retrieve: Literal["auto", "get", "move", "never"] = "auto"

    @property
    def name(self) -> str:
        return self.ae_title


class WebDestination(SettingsSection):
    """A DICOMweb server that receives reports by STOW-RS."""

    name: DestinationName
    url: BaseUrl
    username: str = ""
    password: SecretStr = SecretStr("")
    token: BearerToken = SecretStr("")
    sr_class: SrClass = "comprehensive-3d"

    @model_validator(mode="after")
    def _check_credentials(self) -> Self:
        if bool(self.username) != bool(self.password) or (self.token and self.username):
            raise ValueError("set username and password, or token, or neither")
        return self

    def __str__(self) -> str:
        return f"{self.name} ({self.url})"


Destination = Peer | WebDestination | RecordDestination


class TlsSettings(SettingsSection):
    """PEM file paths, absolute or relative to the home directory."""

    certificate: str = ""
    key: str = ""
    authorities: str = ""


class ListenerSettings(SettingsSection):
    ae_title: AeTitle = "OPHTHA"
    host: Host = "0.0.0.0"
    port: Port = 11112
    tls: bool = False
    require_client_certificate: bool = False
    max_associations: PositiveInt = 64
    timeout_seconds: PositiveFloat = 60


class DatabaseSettings(SettingsSection):
    url: str = ""
    timeout_seconds: Annotated[float, Field(gt=0, le=86_400)] = 30


class GroupingSettings(SettingsSection):
    quiet_seconds: NonNegativeFloat = 30
    placeholder_patient_ids: tuple[str, ...] = (
        *("UNKNOWN", "UNK", "ANONYMOUS", "ANONYMIZED", "ANON", "NONE", "NULL", "N/A"),
        *("NO ID", "TEST", "TEMP", "EMERGENCY", "DEFAULT"),
    )


class AnalysisSettings(SettingsSection):
    device: Annotated[str, Field(pattern=r"^(auto|cpu|cuda(:\d+)?)$")] = "auto"
    lease_seconds: PositiveFloat = 30
    deadline_seconds: PositiveFloat = 3600
    max_attempts: PositiveInt = 3
    batch_size: Annotated[int, Field(ge=0, le=64, alias="exams_at_once")] = 0
    glaucoma_window: tuple[datetime.time, datetime.time] | None = None

    def allows_glaucoma_at(self, time: datetime.time) -> bool:
        if self.glaucoma_window is None:
            return True
        start, end = self.glaucoma_window
        return start <= time < end if start < end else time >= start or time < end


class DeliverySettings(SettingsSection):
    timeout_seconds: PositiveFloat = 30
    max_backoff_seconds: Annotated[PositiveFloat, Field(alias="longest_backoff_seconds")] = 60
    commitment_seconds: PositiveFloat = 600

    def compute_backoff(self, failure_count: int) -> float:
        return compute_backoff_seconds(failure_count, self.max_backoff_seconds)


class RetrievalSettings(SettingsSection):
    modalities: tuple[Annotated[str, Field(pattern=r"^[A-Z0-9_]{1,16}$")], ...] = ("OP", "OPT", "CFM")
    timeout_seconds: PositiveFloat = 300


class BacklogSettings(SettingsSection):
    age_days: NonNegativeInt = 14
    daily_limit: NonNegativeInt = 100


class StorageSettings(SettingsSection):
    min_free_megabytes: NonNegativeInt = 1024
    backlog_gigabytes: PositiveFloat = 50
    retention_days: NonNegativeFloat = 30


class MonitoringSettings(SettingsSection):
    host: Host = "127.0.0.1"
    port: Annotated[int, Field(ge=0, le=65535)] = 9712
    webhook_url: Annotated[str, Field(pattern=r"^(https?://[^\s/@]+(/[!-~]*)?)?$")] = ""
    link: str = ""
    stuck_seconds: PositiveFloat = 600


class ConsoleSettings(SettingsSection):
    host: Host = "127.0.0.1"
    port: Annotated[int, Field(ge=0, le=65535)] = 8712
    tls: bool = False
    session_minutes: PositiveInt = 30

    @property
    def url(self) -> str:
        host = socket.gethostname() if self.host in ("0.0.0.0", "::") else self.host
        return f"http{'s' * self.tls}://{f'[{host}]' if ':' in host else host}:{self.port}/"

    @model_validator(mode="after")
    def _check_tls_or_loopback(self) -> Self:
        if not (self.tls or is_loopback(self.host)):
            raise ValueError("a non-loopback host needs console.tls to encrypt passwords")
        return self


class LimitSettings(SettingsSection):
    object_megabytes: PositiveInt = 2048
    frame_megapixels: PositiveInt = 100
    frames: PositiveInt = 10_000


class Route(SettingsSection):
    """A routing rule. All of its conditions must hold, and the first matching route is used."""

    calling_ae: str = "*"
    tags: dict[Attribute, str] = Field(default_factory=dict)
    treat_as: Literal["fundus", "oct", "ivcm", "ignore"] | None = None
    eye_from: Attribute | None = None
    region: Region | None = None

    @model_validator(mode="after")
    def _check_has_action(self) -> Self:
        if not (self.treat_as or self.eye_from or self.region):
            raise ValueError("a route needs treat_as, eye_from or region")
        return self


class Settings(BaseSettings):
    model_config = SettingsConfigDict(
        env_prefix=ENVIRONMENT_PREFIX, env_nested_delimiter="__", extra="forbid", frozen=True
    )

    site: SiteSettings = SiteSettings()
    listener: ListenerSettings = ListenerSettings()
    peers: tuple[Peer, ...] = ()
    sources: tuple[Source, ...] = ()
    watch: tuple[WatchSettings, ...] = ()
    worklists: tuple[DicomServer, ...] = ()
    dicomweb: tuple[WebDestination, ...] = ()
    hl7: tuple[Hl7Destination, ...] = ()
    fhir: tuple[FhirDestination, ...] = ()
    tls: TlsSettings = TlsSettings()
    database: DatabaseSettings = DatabaseSettings()
    grouping: GroupingSettings = GroupingSettings()
    analysis: AnalysisSettings = AnalysisSettings()
    delivery: DeliverySettings = DeliverySettings()
    retrieval: RetrievalSettings = RetrievalSettings()
    backlog: BacklogSettings = BacklogSettings()
    storage: StorageSettings = StorageSettings()
    monitoring: MonitoringSettings = MonitoringSettings()
    console: ConsoleSettings = ConsoleSettings()
    ldap: LdapSettings = LdapSettings()
    limits: LimitSettings = LimitSettings()
    routes: tuple[Route, ...] = ()

    @classmethod
    def settings_customise_sources(cls, *_: Any, **sources: Any) -> tuple[PydanticBaseSettingsSource, ...]:
        return sources["env_settings"], sources["init_settings"]

    @property
    def destinations(self) -> tuple[Destination, ...]:
        return (*self.peers, *self.dicomweb, *self.record_destinations)

    @property
    def record_destinations(self) -> tuple[RecordDestination, ...]:
        """The health records, which receive results as messages."""
        return (*self.hl7, *self.fhir)

    @property
    def dicom_destination_names(self) -> list[str]:
        """The destinations that receive DICOM objects."""
        return [peer.name for peer in self.peers] + [web.name for web in self.dicomweb]

    @property
    def record_destination_names(self) -> list[str]:
        return [destination.name for destination in self.record_destinations]

    @property
    def destination_names(self) -> list[str]:
        """The outbox references destinations by name, so pending reports survive an address change."""
        return [destination.name for destination in self.destinations]

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        if len(set(self.destination_names)) < len(self.destinations):
            raise ValueError("peers: each ae_title and each dicomweb, hl7 and fhir name must be unique")
        if any(Path(a.directory).is_relative_to(b.directory) for a, b in permutations(self.watch, 2)):
            raise ValueError("watch: no directory may be repeated or lie within another")
        if self.listener.tls and not self.tls.certificate:
            raise ValueError("listener.tls: it needs tls.certificate")
        if self.console.tls and not self.tls.certificate:
            raise ValueError("console.tls: it needs tls.certificate")
        if self.listener.require_client_certificate and not (self.listener.tls and self.tls.authorities):
            raise ValueError("listener.require_client_certificate: it needs listener.tls and tls.authorities")
        return self


def read_settings(path: Path) -> Settings:
    try:
        return parse_settings(tomllib.loads(path.read_text(encoding="utf-8-sig")))
    except UnicodeDecodeError:
        raise OphthaError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except tomllib.TOMLDecodeError as error:
        raise OphthaError(f'{path} is not valid TOML: {error}. Strings need "straight quotes".') from None


def parse_settings(values: dict, source_name: str = "ophtha.toml") -> Settings:
    """Validate `values` from a settings file, with environment variables taking precedence."""
    sections = set(Settings.model_fields)
    prefixed = sorted(name for name in os.environ if name.startswith(ENVIRONMENT_PREFIX))
    variables = [name for name in prefixed if "__" in name or _get_section_name(name) in sections]
    hint = f"Correct {' or '.join((source_name, *variables))}."
    if unknown := {*map(_get_section_name, variables), *values} - sections:
        name = min(unknown)
        if not isinstance(values.get(name, {}), dict | list):
            raise OphthaError(f"Key {name} needs a section header above it, such as [listener]. {hint}")
        raise OphthaError(f"Unknown settings section {name}, {_format_choices(Settings)}. {hint}")
    try:
        return Settings(**values)
    except SettingsError as error:
        raise OphthaError(f"Bad setting: {error}; a list is written as JSON. {hint}") from None
    except ValidationError as error:
        raise OphthaError(f"Bad setting {'; '.join(map(_format_error, error.errors()))}. {hint}") from None


def _get_section_name(variable: str) -> str:
    return variable.removeprefix(ENVIRONMENT_PREFIX).partition("__")[0].lower()


def _format_choices(model: type[BaseModel]) -> str:
    return f"not one of {', '.join(field.alias or name for name, field in model.model_fields.items())}"


def _format_error(error: ErrorDetails) -> str:
    """Use TOML terms and 1-based entry numbers. Values are omitted, because some are secret."""
    keys = [key for key in error["loc"] if isinstance(key, str)]
    entries = "".join(f" (entry {key + 1})" for key in error["loc"] if isinstance(key, int))
    match error["type"]:
        case "extra_forbidden":
            section: Any = Settings.model_fields[keys[0]].annotation
            message = f"unknown key, {_format_choices((*get_args(section), section)[0])}"
        case "missing":
            message = "it is missing"
        case "tuple_type":
            message = f"write each entry under [[{keys[0]}]]" if len(keys) == 1 else "write a list, in [ ]"
        case "model_type" if not entries:
            message = f"write it once, under [{keys[0]}]"
        case _:
            message = error["msg"].removeprefix("Value error, ")
    return f"{'.'.join(keys)}{entries}: {message}" if keys else message
