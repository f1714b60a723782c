"""Drift detection: changes over time in each model's results for each device."""

import datetime
import hashlib
import time
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ophtha_daemon.datasets.review_labels import find_seen_exams, list_eye_labels
from ophtha_daemon.models.evaluation.results import Table
from ophtha_daemon.models.findings import Modality, Task
from ophtha_daemon.monitoring import shift_detection
from ophtha_daemon.monitoring.shift_detection import MAX_REFERENCE_SIZE, MIN_REFERENCE_SIZE, Signal, Values
from ophtha_daemon.store import alerts, registry
from ophtha_daemon.store import drift as drift_store
from ophtha_daemon.store.database import Database, Session
from ophtha_daemon.store.review_queries import get_latest_outcomes
from ophtha_daemon.store.tables import Mode, RegisteredBundle
from ophtha_daemon.workflows.comparison import score_agreement

DISTANCE = Signal("distance", "Distance from the training images", is_rate=False, directions=(-1, 1))
UNGRADABLE = Signal("ungradable", "Ungradable", is_rate=True, directions=(1,))
INDETERMINATE = Signal("indeterminate", "Indeterminate", is_rate=True, directions=(1,))
# `min_window` exceeds one session of glaucoma patients, which is not drift.
POSITIVE = Signal("positive", "Positive", is_rate=True, directions=(-1, 1), min_window=80)
AGREEMENT = Signal("agreement", "Agreement with the random sample", is_rate=True, directions=(-1,))
SIGNALS = (DISTANCE, UNGRADABLE, INDETERMINATE, POSITIVE, AGREEMENT)

LATEST_EXAM_COUNT = 40

_MAX_CACHE_SECONDS = 300
_THRESHOLD_DEPENDENT = (INDETERMINATE, POSITIVE, AGREEMENT)
# Other devices can have other patient populations, and so other disease rates.
_COMPARABLE_ACROSS_DEVICES = (DISTANCE, UNGRADABLE, INDETERMINATE)


@dataclass(frozen=True)
class SignalHistory:
    signal: Signal
    values: Values
    """One per exam, because a patient's two eyes are not independent. NaN if there is no value."""
    reference: float | None
    latest: float | None
    shift: shift_detection.Shift | None

    @property
    def is_drifting(self) -> bool:
        return self.shift is not None and self.shift.is_significant

    def __str__(self) -> str:
        shift, title = self.shift, self.signal.title.lower()
        assert shift
        before, after = map(self.signal.format_value, (shift.before, shift.after))
        when = "on earlier devices" if shift.is_from_other_devices else "at first"
        return f"{title} is {after} in the latest {shift.window} exams, and was {before} {when}"


@dataclass(frozen=True)
class DeviceDrift:
    """One model's results for one device and modality."""

    key: str
    model: str
    mode: Mode
    device: str
    modality: Modality
    days: NDArray[np.datetime64]
    """The date of each exam, ascending."""
    counted_exams: int
    """The number of exams since the last `accept_drift`."""
    histories: list[SignalHistory]

    @property
    def exams(self) -> int:
        return len(self.days)

    @property
    def is_drifting(self) -> bool:
        return any(history.is_drifting for history in self.histories)

    @property
    def status(self) -> str:
        if shifts := [str(history) for history in self.histories if history.is_drifting]:
            return f"Drifting: {'; '.join(shifts)}."
        if self.counted_exams < (min_count := MIN_REFERENCE_SIZE + shift_detection.WINDOWS[1]):
            return f"Too few exams to tell: {self.counted_exams} of {min_count}."
        return "No drift seen."

    @property
    def table(self) -> Table:
        rows = []
        for history in self.histories:
            values = map(history.signal.format_value, (history.reference, history.latest))
            rows.append([history.signal.title, *values, "drifting" * history.is_drifting])
        title = f"{self.device} ({self.modality}), read by {self.model} ({self.mode}): {self.exams} exams"
        return Table(title, ("Measure", "Reference", f"Latest {LATEST_EXAM_COUNT}", ""), rows)


def compute_drift(session: Session) -> list[DeviceDrift]:
    """Return the drift of every active and shadow model on every device."""
    bundles = ((registry.get_active_bundle(session, task, mode), mode) for task in Task for mode in Mode)
    return [drift for bundle, mode in bundles if bundle for drift in _iter_drifts(session, bundle, mode)]


class DriftMonitor:
    """Caches `compute_drift` for 100 times its run time, up to `_MAX_CACHE_SECONDS`."""

    def __init__(self, database: Database) -> None:
        self._database, self._expires_at = database, time.monotonic()
        self._drifts: list[DeviceDrift] = []

    def get_drifts(self) -> list[DeviceDrift]:
        if (started := time.monotonic()) >= self._expires_at:
            with self._database.begin_read() as session:
                self._drifts = compute_drift(session)
            self._expires_at = started + min(_MAX_CACHE_SECONDS, 100 * (time.monotonic() - started))
        return self._drifts

    def raise_alerts(self) -> None:
        """Raise alerts for active models only: shadow models produce no reports."""
        active = [drift for drift in self.get_drifts() if drift.mode is Mode.ACTIVE]
        texts = {
            drift.key: f"{drift.model} on {drift.device}. {drift.status} See `ophtha drift`."
            for drift in active
            if drift.is_drifting
        }
        shifted_keys = {drift.key for drift in active if any(history.shift for history in drift.histories)}
        with self._database.begin_write() as session:
            alerts.update_condition_alerts(session, alerts.DRIFT, texts, shifted_keys)


