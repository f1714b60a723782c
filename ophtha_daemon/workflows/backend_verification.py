"""Verification of compiled backends against float32 on labelled cases, before they may serve."""

import random
from collections.abc import Iterable, Sequence
from dataclasses import replace

from ophtha_daemon.models import tasks
from ophtha_daemon.models.backend_comparison import compare_findings
from ophtha_daemon.models.backends import (
    LOW_PRECISION_BACKENDS,
    BackendVerification,
    InferenceBackend,
    format_backend_error,
)
from ophtha_daemon.models.bundle import (
    BACKEND_PREFIX,
    COMPILED,
    SITE_VERIFICATIONS,
    Arrays,
    Bundle,
    select_by_prefix,
)
from ophtha_daemon.models.case_scoring import iter_case_features
from ophtha_daemon.models.cases import Case, ImageInput, select_labelled_cases
from ophtha_daemon.models.errors import OphthaError
from ophtha_daemon.models.evaluation.results import Table
from ophtha_daemon.models.files import open_atomic
from ophtha_daemon.models.findings import Finding
from ophtha_daemon.models.prediction import predict_eye
from ophtha_daemon.models.progress import print_progress
from ophtha_daemon.models.runtime.device import choose_device, list_compiled_backends
from ophtha_daemon.models.tasks import Model, Thresholds

_MIN_IMAGE_COUNT = 10
_CALIBRATION_IMAGE_COUNT = 24
_MAX_SAMPLED_CASES = 40


def verify_backends(
    bundle: Bundle, cases: Sequence[Case], examples: Sequence[Case], thresholds: Thresholds, device: str
) -> tuple[list[BackendVerification], Arrays]:
    """Try the backends of `device`, fastest first, until one matches float32 on `cases`.

    Return the verifications, and the arrays of the backend that passed. int8 takes its ranges from
    `examples` once per bundle: stored features name a backend, so its arithmetic must not change.
    """
    cases, examples = select_labelled_cases(cases), select_labelled_cases(examples)
    task, device = bundle.manifest.task, choose_device(device)
    model, rules = tasks.get_trainer(task).load_model(bundle, device), tasks.get_rules(task)
    if not model.networks.are_worth_converting:
        return [], {}
    backends = list_compiled_backends(device)
    if reason := _describe_missing_data(cases):
        return [BackendVerification(backend, len(cases), rejection_reason=reason) for backend in backends], {}

    model.networks.select_float32_backend(bundle.directory / COMPILED)
    expected = _compute_findings(model, rules, cases, thresholds)
    previous, previous_arrays = bundle.load_verifications()
    # A backend that differed from float32 is not cleared by matching it on fewer cases.
    binding = {v.backend: v for v in previous if v.is_rejection and v.case_count > len(cases)}
    results = []
    for backend in backends:
        if backend in binding:
            results.append(binding[backend])
            continue
        prefix = f"{BACKEND_PREFIX}{backend}/"
        arrays = select_by_prefix(prefix, previous_arrays)
        try:
            if backend is InferenceBackend.OPENVINO_INT8 and not arrays:
                with model.networks.record_ranges() as arrays:
                    model.extract_features(_sample_images(examples))
            model.networks.set_backend(backend, arrays, bundle.directory / COMPILED)
            if backend in LOW_PRECISION_BACKENDS:
                arrays |= model.networks.compute_pattern_outputs()
                actual = _compute_findings(model, rules, cases, thresholds)
                results.append(compare_findings(backend, expected, actual))
            else:  # Its conversion compared it with eager torch, which needs no cases.
                results.append(BackendVerification(backend, 0))
        except Exception as error:  # Not every backbone converts, and that must not discard a trained model.
            print_progress(f"{backend} failed: {format_backend_error(error)}")
            reason = f"it failed to run ({type(error).__name__})"
            results.append(BackendVerification(backend, len(cases), rejection_reason=reason))
        if not results[-1].rejection_reason:
            return results, {prefix + name: array for name, array in arrays.items()}
    return results, {}


