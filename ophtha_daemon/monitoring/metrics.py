"""Prometheus metrics. They are read from the database, so one endpoint covers every role and machine."""

import contextlib
import datetime
import threading
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Histogram, Metric, generate_latest
from prometheus_client.core import GaugeMetricFamily

from ophtha_daemon.models.findings import Outcome, Task
from ophtha_daemon.monitoring.backend_status import list_backends
from ophtha_daemon.monitoring.drift import LATEST_EXAM_COUNT, DeviceDrift, DriftMonitor
from ophtha_daemon.monitoring.model_errors import find_model_error
from ophtha_daemon.monitoring.status import get_status
from ophtha_daemon.store import alerts, audit, capacity, registry, statistics
from ophtha_daemon.store.database import Session, StoreError, get_current_time
from ophtha_daemon.store.home import Home
from ophtha_daemon.store.tables import Event, Mode

_BUCKETS = (0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30, 60, 180, 600, 3600)
_DRIFT_TIMEOUT_SECONDS = 3
_COMMIT_LAG = datetime.timedelta(minutes=2)
_BACKEND_LABELS = ("model", "task", "mode", "host", "backend")
_DRIFT_LABELS = ("model", "mode", "device", "modality", "signal")
_GAUGES = {  # Name: (help text, *label names)
    "spool_free_bytes": ("Free space on the spool's disk",),
    "spool_size_bytes": ("Size of the spool's disk",),
    "spool_reserve_bytes": ("Free space below which images are refused",),
    "backlog_cap_bytes": ("Backlog size at which backlog images are refused",),
    "backlog_bytes": ("Size of unreported exams that are old or have no model",),
    "database_up": ("Whether the database is reachable",),
    "queue_depth": ("Exams in each state, as in `ophtha status`", "state"),
    "queue_age_seconds": ("Age of the oldest current exam in the queue", "task"),
    "fk_unreported_seconds": ("Age of the oldest current keratitis exam without a delivered report",),
    "roles": ("Running processes of each role", "role"),
    "alerts_failing": ("Alerts that the webhook has not accepted",),
    "model_active": ("Whether the task has an active model", "task"),
    "model_failed": ("Whether the model is damaged or cannot be loaded", "model", "task", "mode"),
    "model_backend": ("The backend that serves a model", *_BACKEND_LABELS),
    "model_backend_skipped": ("A faster backend that is not used", *_BACKEND_LABELS, "reason"),
    "deliveries_pending": ("Report objects not yet delivered", "destination"),
    "deliveries_failed": ("Pending report objects whose last attempt failed", "destination"),
    "delivery_age_seconds": ("Age of the oldest pending report object", "destination"),
    "drifting_devices": ("Devices on which an active model has drifted",),
    "drifting": ("Whether the signal has changed, as in `ophtha drift`", *_DRIFT_LABELS),
    "drift_latest": (f"The signal over the device's latest {LATEST_EXAM_COUNT} exams", *_DRIFT_LABELS),
    "drift_reference": ("The signal over the reference exams", *_DRIFT_LABELS),
}


class Metrics:
    def __init__(self, home: Home) -> None:
        self._home, self._lock = home, threading.Lock()
        self._drift_monitor, self._drift_executor = DriftMonitor(home.database), ThreadPoolExecutor(1)
        self._drift_future: Future[list[DeviceDrift]] | None = None
        self._drifts: list[DeviceDrift] = []
        self._registry = registry = CollectorRegistry()
        self._objects = Counter("ophtha_objects", "Objects received", ["fate"], registry=registry)
        self._outcomes = Counter("ophtha_outcomes", "Eyes reported", ["task", "outcome"], registry=registry)
        self._delivered = Counter("ophtha_delivered", "Objects delivered", ["destination"], registry=registry)
        self._stages = Histogram(
            "ophtha_stage_seconds", "Time in each stage", ["stage"], buckets=_BUCKETS, registry=registry
        )
        for task in Task:  # Prometheus detects an increase only in a series that already exists.
            for outcome in (Outcome.UNGRADABLE, audit.NOT_ANALYSED):
                self._outcomes.labels(task, outcome)
        with home.database.begin_read() as session:
            self._since = get_current_time(session)
        self._counted: dict[int, datetime.datetime] = {}

    def count_events(self) -> None:
        """Count new audit events. They commit out of order, so the last `_COMMIT_LAG` is read again."""
        with self._lock, self._home.database.begin_read() as session:
            committed_before = get_current_time(session) - _COMMIT_LAG
            for event in statistics.iter_events_since(session, self._since):
                if event.id not in self._counted:
                    self._counted[event.id] = event.created_at
                    self._count_event(event)
            self._since = max(self._since, committed_before)
            self._counted = {key: time for key, time in self._counted.items() if time >= self._since}

    def _count_event(self, event: Event) -> None:
        details = event.details
        if event.action == audit.RECEIVE:
            self._objects.labels(details["fate"]).inc()
        elif event.action == audit.DELIVER:
            self._delivered.labels(details["destination"]).inc()
        elif event.action == audit.REPORT:
            for outcome in details["outcomes"]:
                self._outcomes.labels(details["task"], outcome).inc()
        else:
            return
        for stage, seconds in details["seconds"].items():
            self._stages.labels(stage).observe(seconds)

    def render_text(self) -> bytes:
        return generate_latest(self)

    def collect(self) -> Iterator[Metric]:
        home = self._home
        free, total = home.spool.get_disk_space()
        yield _build_gauge("spool_free_bytes", free)
        yield _build_gauge("spool_size_bytes", total)
        yield _build_gauge("spool_reserve_bytes", capacity.get_reserve_bytes(home))
        yield _build_gauge("backlog_cap_bytes", capacity.get_backlog_cap_bytes(home))
        try:
            self.count_events()
            with home.database.begin_read() as session:
                gauges = [*_iter_queue_gauges(session, home), *_iter_model_gauges(session, home)]
            gauges += _iter_drift_gauges(self._get_latest_drifts())
        except StoreError:
            gauges = []
        yield _build_gauge("database_up", bool(gauges))
        yield from gauges
        yield from self._registry.collect()

    def _get_latest_drifts(self) -> list[DeviceDrift]:
        """Return the previous result on timeout: years of exams take longer to compute than a scrape."""
        if self._drift_future is None or self._drift_future.done():
            self._drift_future = self._drift_executor.submit(self._drift_monitor.get_drifts)
        with contextlib.suppress(TimeoutError):
            self._drifts = self._drift_future.result(_DRIFT_TIMEOUT_SECONDS)
        return self._drifts


