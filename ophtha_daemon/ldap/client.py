"""LDAP connections: always over verified TLS, within a deadline, and only to the configured servers."""

import asyncio
import os
import ssl
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from anyldap import ldap
from anyldap.ldap.ldapobject import SimpleLDAPObject as Connection

from ophtha_daemon.core.ldap_settings import LdapSettings
from ophtha_daemon.core.settings import TlsSettings
from ophtha_daemon.dicom import tls
from ophtha_daemon.models.errors import OphthaError

type Operation[T] = Callable[[Connection], Awaitable[T]]


class DirectoryError(OphthaError):
    """An outage or a misconfiguration. The message contains no user name and no password."""


@dataclass(frozen=True)
class Entry:
    dn: str
    attributes: dict[str, list[bytes]]
    """Keyed by lower-case name."""

    def get_bytes(self, attribute: str) -> bytes:
        """Of several values, return the smallest, because their order is undefined."""
        return min(self.attributes.get(attribute.lower(), ()), default=b"")

    def get_text(self, attribute: str) -> str:
        return self.get_bytes(attribute).decode(errors="replace")


class LdapClient:
    def __init__(self, settings: LdapSettings, home_directory: Path) -> None:
        self.settings, self._home_directory = settings, home_directory
        self._urls = settings.urls

    async def run_with_failover[T](self, operation: Operation[T]) -> T:
        """Run `operation` on the first server that works, starting with the last one that did."""
        errors = []
        for url in self._urls:
            try:
                result = await self.run_on_server(url, operation)
            except DirectoryError as error:
                errors.append(str(error))
            else:
                self._urls = tuple(dict.fromkeys((url, *self._urls)))
                return result
        raise DirectoryError(" ".join(errors))

    async def run_on_server[T](self, url: str, operation: Operation[T]) -> T:
        try:
            connection = Connection(url, ssl_context=self._tls_context)
            connection.referrals = 0
            async with asyncio.timeout(self.settings.timeout_seconds), connection:
                if url.startswith("ldap:"):
                    await _start_tls(connection)
                return await operation(connection)
        except DirectoryError as error:
            raise DirectoryError(f"{url}: {error}.") from None
        except Exception as error:  # The BER decoder raises arbitrary types for another protocol's data.
            raise DirectoryError(f"{url}: {self._describe_error(error)}.") from None

    async def bind_search_account(self, connection: Connection) -> None:
        """Without `ldap.bind_dn`, the connection stays anonymous."""
        if self.settings.bind_dn and not await try_bind(
            connection, self.settings.bind_dn, self._read_password()
        ):
            raise DirectoryError("ldap.bind_dn or its password is wrong, empty or expired")

    @cached_property
    def _tls_context(self) -> ssl.SSLContext:
        try:
            context = tls.build_client_context(
                TlsSettings(authorities=self.settings.authorities), self._home_directory
            )
        except OphthaError:
            raise DirectoryError("ldap.authorities is not a readable PEM (Base-64) file") from None
        context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN  # An issuing CA suffices without its root.
        return context

    def _read_password(self) -> str:
        """The file is read for every bind, so that a new password needs no restart."""
        if not self.settings.bind_password_file:
            return self.settings.bind_password.get_secret_value()
        try:
            return (self._home_directory / self.settings.bind_password_file).read_text("utf-8-sig").strip()
        except OSError as error:
            raise DirectoryError(f"ldap.bind_password_file cannot be read ({error.strerror})") from None
        except UnicodeDecodeError:
            raise DirectoryError("ldap.bind_password_file is not UTF-8 text; save it as UTF-8") from None

    def _describe_error(self, error: BaseException) -> str:
        """Omit the server's diagnostic message, which can quote the request."""
        match error:
            case TimeoutError():
                return f"no response within {self.settings.timeout_seconds:g} s"
            case ssl.SSLCertVerificationError():
                reason = error.verify_message.rstrip(".")
                return f"its certificate is not trusted ({reason}); check ldap.authorities and the host name"
            case ssl.SSLError():
                return tls.describe_failure(error)
            case ldap.SERVER_DOWN() | OSError() if error.__cause__:
                return self._describe_error(error.__cause__)
            case OSError(errno=int(number)):
                return f"cannot connect ({os.strerror(number) if number > 0 else 'unknown host'})"
            case ldap.NO_SUCH_OBJECT() | ldap.INVALID_DN_SYNTAX() | ldap.REFERRAL():
                return f"it does not hold ldap.base_dn, or hides it from ldap.bind_dn ({error.desc})"
            case ldap.LDAPError():
                return f"the request failed ({error.desc})"
        return f"the connection failed ({type(error).__name__}); check the scheme and port in ldap.urls"


async def try_bind(connection: Connection, dn: str, password: str) -> bool:
    """Return whether the server accepts `password`."""
    # Servers accept an empty password as an anonymous bind (RFC 4513, 5.1.2), and some truncate at NUL.
    if not password.strip() or "\0" in password:
        return False
    try:
        await connection.simple_bind_s(dn, password)
    except ldap.INVALID_CREDENTIALS, ldap.INAPPROPRIATE_AUTH, ldap.INVALID_DN_SYNTAX:
        return False
    return True


async def search_entries(
    connection: Connection, base_dn: str, scope: int, search_filter: str, attributes: Sequence[str]
) -> list[Entry]:
    """Return the matching entries. Raise `ldap.SIZELIMIT_EXCEEDED` for more than one."""
    results = await connection.search_ext_s(base_dn, scope, search_filter, attributes, sizelimit=1)
    return [
        Entry(dn, {name.lower(): values for name, values in result.items()})
        for dn, result in results
        if dn and isinstance(result, dict)  # The other results are references to other servers.
    ]


async def _start_tls(connection: Connection) -> None:
    try:
        await connection.start_tls_s()
    except ldap.PROTOCOL_ERROR, ldap.UNAVAILABLE:
        raise DirectoryError("it does not offer StartTLS; install a certificate there") from None
