"""The `[[hl7]]` and `[[fhir]]` settings: health records that receive results."""

from typing import Annotated, Self
from urllib.parse import urlsplit

from pydantic import Field, SecretStr, model_validator

from ophtha_daemon.core.setting_types import (
    BaseUrl,
    BearerToken,
    DestinationName,
    Host,
    OptionalUrl,
    Port,
    SettingsSection,
    is_loopback,
)


def is_exposed(url: str) -> bool:
    """Return whether requests to `url` cross a network unencrypted."""
    parts = urlsplit(url)
    return parts.scheme == "http" and not is_loopback(parts.hostname or "")


class Hl7Destination(SettingsSection):
    """A receiver of ORU^R01 messages over MLLP. `^` separates the components of the four HD values."""

    name: DestinationName = "hl7"
    host: Host
    port: Port
    tls: bool = False
    certificate_name: str = ""
    sending_facility: str = ""
    receiving_application: str = ""
    receiving_facility: str = ""
    assigning_authority: str = ""
    """For patient IDs whose images state no issuer."""
    pdf: bool = False

    @property
    def address(self) -> str:
        return f"{self.host}:{self.port}"

    def __str__(self) -> str:
        return f"{self.name} ({self.address})"


class FhirDestination(SettingsSection):
    """A FHIR R4 server that receives transactions."""

    name: DestinationName = "fhir"
    url: BaseUrl
    token: BearerToken = SecretStr("")
    token_url: OptionalUrl = ""
    client_id: str = ""
    client_secret: SecretStr = SecretStr("")
    scope: str = ""
    patient_systems: dict[str, Annotated[str, Field(pattern=r"^[a-z]+:[!-~]+$")]] = {}  # noqa: RUF012
    """The identifier system of patient IDs, by issuer. The key "" is for images that state none."""
    conditional_update: bool = False
    """For a server that does not let a client choose resource IDs."""
    pdf: bool = False

    @model_validator(mode="after")
    def _check_credentials(self) -> Self:
        client = self.token_url, self.client_id, self.client_secret
        if any(client) and (self.token or not all(client)):
            raise ValueError("set token_url, client_id and client_secret, or token, or neither")
        if (self.token or self.token_url) and (is_exposed(self.url) or is_exposed(self.token_url)):
            raise ValueError("credentials need https in url and token_url, except on a loopback address")
        return self

    @property
    def address(self) -> str:
        return self.url

    def __str__(self) -> str:
        return f"{self.name} ({self.url})"


RecordDestination = Hl7Destination | FhirDestination
