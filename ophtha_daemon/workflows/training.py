"""Trains a model and evaluates it on held-out patients, with one split or by cross-validation."""

import datetime
import os
import re
import shutil
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory

from ophtha_daemon import __version__
from ophtha_daemon.datasets.dataset import Dataset
from ophtha_daemon.datasets.splits import split_cases
from ophtha_daemon.datasets.summary import build_counts_table
from ophtha_daemon.models import tasks
from ophtha_daemon.models.array_cache import compute_digest
from ophtha_daemon.models.bundle import Bundle, Manifest
from ophtha_daemon.models.case_scoring import score_cases
from ophtha_daemon.models.cases import Case, Split, select_labelled_cases
from ophtha_daemon.models.evaluation.formatting import serialize_metrics
from ophtha_daemon.models.evaluation.results import Evaluation
from ophtha_daemon.models.findings import Task
from ophtha_daemon.models.progress import is_main_process, print_progress
from ophtha_daemon.models.recipes import remove_local_paths
from ophtha_daemon.models.scope.ages import AgeRange
from ophtha_daemon.models.scope.signatures import Signature
from ophtha_daemon.models.scope.training_devices import describe_training_devices
from ophtha_daemon.models.serialization import dump_dataclass
from ophtha_daemon.models.tasks import Json, ScoredCase, TrainingResult, TrainingRun
from ophtha_daemon.store import registry
from ophtha_daemon.store.home import Home
from ophtha_daemon.workflows.backend_verification import sample_cases, verify_backends
from ophtha_daemon.workflows.data_provenance import compute_weights_digest, describe_inputs
from ophtha_daemon.workflows.held_out_scores import save_held_out
from ophtha_daemon.workflows.model_card import render_model_card

Splits = Mapping[Split, Sequence[Case]]

_MAX_VERIFICATION_CASES = 100


@dataclass(frozen=True)
class EvaluatedModel:
    manifest: Manifest
    evaluation: Evaluation


def train_model(
    home: Home, task: Task, dataset: Dataset, name: str, recipe: Json, seed: int = 0
) -> EvaluatedModel | None:
    """Split, train, evaluate and register a model. A repeated call resumes an interrupted run.

    Under `torchrun`, only the main process continues after training; the others return None.
    """
    with home.database.begin_read() as session:
        registry.get_next_version(session, name, task)
    splits = split_cases(dataset, seed)
    run = _prepare_run(home.directory / "cache", name, recipe, splits, seed)
    trained = _run_trainer(task, splits, recipe, run)
    if not is_main_process():
        return None

    manifest = _build_manifest(name, task, recipe, dataset, splits, trained, seed, {})
    device = home.settings.analysis.device
    with TemporaryDirectory(dir=home.bundles) as temporary_directory:
        # Evaluate a bundle on disk, so that the scored model is the one that the daemon would load.
        directory = Path(temporary_directory, "bundle")
        bundle = Bundle.write_directory(directory, manifest, trained.weights, card="")
        cases, examples = (
            sample_cases(splits[Split.VALIDATION], _MAX_VERIFICATION_CASES),
            splits[Split.TRAINING],
        )
        verifications, arrays = verify_backends(bundle, cases, examples, trained.thresholds, device)
        manifest, weights = replace(manifest, verifications=verifications), trained.weights | arrays
        bundle = Bundle.write_directory(directory, manifest, weights, card="")
        # `thresholds fit` reuses these scores, and reports use float32 for borderline eyes.
        scored = score_cases(bundle, splits[Split.TEST], trained.thresholds, device, use_float32=True)
        evaluation = tasks.get_evaluator(task).evaluate_cases(scored, seed)

        with home.database.begin_read() as session:
            version = registry.get_next_version(session, name, task)
        counts = build_counts_table("Data", "Split", splits, dataset)
        sizes = {str(row[0]): dict(zip(counts.columns[1:], row[1:], strict=True)) for row in counts.rows}
        metrics, provenance = serialize_metrics(evaluation.metrics), manifest.provenance | {"counts": sizes}
        manifest = replace(manifest, version=version, metrics=metrics, provenance=provenance)
        card = render_model_card(manifest, counts, evaluation.confusion)
        bundle = Bundle.write_directory(directory, manifest, weights, card)
        save_held_out(home, bundle.sha256, [item for item in scored if item.case.is_labelled], dataset)
        with home.database.begin_write() as session:
            registered = registry.register_bundle(session, home, bundle)
            for split in (Split.TRAINING, Split.VALIDATION):
                registry.record_patients(session, registered, dataset.find_aliases(splits[split]), split)
        bundle.move_compiled(home.bundles / bundle.sha256)
    shutil.rmtree(run.checkpoints, ignore_errors=True)
    return EvaluatedModel(manifest, evaluation)


