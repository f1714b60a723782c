"""Calibrates a registered model for a site's devices, and selects thresholds that meet a target."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ophtha_daemon.models import tasks
from ophtha_daemon.models.case_scoring import score_cases
from ophtha_daemon.models.cases import select_labelled_cases
from ophtha_daemon.models.errors import OphthaError
from ophtha_daemon.models.evaluation.results import OperatingPoint, Table
from ophtha_daemon.models.operating_points import select_operating_point
from ophtha_daemon.models.scope.assessment import DeviceAssessment
from ophtha_daemon.models.tasks import Thresholds
from ophtha_daemon.store.home import Home
from ophtha_daemon.workflows.device_validation import build_results_table
from ophtha_daemon.workflows.held_out_scores import load_held_out
from ophtha_daemon.workflows.labelled_data import BlockWriter, DataSelection, open_dataset
from ophtha_daemon.workflows.measurement_calibration import calibrate_measurements
from ophtha_daemon.workflows.model_card import list_limitations
from ophtha_daemon.workflows.validation import StoredModel, change_thresholds

_MAX_POINT_ROWS = 20

type Targets = Mapping[str, float]
"""The minimum `sensitivity`, `specificity` or both."""


class ThresholdFit(NamedTuple):
    model: str
    """`NAME:VERSION`."""
    version: int | None
    """The new version of the thresholds; None in a dry run."""


def fit_measurements(
    home: Home, name: str, selection: DataSelection, dry_run: bool, write_blocks: BlockWriter
) -> ThresholdFit:
    """Fit the vCDR's offset, interval and repeatability."""
    model = StoredModel.from_name(home, name)
    with open_dataset(home, model.registered.task, selection, write_blocks) as dataset:
        calibration = calibrate_measurements(home, model, dataset, dry_run)
    write_blocks(*calibration.tables)
    return ThresholdFit(str(model.registered), calibration.version)


def fit_thresholds(
    home: Home,
    name: str,
    selection: DataSelection | None,
    targets: Targets,
    dry_run: bool,
    write_blocks: BlockWriter,
) -> ThresholdFit:
    """Calibrate the devices of `selection` and meet `targets`. Without `selection`, use held-out scores."""
    model = StoredModel.from_name(home, name)
    name, current, manifest = str(model.registered), model.thresholds.values, model.bundle.manifest
    if selection:
        with open_dataset(home, manifest.task, selection, write_blocks) as dataset:
            dataset.cases, trained_on = model.find_untrained_cases(dataset)
            write_blocks(trained_on)
            # Reports use float32 for borderline eyes, and any eye may be borderline at the fitted threshold.
            cases, device = select_labelled_cases(dataset.cases), home.settings.analysis.device
            scored = score_cases(model.bundle, cases, current, device, use_float32=True)
    else:
        scored, dataset = load_held_out(home, model.bundle, current)
    basis = f"{len(scored)} {'unseen' if selection else 'held-out'} cases"
    assessment = DeviceAssessment(model.scope, scored, manifest.thresholds)
    # A target on the training devices changes the model's own thresholds, unless a device is set apart.
    candidates = assessment.list_calibration_groups() if selection else []
    groups = [group for group in candidates if not targets or group.device.is_fitted_separately]
    if not (targets or groups):
        raise OphthaError("No eye is gradable, so no device can be calibrated.")
    results = [assessment.calibrate_device(group) for group in groups]
    write_blocks(build_results_table("Calibrated devices, at the thresholds from training", results))

    def select_changes(indices: Sequence[int], thresholds: Thresholds, subject: str) -> Thresholds:
        evaluator, decided = (
            tasks.get_evaluator(manifest.task),
            assessment.decide_as_accepted(indices, current),
        )
        points = evaluator.compute_operating_points(decided, thresholds)
        return _select_changes(points, thresholds, targets, f"The trade-off on {subject}", write_blocks)

    changes: Thresholds = {}
    if targets:
        separate = {index for group in groups for index in group.indices}
        if not groups or any(set(group.indices) - separate for group in candidates):
            shared = [index for index in range(len(scored)) if index not in separate]
            changes = select_changes(shared, current, basis)
        for group in groups:
            overrides = select_changes(group.indices, current | dict(changes), str(group.device))
            assessment.update_device(group, thresholds=dict(overrides))

    lines = list_limitations(manifest, bool(dataset.stable_sources) if selection else None)
    lines.append("Fitted on these cases, the metrics are optimistic. Run `ophtha validate` on other cases.")
    write_blocks(lines)
    if dry_run:
        return ThresholdFit(name, None)
    goal = " and ".join(f"{measure} of {target:g} or more" for measure, target in targets.items())
    actions = [f"calibrated for {group.device}" for group in groups] + [f"fitted for {goal}"] * bool(goal)
    note = f"{', '.join(actions)} on {basis}"
    stored = change_thresholds(home, name, changes, note, dataset, (model, assessment.scope))
    return ThresholdFit(name, stored.version)


def _select_changes(
    points: list[OperatingPoint], current: Thresholds, targets: Targets, title: str, write_blocks: BlockWriter
) -> Thresholds:
    """Return the thresholds that must change to meet `targets`. The trade-off is written on failure too."""
    selected = None
    try:
        selected = select_operating_point(
            points, current, targets.get("sensitivity"), targets.get("specificity")
        )
    finally:
        write_blocks(_build_trade_off_table(title, points, selected))
    lines = [
        "Sensitivity and specificity are those of the reports: "
        "an indeterminate or ungradable eye counts against them."
    ]
    for measure, target in targets.items():
        if (low := getattr(selected, measure).low or 0) < target:
            lines.append(f"With so few cases, the true {measure} may be as low as {low:.2f}.")
    write_blocks(lines)
    return {key: value for key, value in selected.thresholds.items() if value != current[key]}


def _build_trade_off_table(
    title: str, points: list[OperatingPoint], selected: OperatingPoint | None
) -> Table:
    keys = points[0].thresholds if points else ()
    varying = [key for key in keys if len({point.thresholds[key] for point in points}) > 1]
    stride = 1 + len(points) // _MAX_POINT_ROWS
    rows: list[Any] = []
    for index, point in enumerate(points):
        if index % stride == 0 or point is selected or point is points[-1]:
            metrics = point.sensitivity, point.specificity, point.false_positive_count, point.coverage
            rows.append((*map(point.thresholds.get, varying), *metrics, "chosen" * (point is selected)))
    return Table(title, (*varying, "Sensitivity", "Specificity", "False positives", "Coverage", ""), rows)
