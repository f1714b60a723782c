"""`ophtha models`."""

from pathlib import Path
from typing import Annotated

import typer

from ophtha_daemon.commands import options
from ophtha_daemon.commands.compare import show_comparisons
from ophtha_daemon.commands.context import AsJson, open_home, print_blocks, print_json, print_table
from ophtha_daemon.models.errors import OphthaError
from ophtha_daemon.models.findings import Task
from ophtha_daemon.models.task_registry import TASK_SPECS

app = typer.Typer(no_args_is_help=True, help="List, activate, compare, export and import models.")
app.command("compare")(show_comparisons)

_JSON_COLUMNS = ("name", "version", "task", "sha256", "is_demonstration", "created_at")


@app.command("list")
def list_models(context: typer.Context, as_json: AsJson = False) -> None:
    """List the registered models.

    Example: ophtha models list --json
    """
    from ophtha_daemon.monitoring.model_errors import inspect_model
    from ophtha_daemon.store import registry
    from ophtha_daemon.store.tables import Mode

    home, models, rows = open_home(context), [], []
    with home.database.begin_read() as session:
        for model in registry.list_bundles(session):
            directory = registry.get_bundle_directory(home, model)
            modes = {mode: registry.is_active(session, model, mode) for mode in Mode}
            manifest, error = inspect_model(session, home, model, next(filter(modes.get, Mode), None))
            metrics, states = manifest.metrics if manifest else {}, [error.state] if error else []
            states += [mode for mode in Mode if modes[mode]] + ["demonstration"] * model.is_demonstration
            keys = TASK_SPECS[model.task].headline_metrics
            values = {key: metrics.get(key, {}).get("value") for key in keys}
            headline = ", ".join(f"{key} {value:.3f}" for key, value in values.items() if value is not None)
            state, date = ", ".join(states) or None, f"{model.created_at:%Y-%m-%d}"
            rows.append((model, model.task, state, date, model.sha256[:12], headline or None))
            fields = {key: getattr(model, key) for key in _JSON_COLUMNS}
            fields |= {"is_active": modes[Mode.ACTIVE], "is_shadow": modes[Mode.SHADOW]}
            models.append(fields | {"folder": directory, "metrics": metrics})
    if as_json:
        print_json({"models": models})
    elif rows:
        print_table(("Model", "Task", "State", "Added", "SHA-256", "On held-out patients"), rows)
    else:
        print("There are no models yet. Add one with `ophtha train` or `ophtha models import`.")


@app.command("activate")
def activate_model(context: typer.Context, name: options.ModelName) -> None:
    """Make a model the active one for its task. A running daemon loads it without a restart.

    Example: ophtha models activate clinic:2
    """
    from ophtha_daemon.models.evaluation.formatting import METRICS_EXPLANATION, build_metrics_table
    from ophtha_daemon.store import registry
    from ophtha_daemon.workflows.model_card import build_devices_table, list_limitations, list_scope_limits
    from ophtha_daemon.workflows.validation import StoredModel

    home = open_home(context)
    stored = StoredModel.from_name(home, name)
    model, manifest = stored.registered, stored.bundle.manifest
    with home.database.begin_write() as session:
        registry.activate_bundle(session, home, model)
        waiting_count = registry.count_waiting_exams(session, model.task)
    print_blocks(build_metrics_table("On held-out patients", manifest.metrics))
    changed = "These metrics are for the thresholds from training, which have since been changed."
    is_changed = stored.thresholds.values != manifest.thresholds
    print_blocks([METRICS_EXPLANATION, *list_limitations(manifest), *[changed] * is_changed])
    print_blocks(build_devices_table(stored.scope), list_scope_limits(stored.scope))
    print(f"{model} is active for {model.task}. Exams waiting for it: {waiting_count}.")


