"""Score a glaucoma recipe out of fold, on sources left out, or on other data.

    python -m benchmarks.glaucoma_accuracy DATA... --cache DIR [--by-source | --test DATA...] [--seeds 1 2 3]

It runs the cross-validation of `ophtha crossval`, with the same quality checks and decisions. It also caches
the features of the scored images, for all seeds and variants, and recomputes no borderline eye in float32.
"""

import argparse
import random
from collections import Counter
from dataclasses import replace
from pathlib import Path

from benchmarks.vcdr_change import print_change_rates
from ophtha_daemon.datasets.dataset import group_items
from ophtha_daemon.datasets.sources import load_dataset
from ophtha_daemon.datasets.splits import build_folds, build_source_folds
from ophtha_daemon.models.cases import Split
from ophtha_daemon.models.findings import Outcome, Task
from ophtha_daemon.models.glaucoma import evaluator, rules, trainer
from ophtha_daemon.models.glaucoma.cached_encoding import CachedEncoder
from ophtha_daemon.models.prediction import predict_eye
from ophtha_daemon.models.progress import map_in_threads
from ophtha_daemon.models.recipes import load_recipe
from ophtha_daemon.models.scope.model_scope import ModelScope
from ophtha_daemon.models.scope.signatures import load_signature
from ophtha_daemon.models.tasks import ScoredCase, TrainingRun
from ophtha_daemon.workflows.training import run_cross_validation

METRICS = (
    "kappa",
    "auc",
    "mean_source_auc",
    "gradable_healthy",
    "gradable_diseased",
    "reported_sensitivity",
    "diseased_called_healthy",
    "reported_specificity",
    "healthy_called_diseased",
    "measured",
    "disc_dice",
    "measured_disc_dice",
    "measured_cup_dice",
    "vcdr_correlation",
    "vcdr_bias",
    "vcdr_interval_coverage",
    "vcdr_within_eye_sd",
)


def score_with_cache(bundle, cases, thresholds, cache):
    grader, scope = trainer.load_model(bundle, "cpu"), ModelScope.from_manifest(bundle.manifest)
    images = [image for case in cases for image in case.images]
    encoder = CachedEncoder(grader.modules.encoders, grader.recipe, TrainingRun(0, cache, cache))
    encoded = encoder.encode_images(images, grader.modules.disc)
    features = (
        replace(grader.apply_heads(item), signature=signature)
        for item, signature in zip(encoded, map_in_threads(load_signature, images), strict=True)
    )
    scored = []
    for case in cases:
        case_features = [next(features) for _ in case.images]
        prediction = predict_eye(
            grader, rules, thresholds, case.images, case_features, scope=scope, age=case.age
        )
        scored.append(ScoredCase(case, prediction.scores, prediction.finding))
    return scored, grader


def print_metrics(title, scored, seed):
    metrics = evaluator.evaluate_cases(scored, seed).metrics
    outcomes = Counter(str(eye.finding.outcome) for eye in scored if eye.case.label is Outcome.ADVANCED)
    print(f"{title}: {len(scored)} eyes" + f"; advanced eyes: {dict(outcomes)}" * bool(outcomes))
    for name in METRICS:
        if (estimate := metrics.get(name)) and estimate.value is not None:
            interval = "" if estimate.low is None else f" ({estimate.low:.3f} to {estimate.high:.3f})"
            print(f"  {name:26}{estimate.value:.3f}{interval}", flush=True)


def load_sample(paths, count):
    """Return the cases of `paths`: at most `count` from each, or all if `count` is None."""
    groups = group_items(load_dataset(Task.GLAUCOMA, paths).cases, lambda case: case.source).values()
    return [
        case
        for cases in groups
        for case in random.Random(0).sample(cases, min(count or len(cases), len(cases)))
    ]


def run_seed(dataset, folds, recipe, seed, cache):
    scored = []

    def score_fold(bundle, cases, thresholds, device, cache):
        fold, grader = score_with_cache(bundle, cases, thresholds, cache)
        print_change_rates(grader, fold, thresholds)
        scored.extend(fold)
        return fold

    run_cross_validation(Task.GLAUCOMA, dataset, recipe, folds, seed, cache, "cpu", score_fold)
    sources = group_items(scored, lambda eye: eye.case.source)
    for source, eyes in sources.items():
        print_metrics(f"{source}, seed {seed}", eyes, seed)
    complete = [eyes for eyes in sources.values() if any(eye.case.label is Outcome.NONE for eye in eyes)]
    if len(complete) > 1:
        print_metrics("Sources with both classes", [eye for eyes in complete for eye in eyes], seed)
    if len(complete) < len(sources):
        print_metrics("All sources", scored, seed)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", nargs="+", type=Path)
    parser.add_argument("--cache", type=Path, required=True)
    parser.add_argument("--recipe", default="default")
    parser.add_argument("--set", action="append", default=[], dest="overrides")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    parser.add_argument("--masks-only", nargs="+", type=Path, default=[], help="train on no label of these")
    parser.add_argument("--by-source", action="store_true", help="leave out one source at a time")
    parser.add_argument("--test", nargs="+", type=Path, help="score these after training on all of DATA")
    parser.add_argument("--sample", type=int, help="score at most this many eyes of each --test source")
    options = parser.parse_args()
    recipe = load_recipe(Task.GLAUCOMA, options.recipe, options.overrides)
    dataset = load_dataset(Task.GLAUCOMA, options.data)
    if options.masks_only:
        dataset.cases += [
            replace(c, label=Outcome.INDETERMINATE) for c in load_sample(options.masks_only, None)
        ]
    for seed in options.seeds:
        if options.test:
            test = load_sample(options.test, options.sample)
            folds = [{Split.TRAINING: dataset.cases, Split.VALIDATION: [], Split.TEST: test}]
        else:
            folds = build_source_folds(dataset, seed) if options.by_source else build_folds(dataset, 5, seed)
        run_seed(dataset, folds, recipe, seed, options.cache)


if __name__ == "__main__":
    main()