def accept_drift(session: Session, drift: DeviceDrift, author: str = "") -> None:
    """Use the device's next exams as its new reference."""
    drift_store.reset_baseline(session, drift.key, author, model=drift.model, device=drift.device)


def _iter_drifts(session: Session, bundle: RegisteredBundle, mode: Mode) -> Iterator[DeviceDrift]:
    # Training patients are excluded, because their distances are lower than those of new patients.
    seen_ids = find_seen_exams(session, bundle, list_eye_labels(session, bundle.task))
    signal_rows = drift_store.iter_exam_signals(session, bundle.id)
    rows = [
        (
            min(date or datetime.date.max, received_at.date()),
            exam_id,
            (device, modality),
            received_at,
            *fields,
        )
        for device, modality, exam_id, date, received_at, *fields in signal_rows
        if exam_id not in seen_ids
    ]
    if not rows:
        return
    rows.sort(key=lambda row: row[:2])  # By exam date, so that an archive received late counts as history.
    dates, exam_ids, devices, receipt_times, analysis_times, *columns = zip(*rows, strict=True)
    agreement = _compute_agreement(session, bundle)
    columns.append(tuple(map(agreement.get, exam_ids)))
    values = {signal: np.array(column, float) for signal, column in zip(SIGNALS, columns, strict=True)}
    days = np.array(dates, "datetime64[D]")
    analysed_at = np.array([analysis_time.timestamp() for analysis_time in analysis_times])
    receipt_seconds = np.array([receipt_time.timestamp() for receipt_time in receipt_times])
    has_thresholds = analysed_at >= registry.get_current_thresholds(session, bundle).created_at.timestamp()
    indices_by_device = defaultdict(list)
    for index, device in enumerate(devices):
        indices_by_device[device].append(index)

    def select_values(signal: Signal, exams: NDArray[np.integer]) -> Values:
        selected = values[signal][exams[has_thresholds[exams]] if signal in _THRESHOLD_DEPENDENT else exams]
        return selected[~np.isnan(selected)]

    for (device, modality), index_list in sorted(indices_by_device.items()):
        key = hashlib.sha256(f"{bundle.sha256} {modality} {device}".encode()).hexdigest()[:8]
        indices, baseline = np.array(index_list), drift_store.get_baseline_time(session, key)
        # The reference starts after the last exam received before `baseline`. Exams are sorted by date, so
        # neither reprocessing nor an archive received later adds older exams to it.
        accepted = indices[receipt_seconds[indices] <= baseline.timestamp()] if baseline else indices[:0]
        counted = indices[indices > accepted.max(initial=-1)]
        # A new device has no history, so it is compared with previous devices until it is accepted.
        first_index = 0 if baseline else indices[0]
        previous = np.flatnonzero([other is modality for _, other in devices[:first_index]])
        histories = []
        for signal in SIGNALS:
            others = select_values(signal, previous if signal in _COMPARABLE_ACROSS_DEVICES else previous[:0])
            series = select_values(signal, counted)
            histories.append(_build_history(signal, values[signal][indices], series, others))
        name = device or "unnamed device"
        yield DeviceDrift(key, str(bundle), mode, name, modality, days[indices], len(counted), histories)


def _build_history(signal: Signal, values: Values, series: Values, other_devices: Values) -> SignalHistory:
    """Test `series`, the counted part of `values`, against its own start and against `other_devices`."""
    size = max(MIN_REFERENCE_SIZE, min(MAX_REFERENCE_SIZE, len(series) - LATEST_EXAM_COUNT))
    samples = series[:size], series[-LATEST_EXAM_COUNT:]
    reference, latest = map(signal.summarise_values, samples) if len(series) else (None, None)
    shift = shift_detection.find_strongest_shift(signal, series, other_devices[-MAX_REFERENCE_SIZE:])
    if shift and shift.is_significant:
        reference = shift.before
    return SignalHistory(signal, values, reference, latest, shift)


def _compute_agreement(session: Session, bundle: RegisteredBundle) -> dict[int, float]:
    """Return, for each exam of the random sample, 1 if all definite results match the reviews on disease."""
    outcomes, scores = get_latest_outcomes(session, bundle, only_sampled=True), dict[int, float]()
    for label in list_eye_labels(session, bundle.task, only_sampled=True):
        if label.is_comparable and (outcome := outcomes.get((label.exam_id, label.eye_key))):
            score = score_agreement(label.outcome, outcome)
            scores[label.exam_id] = np.fmin(scores.get(label.exam_id, np.nan), score)
    return scores
