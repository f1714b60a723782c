"""The base class and the field types that several settings sections use."""

import re
from typing import Annotated

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, SecretStr


def _check_host(host: str) -> str:
    if not re.fullmatch(r"[\w.:%-]+", host):
        raise ValueError("must be a host name or an IP address only")
    return host


def _check_url(url: str) -> str:
    match = re.fullmatch(r"https?://(?:[\w.-]+|\[[0-9a-fA-F:]+\])(?::(\d{1,5}))?(/[^\s?#]*)?", url)
    if not match or int(match[1] or 0) > 65535:
        raise ValueError("must be https://HOST[:PORT]/PATH, without credentials or a query")
    return url


def _check_token(token: SecretStr) -> SecretStr:
    if not re.fullmatch(r"[!-~]*", token.get_secret_value()):
        raise ValueError('must be ASCII without spaces and without "Bearer"')
    return token


BearerToken = Annotated[SecretStr, AfterValidator(_check_token)]
DestinationName = Annotated[str, Field(pattern=r"^[\w.-]+$")]
Host = Annotated[str, AfterValidator(_check_host)]
Port = Annotated[int, Field(ge=1, le=65535)]
BaseUrl = Annotated[str, AfterValidator(lambda url: _check_url(url).rstrip("/"))]
OptionalUrl = Annotated[str, AfterValidator(lambda url: url and _check_url(url))]


def is_loopback(host: str) -> bool:
    return bool(re.fullmatch(r"localhost|::1|127(\.\d+){3}", host))


class SettingsSection(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)