def run_cross_validation(
    task: Task,
    dataset: Dataset,
    recipe: Json,
    folds: Sequence[Splits],
    seed: int,
    cache: Path,
    device: str,
    score_fold: Callable[..., list[ScoredCase]] = score_cases,
) -> EvaluatedModel | None:
    """Score each fold's test split with its own model. The result has the last fold's manifest."""
    scored: list[ScoredCase] = []
    runs: list[TrainingRun] = []
    warnings: list[str] = []
    signatures: dict[str, Signature] = {}
    for number, splits in enumerate(folds, 1):
        print_progress(f"Fold {number} of {len(folds)}")
        runs.append(run := _prepare_run(cache, "crossval", recipe, splits, seed))
        trained = _run_trainer(task, splits, recipe, run)
        if is_main_process():
            manifest = _build_manifest("crossval", task, recipe, dataset, splits, trained, seed, signatures)
            with TemporaryDirectory(dir=run.checkpoints) as directory:
                bundle = Bundle.write_directory(Path(directory), manifest, trained.weights, card="")
                scored += score_fold(bundle, splits[Split.TEST], trained.thresholds, device, cache=run.cache)
            warnings += trained.model_warnings
    if not is_main_process():
        return None
    evaluation = tasks.get_evaluator(task).evaluate_cases(scored, seed)
    for run in runs:
        shutil.rmtree(run.checkpoints, ignore_errors=True)
    # Deduplicate the warnings that differ between folds only in their numbers.
    distinct = {re.sub(r"[\d.]+", "", warning): warning for warning in warnings}
    return EvaluatedModel(replace(manifest, model_warnings=list(distinct.values())), evaluation)


def _prepare_run(cache: Path, name: str, recipe: Json, splits: Splits, seed: int) -> TrainingRun:
    """Name the checkpoint directory by a digest of all inputs, so that only an identical run resumes."""
    weights_digest = compute_weights_digest(recipe)
    data = [[_list_training_inputs(case) for case in splits[split]] for split in Split]
    inputs = [__version__, name, recipe, weights_digest, seed, os.environ.get("WORLD_SIZE", "1"), data]
    checkpoints = cache / "runs" / compute_digest(inputs)
    for directory in (cache, checkpoints):
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    return TrainingRun(seed, checkpoints, cache)


def _list_training_inputs(case: Case) -> list[object]:
    images = [(image.digest, image.run, image.mask_digest, image.vcdr) for image in case.images]
    return [case.patient_key, case.label, case.frame_labels, case.eye, images]


def _run_trainer(task: Task, splits: Splits, recipe: Json, run: TrainingRun) -> TrainingResult:
    from accelerate.utils import set_seed

    trainer = tasks.get_trainer(task)
    set_seed(run.seed)
    return trainer.train_model(splits[Split.TRAINING], splits[Split.VALIDATION], recipe, run)


def _build_manifest(
    name: str,
    task: Task,
    recipe: Json,
    dataset: Dataset,
    splits: Splits,
    trained: TrainingResult,
    seed: int,
    signatures: dict[str, Signature],
) -> Manifest:
    fitted_on = [*splits[Split.TRAINING], *splits[Split.VALIDATION]]
    has_phantoms = any(case.is_phantom for cases in splits.values() for case in cases)
    labelled = [
        case for case in select_labelled_cases(fitted_on) if case.source not in trained.unused_sources
    ]
    is_synthetic = all(case.is_phantom for case in labelled)
    return Manifest(
        name=name,
        version=0,
        task=task,
        recipe=remove_local_paths(recipe),
        calibration=trained.calibration,
        thresholds=trained.thresholds,
        is_demonstration=has_phantoms or recipe.get("demonstration", False),
        model_warnings=list(trained.model_warnings),
        training_digests=sorted({image.digest for case in fitted_on for image in case.images}),
        devices=None if is_synthetic else dump_dataclass(describe_training_devices(labelled, signatures)),
        ages=dump_dataclass(AgeRange.from_ages([case.age for case in labelled])),
        provenance={
            "seed": seed,
            "date": datetime.date.today().isoformat(),
            "software_version": __version__,
            "has_phantoms": has_phantoms,
            "has_reviews": bool(dataset.stable_sources),
            **describe_inputs(dataset, recipe, seed),
        },
    )
