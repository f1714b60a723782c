"""`ophtha export`."""

import datetime
from pathlib import Path
from typing import Annotated

import typer

from ophtha_daemon.commands import options
from ophtha_daemon.commands.context import open_home, print_blocks
from ophtha_daemon.models.errors import OphthaError
from ophtha_daemon.models.findings import Task

app = typer.Typer(no_args_is_help=True, help="Export results as a sheet, or reviewed images as a data set.")

ExamDate = Annotated[
    datetime.datetime | None, typer.Option(formats=["%Y-%m-%d"], metavar="YYYY-MM-DD", help="By exam date.")
]


@app.command("results")
def run_results_export(
    context: typer.Context,
    file: Annotated[Path, typer.Argument(metavar="FILE", dir_okay=False, help="A .csv or .xlsx file.")],
    task: Annotated[Task | None, typer.Option(help="Only this task's exams.")] = None,
    since: ExamDate = None,
    until: ExamDate = None,
) -> None:
    """Write each eye's latest result and review. The sheet contains patient IDs.

    Example: ophtha export results march.csv --since 2026-03-01 --until 2026-03-31
    """
    from ophtha_daemon.workflows.export_results import export_results

    date_range = since and since.date(), until and until.date()
    row_count, disputed_count = export_results(open_home(context), file, task, *date_range)
    print(f"Eyes written to {file}: {row_count}. It holds patient IDs.")
    if disputed_count:
        print(f"Eyes whose reviewers disagree: {disputed_count}. The column `reviews` lists each review.")


@app.command("images")
def run_images_export(
    context: typer.Context,
    task: options.TaskArgument,
    directory: Annotated[Path, typer.Argument(metavar="DIR", help="A new or empty directory.")],
) -> None:
    """Write the reviewed eyes as a pseudonymised data set, which `ophtha train` reads.

    Example: ophtha export images glaucoma reviewed-2026/
    """
    from ophtha_daemon.datasets.review_dataset import load_reviewed_dataset
    from ophtha_daemon.datasets.summary import build_exclusions_table, build_sources_table
    from ophtha_daemon.workflows.burned_in_text import get_skip_reason
    from ophtha_daemon.workflows.export_images import export_images

    home = open_home(context)
    if directory.exists() and (not directory.is_dir() or any(directory.iterdir())):
        raise OphthaError(f"Output directory {directory} is not empty. Specify a new directory.")
    dataset = load_reviewed_dataset(home, task, get_skip_reason=get_skip_reason)
    print_blocks(build_exclusions_table(dataset.exclusions), dataset.assumptions)
    if not dataset.cases:
        raise OphthaError(f"No {task} exam has a review that can be exported. Label some in the console.")
    caption_count = export_images(home, task, dataset, directory)
    print_blocks(build_sources_table(f"Written to {directory}", dataset.cases, dataset))
    if caption_count:
        print(f"Images from which a caption or border was removed: {caption_count}.")
    print("Text that overlaps the tissue is not detected, so inspect a few images from each device.")
    print_blocks(["An eye image can identify its patient: this data is pseudonymised, not anonymous."])
