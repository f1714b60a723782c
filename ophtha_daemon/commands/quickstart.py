"""`ophtha quickstart`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from ophtha_daemon.commands import options
from ophtha_daemon.commands.context import get_home_directory, open_optional_home, print_blocks
from ophtha_daemon.commands.datasets import download_datasets, format_command, print_terms
from ophtha_daemon.datasets.catalogue import PUBLIC_SETS, STARTER_SETS
from ophtha_daemon.models.errors import OphthaError
from ophtha_daemon.models.findings import Task

if TYPE_CHECKING:
    from ophtha_daemon.store.home import Home


def run_quickstart(
    context: typer.Context,
    data: Annotated[
        list[Path] | None,
        typer.Argument(metavar="[DATA]...", help="Data on disk, instead of downloading PAPILA and HYGD."),
    ] = None,
    accepts_terms: Annotated[bool, typer.Option("--yes", help="Accept the terms and download.")] = False,
    recipe: options.Recipe = "default",
    overrides: options.Overrides = None,
    weights: options.Weights = None,
) -> None:
    """Create a home if there is none, train the glaucoma model `starter`, and activate it.

    An active model is never replaced. Repeat the command to resume an interrupted run.

    Example: ophtha quickstart PAPILA.zip HYGD.zip
    """
    from ophtha_daemon.commands import model_io
    from ophtha_daemon.models.evaluation.summary_tables import build_main_tables
    from ophtha_daemon.store.home import Home
    from ophtha_daemon.workflows.data_provenance import build_terms_table
    from ophtha_daemon.workflows.model_training import TrainedModel, build_recipe
    from ophtha_daemon.workflows.starter import activate_first_model, ensure_starter

    loaded_recipe = build_recipe(Task.GLAUCOMA, recipe, overrides or (), None, weights)
    if not data:
        _confirm_download(get_home_directory(context), accepts_terms)
    if not (home := open_optional_home(context)):
        home = Home.create(get_home_directory(context), {})
        print(f"Created the home {home.directory}\n", flush=True)
    paths = data or download_datasets(context, STARTER_SETS)
    with model_io.explain_interruption():
        starter = ensure_starter(home, paths, loaded_recipe, model_io.build_block_writer())
    if not starter:
        return
    if isinstance(starter, TrainedModel):
        print(f"On held-out patients. All metrics are in {starter.report}\n")
        print_blocks(build_main_tables(starter.evaluation.summary)[0], starter.limitations)
        manifest = starter.manifest
    else:
        manifest = starter
        print(f"{manifest.name}:{manifest.version} is already trained on this data with this recipe.\n")
    print_blocks(build_terms_table(manifest))
    model_name = f"{manifest.name}:{manifest.version}"
    if reason := activate_first_model(home, model_name):
        print(f"{model_name} was not activated: {reason}.")
        print(f"To activate it: {format_command(context, 'models', 'activate', model_name)}")
    else:
        _print_next_steps(context, home, model_name)


def _confirm_download(home_directory: Path, accepts_terms: bool) -> None:
    from ophtha_daemon.datasets.downloads import is_downloaded

    print_terms(STARTER_SETS)
    archives = filter(None, (PUBLIC_SETS[name].archive for name in STARTER_SETS))
    missing = [archive for archive in archives if not is_downloaded(home_directory, archive)]
    if accepts_terms or not missing:
        return
    question = f"Accept these terms and download about {sum(archive.megabytes for archive in missing)} MB?"
    try:
        typer.confirm(question, abort=True, err=True)
    except typer.Abort:
        raise OphthaError("Nothing was downloaded. Accept the terms with --yes, or specify DATA.") from None


def _print_next_steps(context: typer.Context, home: Home, model_name: str) -> None:
    from ophtha_daemon.store import registry

    with home.database.begin_read() as session:
        waiting_count = registry.count_waiting_exams(session, Task.GLAUCOMA)
    print(f"{model_name} is active for glaucoma. Validate it on your own patients before relying on it.")
    if waiting_count:
        print(f"Exams waiting for it: {waiting_count}.")
    steps = [("analyze", "PHOTO.jpg", "--out", "report.pdf"), ("validate", model_name, "labels.csv")]
    if not home.is_configured(home.directory):
        steps.append(("init", "--peer", "AE@HOST:PORT"))
    print("Next:", *(f"  {format_command(context, *step)}" for step in (*steps, ("serve",))), sep="\n")