@app.command("shadow")
def set_shadow_model(
    context: typer.Context,
    name: options.ModelName,
    stop: Annotated[bool, typer.Option("--stop", help="Stop shadow scoring, and retain results.")] = False,
) -> None:
    """Score exams with a model in the background. It sends nothing and never delays the active model.

    Example: ophtha models shadow clinic:3
    """
    from ophtha_daemon.store import registry, shadow_queue
    from ophtha_daemon.store.tables import Mode
    from ophtha_daemon.workflows.validation import StoredModel

    home = open_home(context)
    if stop:
        with home.database.begin_write() as session:
            model = registry.get_bundle(session, name)
            if not registry.is_active(session, model, Mode.SHADOW):
                raise OphthaError(f"{model} is not a shadow model. `ophtha models list` shows model states.")
            registry.stop_shadow(session, model.task)
        print(f"{model} no longer scores exams.")
        return
    model = StoredModel.from_name(home, name).registered
    with home.database.begin_write() as session:
        registry.start_shadow(session, home, model)
        queued_count = shadow_queue.reset_queue(session, model.task)
    print(
        f"{model} is the shadow model for {model.task}. The worker will score new exams with it, "
        f"and those that are here already: {queued_count}.\nSee how it does with `ophtha models compare`."
    )


@app.command("rollback")
def withdraw_model(
    context: typer.Context,
    selector: Annotated[
        str | None, typer.Argument(metavar="TASK|NAME", help="Required if several models are active.")
    ] = None,
) -> None:
    """Withdraw the active model, list the exams that it reported, and reactivate the previous model.

    Example: ophtha models rollback glaucoma
    """
    from ophtha_daemon.store import registry

    with open_home(context).database.begin_write() as session:
        active_models = [model for task in Task if (model := registry.get_active_bundle(session, task))]
        matches = [model for model in active_models if selector in (None, model.task, model.name, str(model))]
        if len(matches) != 1:
            listing = ", ".join(f"{model} ({model.task})" for model in active_models)
            raise OphthaError(
                f"Specify one active model or its task: {listing}."
                if active_models
                else "No model is active, so there is none to withdraw. See `ophtha models list`."
            )
        (withdrawn,) = matches
        registry.withdraw_bundle(session, withdrawn)
        successor = registry.get_active_bundle(session, withdrawn.task)
        reported = []
        for revision in registry.list_reported_revisions(session, withdrawn):
            exam, is_latest = revision.exam, "yes" if revision is revision.exam.revisions[-1] else "no"
            reported.append((exam.id, exam.patient_id, exam.date, revision.number, is_latest))
    fallback = f"No {withdrawn.task} model is active, so exams wait"
    state = f"{successor} is active again" if successor else fallback
    print(f"{withdrawn} is withdrawn. {state}.\nReports that it made: {len(reported)}.")
    if reported:
        print_table(("Exam", "Patient", "Date", "Revision", "Still the latest"), reported)
        print(f"They stay in the PACS. To report those exams again: ophtha reprocess --model {withdrawn}")


@app.command("export")
def run_model_export(
    context: typer.Context,
    name: options.ModelName,
    target: Annotated[Path, typer.Argument(metavar="FILE", help="The output file or directory.")] = Path(),
) -> None:
    """Write a model, its current thresholds and its devices to one file, which contains no patient IDs.

    Example: ophtha models export clinic clinic.zip
    """
    from ophtha_daemon.workflows.model_archive import export_model
    from ophtha_daemon.workflows.validation import StoredModel

    model = StoredModel.from_name(open_home(context), name)
    if target.is_dir():
        target /= f"{model.registered.name}-{model.registered.version}.zip"
    export_model(model, target)
    print(f"Exported {model.registered}, with thresholds version {model.thresholds.version}, to {target}")


@app.command("import")
def run_model_import(
    context: typer.Context,
    source: Annotated[
        Path, typer.Argument(metavar="FILE", exists=True, dir_okay=False, help="From `models export`.")
    ],
    name: Annotated[str | None, typer.Option("--name", metavar="NAME", help="A new name for it.")] = None,
) -> None:
    """Verify an exported model and register it. It is not used until it is activated.

    Example: ophtha models import clinic.zip
    """
    from ophtha_daemon.workflows.model_archive import import_model
    from ophtha_daemon.workflows.patient_matching import record_local_patients
    from ophtha_daemon.workflows.validation import StoredModel

    home = open_home(context)
    model, is_new = import_model(home, source, name)
    if patient_count := record_local_patients(home, StoredModel.from_name(home, str(model))):
        print(f"Local patients in its training data, who are excluded from its evaluation: {patient_count}.")
    if is_new:
        print(f"Imported {model}. Check it on your own patients with `ophtha validate {model} DATA`.")
    else:
        print(f"{model} was already registered. Its files are intact, and its thresholds are unchanged.")
