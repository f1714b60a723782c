"""`ophtha doctor` checks of the LDAP directory. They bind only as `ldap.bind_dn`."""

import asyncio
import stat
from contextlib import suppress
from functools import partial

from anyldap import ldap

from ophtha_daemon.ldap.client import Connection, DirectoryError, LdapClient, search_entries
from ophtha_daemon.ldap.users import is_match
from ophtha_daemon.monitoring.check_results import FAILED, OK, WARNING, CheckMessages
from ophtha_daemon.store.accounts import list_accounts
from ophtha_daemon.store.home import Home
from ophtha_daemon.store.tables import Role


def check_ldap(home: Home, has_database: bool) -> CheckMessages:
    settings = home.settings.ldap
    if not settings.urls:
        return
    client = LdapClient(settings, home.directory)
    for url in settings.urls:
        try:
            errors = asyncio.run(client.run_on_server(url, partial(_list_errors, client)))
        except DirectoryError as error:
            yield FAILED, str(error)
            continue
        yield from ((FAILED, f"{url}: {message}.") for message in errors)
        if not errors:
            yield OK, f"{url} answers over verified TLS, and has users and the configured groups."
    path = home.directory / settings.bind_password_file
    if path.is_file() and path.stat().st_mode & stat.S_IRWXO:
        yield FAILED, f"{path} is accessible to all users. Run `chmod o-rwx` on it."
    if has_database:
        with home.database.begin_read() as session:
            local_roles = [account.role for account in list_accounts(session) if not account.directory_id]
        if Role.ADMINISTRATOR not in local_roles:
            hint = "Run `ophtha users add NAME --role administrator`."
            yield WARNING, f"No administrator can sign in during a directory outage. {hint}"


async def _list_errors(client: LdapClient, connection: Connection) -> list[str]:
    settings = client.settings
    await client.bind_search_account(connection)
    errors = [
        f'the group "{group}" does not exist, or is hidden from ldap.bind_dn'
        for group in (*settings.administrator_groups, *settings.reviewer_groups)
        if not await is_match(connection, group, "(objectClass=*)")
    ]
    user_filter = f"(&({settings.name_attribute}=*)(|(objectGUID=*)(entryUUID=*)))"
    with suppress(ldap.SIZELIMIT_EXCEEDED):
        if not await search_entries(connection, settings.base_dn, ldap.SCOPE_SUBTREE, user_filter, ["1.1"]):
            attributes = f"{settings.name_attribute} and objectGUID or entryUUID"
            errors.append(
                f"no entry under ldap.base_dn has a readable {attributes}; check ldap.name_attribute"
            )
    return errors