def verify_locally(
    bundle: Bundle, cases: Sequence[Case], thresholds: Thresholds, device: str
) -> list[BackendVerification]:
    """Verify on a site's cases and machine, and store the result for each worker's next start."""
    if reason := _describe_missing_data(select_labelled_cases(cases)):
        raise OphthaError(f"No backend can be verified, since {reason}. Give more cases.")
    verifications, arrays = verify_backends(bundle, cases, cases, thresholds, device)
    if verifications:
        record = bundle.serialize_verifications(verifications, arrays)
        with open_atomic(bundle.directory / SITE_VERIFICATIONS) as file:
            file.write(record)
    return verifications


def verify_missing_backends(
    bundle: Bundle, cases: Sequence[Case], thresholds: Thresholds, device: str
) -> list[BackendVerification]:
    """Verify on a sample of `cases` if the fastest backend not yet rejected was never compared with float32.

    That is so after a conversion error in training, and on another type of device than training used.
    """
    previous, _ = bundle.load_verifications()
    rejected = {v.backend for v in previous if v.is_rejection}
    accepted = {v.backend for v in previous if not v.rejection_reason}
    candidates = [
        backend for backend in list_compiled_backends(choose_device(device)) if backend not in rejected
    ]
    sample = sample_cases(cases, _MAX_SAMPLED_CASES)
    if not candidates or candidates[0] in accepted or _describe_missing_data(sample):
        return []
    return verify_locally(bundle, sample, thresholds, device)


def sample_cases(cases: Sequence[Case], max_count: int) -> list[Case]:
    """Return the labelled `cases` or, if they exceed `max_count`, up to half that many of each class."""
    if len(cases := select_labelled_cases(cases)) <= max_count:
        return cases
    groups = ([case for case in cases if case.label.is_diseased is value] for value in (False, True))
    return _sample_groups(groups, max_count)


def build_backends_table(verifications: Sequence[BackendVerification]) -> Table:
    def format_value(value: float | None, style: str) -> str:
        return "" if value is None else format(value, style)

    rows = [
        (
            v.backend,
            v.case_count or "",
            format_value(v.changed_outcome_count, "d"),
            format_value(v.mean_difference, ".4f"),
            format_value(v.max_difference, ".4f"),
            f"no: {v.rejection_reason}" if v.rejection_reason else "yes",
        )
        for v in verifications
    ]
    columns = ("Backend", "Cases", "Outcomes changed", "Mean difference", "Largest", "May serve")
    serving = next((v.backend for v in verifications if not v.rejection_reason), InferenceBackend.FLOAT32)
    return Table(f"Compiled backends against float32: the model runs as {serving}", columns, rows)


def _describe_missing_data(cases: Sequence[Case]) -> str:
    if sum(len(case.images) for case in cases) < _MIN_IMAGE_COUNT:
        return f"the comparison needs at least {_MIN_IMAGE_COUNT} images"
    if len({case.label.is_diseased for case in cases}) < 2:
        return "the comparison needs both healthy and diseased eyes"
    return ""


def _sample_images(cases: Sequence[Case]) -> list[ImageInput]:
    """Sample both classes equally, so that the int8 ranges cover signs of disease however rare it is."""
    groups: tuple[list[ImageInput], ...] = [], []
    for case in cases:
        labels = case.frame_labels or [case.label.is_diseased] * len(case.images)
        for image, is_diseased in zip(case.images, labels, strict=True):
            groups[int(is_diseased)].append(image)
    return _sample_groups(groups, _CALIBRATION_IMAGE_COUNT)


def _sample_groups[T](groups: Iterable[list[T]], total_count: int) -> list[T]:
    rng = random.Random(0)
    return [item for group in groups for item in rng.sample(group, min(total_count // 2, len(group)))]


def _compute_findings(
    model: Model, rules: tasks.Rules, cases: Sequence[Case], thresholds: Thresholds
) -> list[Finding]:
    """Return the outcomes as they would be reported, with the probabilities of the current backend."""
    findings = []
    name = model.backend if model.backend in LOW_PRECISION_BACKENDS else "float32 reference"
    for case, features in iter_case_features(model, cases, f"Comparing backends, {name}"):
        raw = rules.decide_outcome(model.score_eye(case.images, features), thresholds)
        reported = predict_eye(model, rules, thresholds, case.images, features).finding
        findings.append(replace(raw, outcome=reported.outcome))
    return findings