def _iter_queue_gauges(session: Session, home: Home) -> Iterator[Metric]:
    """Yield the gauges of the job queue, the alert queue and the outbox."""
    settings, current_time = home.settings, get_current_time(session)

    def get_age(since: datetime.datetime | None) -> float:
        return (current_time - since).total_seconds() if since else 0

    status = get_status(session, settings)
    yield _build_gauge("queue_depth", status["queue"].items())
    yield _build_gauge("roles", status["roles"].items())
    yield _build_gauge("model_active", [(task, bool(name)) for task, name in status["models"].items()])
    ages = [(task, get_age(statistics.get_oldest_queued_time(session, task))) for task in Task]
    yield _build_gauge("queue_age_seconds", ages)
    receipt_times = (since for *_, since in alerts.iter_unreported_urgent_exams(session, settings))
    yield _build_gauge("fk_unreported_seconds", get_age(min(receipt_times, default=None)))
    yield _build_gauge("backlog_bytes", capacity.count_backlog_bytes(session, settings))
    yield _build_gauge("alerts_failing", statistics.count_failing_alerts(session))
    rows = statistics.summarise_outbox(session, settings.destination_names).items()
    yield _build_gauge("deliveries_pending", [(name, row.total_count) for name, row in rows])
    yield _build_gauge("deliveries_failed", [(name, row.failed_count) for name, row in rows])
    yield _build_gauge("delivery_age_seconds", [(name, get_age(row.oldest_created_at)) for name, row in rows])


def _iter_model_gauges(session: Session, home: Home) -> Iterator[Metric]:
    failures = [
        (str(bundle), task, mode, bool(find_model_error(session, home, bundle, mode)))
        for mode in Mode
        for task, bundle in registry.get_active_bundles(session, mode).items()
    ]
    yield _build_gauge("model_failed", failures)
    rows = [((row.model, row.task, row.mode, row.host or ""), row) for row in list_backends(session, home)]
    yield _build_gauge("model_backend", [(*labels, row.backend, 1) for labels, row in rows])
    skipped = [(*labels, *item, 1) for labels, row in rows for item in row.skipped_backends.items()]
    yield _build_gauge("model_backend_skipped", skipped)


def _iter_drift_gauges(drifts: Sequence[DeviceDrift]) -> Iterator[Metric]:
    yield _build_gauge("drifting_devices", sum(row.is_drifting and row.mode is Mode.ACTIVE for row in drifts))
    rows = [
        ((drift.model, drift.mode, drift.device, drift.modality, history.signal.name), history)
        for drift in drifts
        for history in drift.histories
    ]
    yield _build_gauge("drifting", [(*labels, history.is_drifting) for labels, history in rows])
    yield _build_gauge("drift_latest", [(*labels, history.latest) for labels, history in rows])
    yield _build_gauge("drift_reference", [(*labels, history.reference) for labels, history in rows])


def _build_gauge(name: str, samples: float | Iterable[Sequence[Any]]) -> Metric:
    """`samples` is one value, or rows of (*label values, value). A row whose value is None is omitted."""
    help_text, *label_names = _GAUGES[name]
    gauge = GaugeMetricFamily(f"ophtha_{name}", help_text, labels=label_names)
    for *labels, value in samples if isinstance(samples, Iterable) else [(samples,)]:
        if value is not None:
            gauge.add_metric(labels, value)
    return gauge
