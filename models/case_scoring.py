"""Scoring labelled cases through the same inference path as the daemon."""

from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from itertools import islice
from pathlib import Path

from ophtha_daemon.models import tasks
from ophtha_daemon.models.bundle import Bundle
from ophtha_daemon.models.cases import Case
from ophtha_daemon.models.prediction import predict_eye
from ophtha_daemon.models.progress import show_progress
from ophtha_daemon.models.runtime.acceleration import select_accurate_backend
from ophtha_daemon.models.runtime.device import choose_device
from ophtha_daemon.models.scope.model_scope import ModelScope
from ophtha_daemon.models.tasks import ImageFeatures, Model, ScoredCase, Thresholds

_BATCH_SIZE = 32


def score_cases(
    bundle: Bundle,
    cases: Sequence[Case],
    thresholds: Thresholds,
    device: str,
    *,
    cache: Path | None = None,
    use_float32: bool = False,
    scope: ModelScope | None = None,
) -> list[ScoredCase]:
    """Score `cases` on the bundle's verified backend, or in float32.

    A cross-validation fold has none: given the training `cache`, the backend is selected as in training.
    `scope` defaults to the bundle's own, without a site's devices.
    """
    task = bundle.manifest.task
    model, rules = tasks.get_trainer(task).load_model(bundle, choose_device(device)), tasks.get_rules(task)
    if cache:
        images = [image for case in cases for image in case.images]
        select_accurate_backend(model.networks, model.extract_features, images, cache)
    else:
        model.networks.select_backend(bundle)
    scope, scored = scope or ModelScope.from_manifest(bundle.manifest), []
    with model.networks.run_in_float32() if use_float32 else nullcontext():
        for case, features in iter_case_features(model, cases, "Scoring"):
            prediction = predict_eye(
                model, rules, thresholds, case.images, features, scope=scope, age=case.age
            )
            scored.append(ScoredCase(case, prediction.scores, prediction.finding))
    return scored


def iter_case_features(
    model: Model, cases: Sequence[Case], progress_title: str
) -> Iterator[tuple[Case, list[ImageFeatures]]]:
    """Extract the features of several cases at a time, so that decoding overlaps with inference."""
    with show_progress(progress_title, len(cases)) as advance:
        for batch in _iter_batches(cases):
            features = iter(model.extract_features([image for case in batch for image in case.images]))
            for case in batch:
                yield case, list(islice(features, len(case.images)))
                advance()


def _iter_batches(cases: Sequence[Case]) -> Iterator[list[Case]]:
    batch: list[Case] = []
    for case in cases:
        batch.append(case)
        if sum(len(member.images) for member in batch) >= _BATCH_SIZE:
            yield batch
            batch = []
    if batch:
        yield batch
