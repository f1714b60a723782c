"""Cross-validation from a recipe and a data selection to an evaluation and its report."""

from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Literal

from ophtha_daemon.datasets.splits import build_folds, build_source_folds
from ophtha_daemon.datasets.summary import build_sources_table
from ophtha_daemon.models.cases import select_labelled_cases
from ophtha_daemon.models.errors import OphthaError
from ophtha_daemon.models.findings import Task
from ophtha_daemon.store.home import Home
from ophtha_daemon.workflows import training
from ophtha_daemon.workflows.evaluation_result import EvaluationResult
from ophtha_daemon.workflows.labelled_data import BlockWriter, DataSelection, open_dataset
from ophtha_daemon.workflows.model_card import list_limitations
from ophtha_daemon.workflows.model_training import Recipe
from ophtha_daemon.workflows.validation_report import check_report_path, write_report


@dataclass(frozen=True)
class CrossValidationOptions:
    """Invalid values raise `OphthaError` on construction, before any data is read."""

    fold_count: int
    fold_unit: Literal["patient", "source"]
    seed: int
    cache: Path | None
    """By default, the home's cache, or a temporary directory if there is no home."""
    report: Path | None

    def __post_init__(self) -> None:
        if self.fold_unit not in ("patient", "source"):
            raise OphthaError(f'Folds are formed by "patient" or by "source", not by "{self.fold_unit}".')
        if self.report:
            check_report_path(self.report)


def cross_validate_recipe(
    home: Home | None,
    task: Task,
    selection: DataSelection,
    recipe: Recipe,
    options: CrossValidationOptions,
    write_blocks: BlockWriter,
) -> EvaluationResult | None:
    """Score every case with a model that was trained without it. Returns None outside the main process."""
    seed, by_source = options.seed, options.fold_unit == "source"
    with open_dataset(home, task, selection, write_blocks) as dataset, TemporaryDirectory() as directory:
        written_count = len(dataset.assumptions)
        folds = (
            build_source_folds(dataset, seed) if by_source else build_folds(dataset, options.fold_count, seed)
        )
        write_blocks(dataset.assumptions[written_count:])
        cache = options.cache or (home.directory / "cache" if home else Path(directory))
        device = home.settings.analysis.device if home else "auto"
        result = training.run_cross_validation(task, dataset, recipe.values, folds, seed, cache, device)
        if not result:
            return None
        title = f"{'On sources left out' if by_source else 'Out of fold'} ({len(folds)} folds, seed {seed})"
        limitations, cases = list_limitations(result.manifest), select_labelled_cases(dataset.cases)
        if options.report:
            backbone = recipe.values["backbone"]["name"]
            properties = {"Task": str(task), "Recipe": recipe.description, "Backbone": backbone}
            scored = build_sources_table("Scored", cases, dataset)
            write_report(options.report, title, properties, limitations, result.evaluation, dataset, [scored])
    fields = {"folds": len(folds), "by": options.fold_unit, "seed": seed, "cases": len(cases)}
    return EvaluationResult(title, result.evaluation, limitations, dataset, fields)
