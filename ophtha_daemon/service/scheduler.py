"""The scheduler role's periodic jobs. Each is safe to run from several processes concurrently."""

import threading
import time
from functools import partial

from ophtha_daemon.intake.transfers import close_idle_exams
from ophtha_daemon.maintenance import incomplete_exams, retention
from ophtha_daemon.monitoring import webhook
from ophtha_daemon.monitoring.drift import DriftMonitor
from ophtha_daemon.monitoring.endpoints import Endpoints
from ophtha_daemon.monitoring.model_errors import raise_model_alerts
from ophtha_daemon.service import clock
from ophtha_daemon.store import alerts, scheduling
from ophtha_daemon.store.home import Home
from ophtha_daemon.watch.open_exams import list_unscanned_exam_ids


class Scheduler:
    def __init__(self, home: Home) -> None:
        self._home, self._endpoints = home, Endpoints(home)
        self._started_at = time.monotonic()

    def run(self, stop: threading.Event) -> None:
        clock.run_schedule(self._build_schedule(), stop)
        self._endpoints.close()

    def _close_exams(self) -> None:
        close_idle_exams(self._home, list_unscanned_exam_ids(self._home, time.monotonic() - self._started_at))

    def _build_schedule(self) -> clock.Schedule:
        home, settings = self._home, self._home.settings
        yield self._close_exams, _clip_interval(0.2, settings.grouping.quiet_seconds / 4, 1)
        retention_seconds = settings.storage.retention_days * 86_400
        yield partial(retention.remove_expired, home), _clip_interval(5, retention_seconds, 3600)
        yield partial(retention.remove_oldest_if_disk_low, home), 5
        yield partial(incomplete_exams.fetch_missing_files, home), 5
        yield partial(incomplete_exams.resume_complete_exams, home), 5
        yield partial(retention.remove_orphans, home), 3600
        yield partial(scheduling.reset_future_timestamps, home), 60
        if settings.monitoring.port:
            yield self._endpoints.ensure_running, 15
        if settings.monitoring.webhook_url:
            interval = _clip_interval(0.5, settings.monitoring.stuck_seconds / 4, 15)
            yield partial(alerts.raise_due_alerts, home.database, settings), interval
            yield DriftMonitor(home.database).raise_alerts, interval
            yield partial(raise_model_alerts, home), interval
            yield partial(webhook.send_due_alerts, home), 1


def _clip_interval(minimum: float, value: float, maximum: float) -> float:
    return min(maximum, max(minimum, value))
