"""`ophtha status` and `ophtha doctor`."""

import typer

from ophtha_daemon.commands.context import AsJson, open_home, print_json, print_table, to_printable
from ophtha_daemon.models.serialization import dump_dataclass

_QUEUE_DESCRIPTIONS = {
    "receiving": "exams that are still receiving images",
    "waiting": "exams with no usable active model (`ophtha models activate`)",
    "queued": "jobs ready for a worker",
    "analysing": "running jobs",
    "unreleased": "old exams past the daily limit (`ophtha exams release`)",
    "incomplete": "reported exams that need their files back (`ophtha reprocess --study`)",
    "failed": "exams that were not analysed (`ophtha reprocess --failed`)",
    "holds": "identity conflicts (`ophtha exams holds`)",
}


def show_status(context: typer.Context, as_json: AsJson = False) -> None:
    """Show the roles, the queue, the peers and the models.

    Example: ophtha status --json
    """
    from ophtha_daemon.monitoring import status
    from ophtha_daemon.monitoring.backend_status import list_backends
    from ophtha_daemon.monitoring.model_errors import list_model_errors

    home = open_home(context)
    with home.database.begin_read() as session:
        summary = status.get_status(session, home.settings)
        backends, model_errors = list_backends(session, home), list_model_errors(session, home)
    if as_json:
        print_json(
            summary | {"backends": dump_dataclass(backends), "model_errors": dump_dataclass(model_errors)}
        )
        return
    if summary["demonstration"]:
        print("This is a demonstration home. It is not for patients.\n")
    print_table(("Role", "Running"), ((role, count or "NO") for role, count in summary["roles"].items()))
    print()
    queue_rows = ((name, count, _QUEUE_DESCRIPTIONS[name]) for name, count in summary["queue"].items())
    print_table(("Queue", "Count", ""), queue_rows)
    print()
    peer_keys = ("ae_title", "address", "undelivered", "last_tried", "error")
    peer_rows = ([peer[key] for key in peer_keys] for peer in summary["peers"])
    print_table(("Peer", "Address", "Undelivered", "Last tried", "Problem"), peer_rows)
    if stopped_count := sum(peer["stopped"] for peer in summary["peers"]):
        print(
            f"Objects that are no longer retried: {stopped_count}. Fix the cause, then run `ophtha resend`."
        )
    print()
    for key, columns in (
        ("watch", ("Watched directory", "Last scanned", "Waiting", "Held", "Problem")),
        ("unsent_images", ("Peer", "Unsent images", "Problem")),
    ):
        if summary[key]:
            print_table(columns, (list(row.values()) for row in summary[key]))
            print()
    model_rows = ((task, name or "none") for task, name in summary["models"].items())
    print_table(("Task", "Active model"), model_rows)
    for error in model_errors:
        print(f"\n{to_printable(error)}")
    if backends:
        print()
        rows = []
        for item in backends:
            location = f"{item.device} of {item.host}" if item.host else "no worker yet"
            rows.append((item.model, item.mode, item.backend, location, item.explanation))
        print_table(("Model", "Mode", "Backend", "Loaded on", ""), rows)


def run_doctor(context: typer.Context, as_json: AsJson = False) -> None:
    """Check settings, files, database, disk, GPU, models, listener, console, certificates and destinations.

    Run it as the user that runs the daemon. It stores nothing in a PACS, and exits with 1 if a check fails.

    Example: ophtha doctor
    """
    from ophtha_daemon.monitoring.check_results import CheckStatus
    from ophtha_daemon.monitoring.doctor import run_checks

    checks = []
    for check in run_checks(context.obj):
        checks.append(check)
        if not as_json:
            print(to_printable(f"{check.grade:<8}{check.name}: {check.message}"), flush=True)
    if as_json:
        print_json(dump_dataclass(checks))
    if any(check.grade is CheckStatus.FAILED for check in checks):
        raise typer.Exit(1)
