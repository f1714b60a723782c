"""The `[ldap]` settings section."""

import re
from typing import Annotated, Self

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, SecretStr, model_validator


def _check_url(url: str) -> str:
    match = re.fullmatch(r"(ldaps?://(?:[\w.-]+|\[[0-9a-f:]+\])(?::(\d{1,5}))?)/?", url.strip().lower())
    if not match or not 0 < int(match[2] or 1) < 2**16:
        raise ValueError("must be ldaps://HOST[:PORT], or ldap://HOST[:PORT] for StartTLS")
    return match[1]


def _check_group(dn: str) -> str:
    if "=" not in dn:
        raise ValueError('must be a distinguished name, such as "CN=Eye Clinic,OU=Groups,DC=example,DC=org"')
    return dn


GroupDn = Annotated[str, AfterValidator(_check_group)]


class LdapSettings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    urls: tuple[Annotated[str, AfterValidator(_check_url)], ...] = ()
    authorities: str = ""
    bind_dn: str = ""
    bind_password: SecretStr = SecretStr("")
    bind_password_file: str = ""
    base_dn: str = ""
    name_attribute: Annotated[str, Field(pattern=r"^[A-Za-z][A-Za-z0-9-]*$")] = "sAMAccountName"
    reviewer_groups: tuple[GroupDn, ...] = ()
    administrator_groups: tuple[GroupDn, ...] = ()
    timeout_seconds: Annotated[float, Field(gt=0, le=60)] = 5

    @model_validator(mode="after")
    def _check_completeness(self) -> Self:
        if not self.urls:
            return self
        if not self.base_dn or not (self.reviewer_groups or self.administrator_groups):
            raise ValueError("urls needs base_dn, and reviewer_groups or administrator_groups")
        if bool(self.bind_password) + bool(self.bind_password_file) != bool(self.bind_dn):
            raise ValueError("set bind_dn with either bind_password or bind_password_file, or none of them")
        return self
