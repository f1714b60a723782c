"""A test deployment: a daemon, a PACS that retries until images are acknowledged, and a consistency check."""

import itertools
import logging
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from pydicom import Dataset
from sqlalchemy import func, select

from benchmarks.trials.archive import Archive
from ophtha_daemon.demo.objects import Study
from ophtha_daemon.demo.pacs import DemoPacs
from ophtha_daemon.demo.phantoms import cornea
from ophtha_daemon.models.errors import OphthaError
from ophtha_daemon.monitoring import status as monitoring_status
from ophtha_daemon.store.record_tables import MESSAGE_TYPES
from ophtha_daemon.store.tables import Analysis, Exam, Instance, InstanceState, ReportObject, Revision
from tests.support.harness import DaemonHarness, build_peer
from tests.support.servers import Postgres, wait_until

TrialResult = dict[str, Any]
TIMEOUT_SECONDS = 900

logging.getLogger("pynetdicom").setLevel(logging.CRITICAL)  # Refused connections are expected.


@dataclass(frozen=True)
class TrialEnvironment:
    directory: Path
    postgres: Postgres | None
    bundle: Path

    def create_database_settings(self) -> dict[str, Any]:
        return {"url": self.postgres.create_database()} if self.postgres else {}


@contextmanager
def repeat_in_thread(run_step: Callable[[], None], interval_seconds: float = 0.1) -> Iterator[None]:
    """Call `run_step` repeatedly while the block runs. Assert afterwards that it never raised."""
    stop, completed = threading.Event(), threading.Event()

    def run_loop() -> None:
        while not stop.wait(interval_seconds):
            run_step()
        completed.set()

    thread = threading.Thread(target=run_loop, daemon=True)
    thread.start()
    try:
        yield
    finally:
        stop.set()
    thread.join()
    assert completed.is_set(), f"{run_step} raised an exception"


class Site:
    def __init__(
        self,
        environment: TrialEnvironment,
        dimse_timeout: float = 60,
        archive: Archive | None = None,
        **sections: Any,
    ) -> None:
        self.archive = archive or Archive()
        self._router = DemoPacs()
        self._router._entity.dimse_timeout = dimse_timeout  # Bounds the wait for a killed listener.
        settings: dict[str, Any] = {
            "database": environment.create_database_settings(),
            "grouping": {"quiet_seconds": 1},
            "delivery": {"timeout_seconds": 5, "longest_backoff_seconds": 2},
            "monitoring": {"port": 0},
        }
        for name, values in sections.items():
            settings[name] = settings[name] | values if name in settings else values
        self.harness = DaemonHarness(
            environment.directory / "home", peers=[build_peer(self.archive)], **settings
        )
        self.harness.activate_bundles(environment.bundle)
        self.acknowledged: dict[str, set[str]] = defaultdict(set)
        self.status_counts: Counter[int | None] = Counter()
        self._numbers = itertools.count(1)

    def close(self) -> None:
        self.archive.close()
        self._router.close()
        self.harness.home.database.engine.dispose()

    def build_exam(self, frames: int = 3) -> list[Dataset]:
        return Study(f"TRIAL-{next(self._numbers)}").build_confocal_series(make_frames()[:frames])

    def forward(self, images: list[Dataset]) -> None:
        """Send `images`, and resend the unacknowledged ones as a PACS does."""
        deadline = time.monotonic() + TIMEOUT_SECONDS
        while True:
            statuses: list[int | None] = [None] * len(images)
            with suppress(OphthaError, RuntimeError, OSError):  # The listener is down or was killed.
                statuses = self._router.send_images(images, self.harness.port)
            self.status_counts.update(statuses)
            for image, status in zip(images, statuses, strict=True):
                if status == 0:
                    self.acknowledged[image.PatientID].add(image.SOPInstanceUID)
            if not (images := [image for image, status in zip(images, statuses, strict=True) if status != 0]):
                return
            assert time.monotonic() < deadline, f"{len(images)} images unacknowledged at the timeout"
            time.sleep(0.3)

    @property
    def unreported_count(self) -> int:
        return len(self.acknowledged.keys() - self.archive.cited.keys())

    def generate_traffic(self, in_flight: int = 8) -> AbstractContextManager[None]:
        """Send new exams from a thread whenever fewer than `in_flight` are unreported."""

        def send_exam() -> None:
            if self.unreported_count < in_flight:
                self.forward(self.build_exam())

        return repeat_in_thread(send_exam)

    def wait_for_reports(self, exam_count: int = 1) -> float:
        """Wait until the PACS has reports on `exam_count` more exams. Return the elapsed seconds."""
        started, expected = time.monotonic(), len(self.archive.cited) + exam_count
        wait_until(lambda: len(self.archive.cited) >= expected, TIMEOUT_SECONDS)
        return round(time.monotonic() - started, 1)

    def get_status(self) -> monitoring_status.Json:
        with self.harness.home.database.begin_read() as session:
            return monitoring_status.get_status(session, self.harness.home.settings)

    def wait_until_idle(self) -> None:
        def is_idle() -> bool:
            status = self.get_status()
            active_counts = [status["queue"][state] for state in ("receiving", "queued", "analysing")]
            return not any(active_counts) and not any(peer["undelivered"] for peer in status["peers"])

        wait_until(is_idle, TIMEOUT_SECONDS)

    def check_consistency(self, *, has_files: bool = True) -> TrialResult:
        """Assert that acknowledged images are stored and referenced, with one report set per revision."""
        home = self.harness.home
        with home.database.begin_read() as session:
            images = session.scalars(select(Instance).where(Instance.state == InstanceState.IN_EXAM)).all()
            counts = select(Exam.patient_id, func.count()).join(Revision).group_by(Exam.patient_id)
            revisions = dict(session.execute(counts).all())
            is_dicom = ReportObject.report_type.not_in(MESSAGE_TYPES)
            written = set(session.scalars(select(ReportObject.sop_instance_uid).where(is_dicom)))
            failures = session.scalar(select(func.count()).where(Analysis.failure.is_not(None)))
        acknowledged = set().union(*self.acknowledged.values())
        assert acknowledged, "no image was acknowledged"
        assert sorted(acknowledged) == sorted(image.sop_instance_uid for image in images), "UIDs differ"
        assert not has_files or all(home.spool.has_file(image.file) for image in images), "missing spool file"
        assert self.archive.cited == self.acknowledged, "an acknowledged image is not referenced by any SR"
        assert written == {uid for reports in self.archive.reports.values() for _, uid in reports}
        for patient, reports in self.archive.reports.items():
            counts_by_type = Counter(modality for modality, _ in reports)
            sr, pdf, key_objects = (counts_by_type[modality] for modality in ("SR", "DOC", "KO"))
            assert sr == pdf == revisions[patient] >= key_objects, (patient, counts_by_type)
        assert failures == 0, f"{failures} healthy exams were not analysed"
        assert not any(self.get_status()["queue"].values()), self.get_status()
        return {
            "images": len(acknowledged),
            "exams": len(revisions),
            "revisions": sum(revisions.values()),
            "report objects": len(written),
            "sent again under the same UID": self.archive.store_count - len(written),
        }

    def read_log(self) -> str:
        return self.harness.log_path.read_text()


@cache
def make_frames() -> Any:
    return cornea.draw_frames(7000, 3)
