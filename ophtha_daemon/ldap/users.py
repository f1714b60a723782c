"""Finding a user's entry, role and full name, and verifying the password."""

import re
import time
import unicodedata
from dataclasses import dataclass
from typing import Self

from anyldap import ldap
from anyldap.ldap.filter import escape_filter_chars

from ophtha_daemon.core.ldap_settings import LdapSettings
from ophtha_daemon.core.person_names import build_person_name
from ophtha_daemon.ldap.client import Connection, DirectoryError, Entry, LdapClient, search_entries, try_bind
from ophtha_daemon.store.tables import Role

_MAX_NAME_LENGTH = 256
_ATTRIBUTES = (
    *("objectGUID", "entryUUID", "sn", "givenName", "displayName", "cn", "pwdLastSet", "pwdChangedTime"),
    *("userAccountControl", "accountExpires", "pwdAccountLockedTime", "nsAccountLock"),
)
_MATCHING_RULE_IN_CHAIN = "1.2.840.113556.1.4.1941"  # Active Directory's; other servers match nothing.
_ACCOUNT_DISABLED_FLAG = 0x2
_PERMANENT_LOCK_TIME = "000001010000Z"  # OpenLDAP's password policy; other values are temporary lockouts.
_FILETIME_EPOCH_SECONDS, _FILETIME_TICKS_PER_SECOND = -11_644_473_600, 10**7


@dataclass(frozen=True)
class DirectoryUser:
    directory_id: str
    """Unchanged by a rename or a move, and never reused."""
    dn: str
    name: str
    full_name: str
    password_changed_at: str
    role: Role | None
    """None if the entry is disabled or in no configured group."""

    def has_credentials_of(self, other: Self) -> bool:
        return (
            self.directory_id == other.directory_id and self.password_changed_at == other.password_changed_at
        )


async def find_user(client: LdapClient, typed_name: str) -> DirectoryUser | None:
    """Return None unless exactly one entry matches `typed_name`."""
    settings, name = client.settings, remove_domain_prefix(typed_name)
    if not 0 < len(name) <= _MAX_NAME_LENGTH or not name.isprintable():
        return None

    async def search_user(connection: Connection) -> DirectoryUser | None:
        await client.bind_search_account(connection)
        search_filter, attributes = (
            _build_name_filter(settings, name),
            (settings.name_attribute, *_ATTRIBUTES),
        )
        try:
            entries = await search_entries(
                connection, settings.base_dn, ldap.SCOPE_SUBTREE, search_filter, attributes
            )
        except ldap.SIZELIMIT_EXCEEDED:
            return None
        return await _build_user(connection, settings, entries[0]) if len(entries) == 1 else None

    return await client.run_with_failover(search_user)


async def verify_password(client: LdapClient, user: DirectoryUser, password: str) -> bool:
    return await client.run_with_failover(lambda connection: try_bind(connection, user.dn, password))


def remove_domain_prefix(typed_name: str) -> str:
    """Reduce `DOMAIN\\user` to `user`. `ldap.base_dn` determines the domain."""
    return unicodedata.normalize("NFC", typed_name).split("\\", 1)[-1].strip()


async def is_match(connection: Connection, dn: str, search_filter: str) -> bool:
    """Return whether the server holds the entry `dn`, and it matches `search_filter`."""
    try:
        return bool(await search_entries(connection, dn, ldap.SCOPE_BASE, search_filter, ["1.1"]))
    except ldap.NO_SUCH_OBJECT, ldap.INVALID_DN_SYNTAX, ldap.REFERRAL:
        return False


def _build_name_filter(settings: LdapSettings, name: str) -> str:
    conditions = [(settings.name_attribute, name)]
    user, _, domain = name.rpartition("@")
    if user and domain:
        conditions.append(("userPrincipalName", name))
        # Active Directory also accepts the account name with the domain's DNS name.
        if domain.lower() == ".".join(re.findall(r"\bdc\s*=\s*([^,\s]+)", settings.base_dn.lower())):
            conditions.append((settings.name_attribute, user))
    return _build_any_filter(*conditions)


def _build_any_filter(*conditions: tuple[str, str]) -> str:
    return f"(|{''.join(f'({attribute}={escape_filter_chars(value)})' for attribute, value in conditions)})"


async def _build_user(connection: Connection, settings: LdapSettings, entry: Entry) -> DirectoryUser:
    directory_id = entry.get_bytes("objectGUID").hex() or entry.get_text("entryUUID").lower()
    if not directory_id or not (name := entry.get_text(settings.name_attribute)):
        raise DirectoryError(
            f"ldap.bind_dn cannot read objectGUID or entryUUID, and {settings.name_attribute}"
        )
    password_changed_at = entry.get_text("pwdLastSet") or entry.get_text("pwdChangedTime")
    role = None if _is_disabled(entry) else await _find_role(connection, settings, entry)
    return DirectoryUser(directory_id, entry.dn, name, _get_full_name(entry), password_changed_at, role)


def _get_full_name(entry: Entry) -> str:
    family, given = entry.get_text("sn"), entry.get_text("givenName")
    if family and given:
        return build_person_name(family, given)
    return build_person_name(entry.get_text("displayName") or entry.get_text("cn") or family)


def _is_disabled(entry: Entry) -> bool:
    """A bind would fail too, but a session is rechecked without the password."""
    expiry_ticks = int(entry.get_text("accountExpires") or 0)
    return bool(
        int(entry.get_text("userAccountControl") or 0) & _ACCOUNT_DISABLED_FLAG
        or 0 < expiry_ticks < (time.time() - _FILETIME_EPOCH_SECONDS) * _FILETIME_TICKS_PER_SECOND
        or entry.get_text("pwdAccountLockedTime") == _PERMANENT_LOCK_TIME
        or entry.get_text("nsAccountLock").lower() == "true"
    )


async def _find_role(connection: Connection, settings: LdapSettings, entry: Entry) -> Role | None:
    """The server evaluates each filter, so distinguished names are compared by its own rules."""
    member_filter = _build_any_filter(
        ("member", entry.dn),
        ("uniqueMember", entry.dn),
        ("memberUid", entry.get_text(settings.name_attribute)),
    )
    roles = {Role.ADMINISTRATOR: settings.administrator_groups, Role.REVIEWER: settings.reviewer_groups}
    for role, groups in roles.items():
        for group in groups:
            group_filter = _build_any_filter(
                ("memberOf", group), (f"memberOf:{_MATCHING_RULE_IN_CHAIN}:", group)
            )
            if await is_match(connection, entry.dn, group_filter) or await is_match(
                connection, group, member_filter
            ):
                return role
    return None
