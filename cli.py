"""The `ophtha` entry point: registers the commands, and converts exceptions to messages and exit codes."""

import sys
from pathlib import Path
from typing import Annotated, NoReturn

import typer

from ophtha_daemon import __version__
from ophtha_daemon.commands import (
    analyze,
    audit,
    backup,
    datasets,
    demo,
    drift,
    exams,
    export,
    init,
    models,
    purge,
    quickstart,
    reprocess,
    serve,
    status,
    thresholds,
    train,
    users,
    validate,
    watch,
)
from ophtha_daemon.commands.context import to_printable
from ophtha_daemon.core.processes import configure_gc, configure_privacy, format_exception_location
from ophtha_daemon.models.errors import OphthaError
from ophtha_daemon.store.error_translation import translate_errors
from ophtha_daemon.store.home_location import DEFAULT_HOME, HOME_VARIABLE, locate_home
from ophtha_daemon.store.temporary import install_exit_handlers

app = typer.Typer(
    no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None
)
app.command("quickstart")(quickstart.run_quickstart)
app.command("demo")(demo.run_demo_command)
app.command("init")(init.init_home)
app.command("serve")(serve.run_daemon)
app.command("status")(status.show_status)
app.command("doctor")(status.run_doctor)
app.command("analyze")(analyze.analyze_paths)
app.command("route")(analyze.explain_routing)
app.command("reprocess")(reprocess.run_reprocess)
app.command("resend")(reprocess.requeue_reports)
app.command("fetch")(reprocess.fetch_images)
app.command("train")(train.run_training)
app.command("crossval")(train.run_crossval)
app.command("validate")(validate.validate_model)
app.command("drift")(drift.show_drift)
app.command("audit")(audit.show_audit_trail)
app.command("purge")(purge.run_purge)
app.command("backup")(backup.run_backup)
app.command("restore")(backup.run_restore)
app.add_typer(backup.app, name="db")
app.add_typer(datasets.app, name="datasets")
app.add_typer(exams.app, name="exams")
app.add_typer(export.app, name="export")
app.add_typer(thresholds.app, name="thresholds")
app.add_typer(models.app, name="models")
app.add_typer(users.app, name="users")
app.add_typer(watch.app, name="watch")


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print(f"ophtha {__version__}")
        raise typer.Exit


@app.callback()
def select_home(
    context: typer.Context,
    home: Annotated[
        Path, typer.Option(envvar=HOME_VARIABLE, metavar="DIR", help="The directory that stores all state.")
    ] = DEFAULT_HOME,
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Glaucoma grading and fungal keratitis detection beside a PACS.

    Decision support that a clinician must confirm; not a certified medical device.
    """
    context.obj = locate_home(home)


def main() -> None:
    configure_privacy()
    configure_gc()
    install_exit_handlers()
    try:
        with translate_errors():
            app(_move_home_option(sys.argv[1:]), prog_name="ophtha")
    except OphthaError as error:
        _fail_with_message(str(error))
    except Exception as error:
        # A traceback could contain a header value.
        _fail_with_message(f"Unexpected {format_exception_location(error)}")


def _move_home_option(arguments: list[str]) -> list[str]:
    """Move `--home` to the front, because Typer accepts it only before the command name."""
    for start, argument in enumerate(arguments):
        end = start + 1 + ("=" not in argument)
        if argument.partition("=")[0] == "--home" and end <= len(arguments):
            return arguments[start:end] + arguments[:start] + arguments[end:]
    return arguments


def _fail_with_message(message: str) -> NoReturn:
    print("Error:", "\n".join(map(to_printable, message.split("\n"))), file=sys.stderr)
    sys.exit(1)


if __name__ == "__main__":
    main()
