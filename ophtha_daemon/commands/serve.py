"""`ophtha serve`."""

from typing import Annotated

import typer

from ophtha_daemon.commands.context import open_home
from ophtha_daemon.core.roles import ROLES
from ophtha_daemon.models.errors import OphthaError
from ophtha_daemon.service.supervisor import run_supervisor


def run_daemon(
    context: typer.Context,
    role: Annotated[
        list[str] | None, typer.Option(metavar="ROLE", help=f"One of {', '.join(ROLES)}. All by default.")
    ] = None,
) -> None:
    """Run the daemon until it is stopped.

    Example: ophtha serve --role listener --role scheduler
    """
    if unknown := set(role or ()) - set(ROLES):
        raise OphthaError(f"There is no role {', '.join(sorted(unknown))}. Choose from {', '.join(ROLES)}.")
    home = open_home(context)
    is_enabled = {"console": home.settings.console.port, "watcher": home.settings.watch}
    if "console" in (role or ()) and not is_enabled["console"]:
        raise OphthaError("The console is disabled, since console.port is 0. Set it to a free port.")
    run_supervisor(home, role or [name for name in ROLES if is_enabled.get(name, True)])
