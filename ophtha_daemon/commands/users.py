"""`ophtha users`."""

import sys
from typing import Annotated, Literal

import typer

from ophtha_daemon.commands.context import AsJson, open_home, print_json, print_table
from ophtha_daemon.core.person_names import parse_full_name
from ophtha_daemon.models.errors import OphthaError

app = typer.Typer(no_args_is_help=True, help="Manage the console's accounts.")

Name = Annotated[str, typer.Argument(metavar="NAME")]
RoleName = Literal["reviewer", "administrator"]
_FULL_NAME_HELP = 'The name on signed reports, as "Family, Given".'


@app.command("add")
def add_user(
    context: typer.Context,
    name: Name,
    role: Annotated[
        RoleName, typer.Option(help="An administrator can also resolve holds and requeue exams.")
    ] = "reviewer",
    full_name: Annotated[str, typer.Option(help=_FULL_NAME_HELP)] = "",
    is_same_person: Annotated[
        bool, typer.Option("--same-person", help="Take over the reviews and sign-offs of a removed NAME.")
    ] = False,
) -> None:
    """Create a local account. The password is prompted for, or read from standard input.

    Example: ophtha users add pacs-admin --role administrator
    """
    from ophtha_daemon.store import accounts
    from ophtha_daemon.store.tables import Role

    database, person_name = open_home(context).database, parse_full_name(full_name)
    with database.begin_read() as session:
        accounts.check_name_available(session, name)
        if not is_same_person:
            accounts.check_name_has_no_authorship(session, name)
    password = _read_password()
    with database.begin_write() as session:
        account = accounts.add_account(session, name, Role(role), password, person_name)
    print(f"{account.name} can now sign in to the console as {account.role}.")


@app.command("list")
def list_users(context: typer.Context, as_json: AsJson = False) -> None:
    """List the local accounts, and the directory users who have signed in.

    Example: ophtha users list --json
    """
    from ophtha_daemon.reports.messages import format_person_name
    from ophtha_daemon.store import accounts

    with open_home(context).database.begin_read() as session:
        users = [
            {
                "name": account.name,
                "role": account.role,
                "created_at": account.created_at if as_json else f"{account.created_at:%Y-%m-%d}",
                "source": "directory" if account.directory_id else "local",
                "full_name": format_person_name(account.full_name) or None,
            }
            for account in accounts.list_accounts(session)
        ]
    if as_json:
        print_json({"users": users})
    elif users:
        print_table(("Name", "Role", "Added", "Source", "Full name"), ([*user.values()] for user in users))
    else:
        print("There are no accounts yet. Create one with `ophtha users add NAME --role administrator`.")


@app.command("password")
def change_password(context: typer.Context, name: Name) -> None:
    """Set a new password, and sign the account out. It is prompted for, or read from standard input.

    Example: ophtha users password pacs-admin
    """
    from ophtha_daemon.store import accounts

    database = open_home(context).database
    with database.begin_read() as session:
        name = accounts.get_account(session, name).name
    new_password = _read_password()
    with database.begin_write() as session:
        accounts.set_password(session, accounts.get_account(session, name), new_password)
    print(f"{name} has a new password, and is signed out everywhere.")


@app.command("role")
def change_role(context: typer.Context, name: Name, new_role: RoleName) -> None:
    """Change an account's role. It applies from the account's next request.

    Example: ophtha users role pacs-admin reviewer
    """
    from ophtha_daemon.store import accounts
    from ophtha_daemon.store.tables import Role

    with open_home(context).database.begin_write() as session:
        account = accounts.get_account(session, name)
        accounts.set_role(session, account, Role(new_role))
    print(f"{account.name} now has the role {account.role}.")


@app.command("full-name")
def change_full_name(
    context: typer.Context,
    name: Name,
    full_name: Annotated[str, typer.Argument(metavar="FULL_NAME", help=_FULL_NAME_HELP)],
) -> None:
    """Change a local account's full name. An empty one makes reports use the account name.

    Example: ophtha users full-name pacs-admin "Family, Given"
    """
    from ophtha_daemon.reports.messages import format_person_name
    from ophtha_daemon.store import accounts

    with open_home(context).database.begin_write() as session:
        account = accounts.get_account(session, name)
        accounts.set_full_name(session, account, parse_full_name(full_name))
        person_name = format_person_name(accounts.get_person_name(session, name))
    print(f'{account.name} now signs reports as "{person_name}".')


@app.command("remove")
def remove_user(context: typer.Context, name: Name) -> None:
    """Remove an account and sign it out. Its reviews and audit events are retained under its name.

    Example: ophtha users remove pacs-admin
    """
    from ophtha_daemon.store import accounts

    with open_home(context).database.begin_write() as session:
        account = accounts.get_account(session, name)
        accounts.remove_account(session, account)
    print(f"{account.name} is removed, and signed out everywhere.")


def _read_password() -> str:
    """Prompt or read stdin. An option would expose the password in the process list and shell history."""
    if sys.stdin.isatty():
        return typer.prompt("Password", hide_input=True, confirmation_prompt=True, err=True)
    try:
        return sys.stdin.buffer.read(4096).decode("utf-8-sig")
    except UnicodeDecodeError:
        raise OphthaError("The password on standard input is not UTF-8 text. Save it as UTF-8.") from None
