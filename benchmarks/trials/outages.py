"""Simulate PACS, database and disk outages, and check that the daemon recovers without an operator."""

import contextlib
import ctypes
import os
import signal
import socket
import subprocess
import threading
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path

import psutil

from benchmarks.trials.archive import Archive
from benchmarks.trials.deployment import TIMEOUT_SECONDS, Site, TrialEnvironment, TrialResult
from ophtha_daemon.demo.pacs import LOOPBACK
from tests.support.servers import Postgres, wait_until

_OUT_OF_RESOURCES = 0xA700


def run_pacs_outages(environment: TrialEnvironment, seconds: int = 20) -> TrialResult:
    recoveries = {}
    with closing(Site(environment)) as site, site.harness.run_daemon():
        with site.generate_traffic():
            for outage in (_stop_pacs, _reject_stores, _freeze_connections, _freeze_stores):
                site.wait_for_reports(3)
                with outage(site):
                    time.sleep(seconds)
                    assert site.get_status()["peers"][0]["error"], "`status` does not show the peer error"
                recoveries[outage.__name__.strip("_")] = site.wait_for_reports()
        site.wait_until_idle()
        return {"seconds to the next report": recoveries, **site.check_consistency()}


@contextmanager
def _stop_pacs(site: Site) -> Iterator[None]:
    stopped = site.archive
    stopped.close()
    yield
    site.archive = Archive(stopped.port)
    for name in ("reports", "cited", "store_count"):
        setattr(site.archive, name, getattr(stopped, name))


@contextmanager
def _reject_stores(site: Site) -> Iterator[None]:
    site.archive.get_status = lambda: _OUT_OF_RESOURCES
    yield
    site.archive.get_status = lambda: 0


@contextmanager
def _freeze_connections(site: Site) -> Iterator[None]:
    with _stop_pacs(site), socket.create_server((LOOPBACK, site.archive.port)):
        yield


@contextmanager
def _freeze_stores(site: Site) -> Iterator[None]:
    unblock = threading.Event()
    site.archive.get_status = lambda: 0 if unblock.wait(TIMEOUT_SECONDS) else _OUT_OF_RESOURCES
    try:
        yield
    finally:
        unblock.set()


def run_database_outages(environment: TrialEnvironment, restarts: int = 5) -> TrialResult:
    """Crash Postgres `restarts` times and then suspend it, or hold SQLite's write lock."""
    recoveries = []
    with closing(Site(environment, database={"timeout_seconds": 3})) as site, site.harness.run_daemon():
        postgres = environment.postgres
        outages = (
            [*(_stop_postgres(postgres) for _ in range(restarts)), freeze_postgres(postgres)]
            if postgres
            else []
        )
        with site.generate_traffic(in_flight=1000):
            for outage in outages or [_lock_database(site)]:
                site.wait_for_reports(3)
                rejection_count = site.status_counts[_OUT_OF_RESOURCES]
                with outage:
                    wait_until(lambda before=rejection_count: site.status_counts[_OUT_OF_RESOURCES] > before)
                recoveries.append(site.wait_for_reports())
        site.wait_until_idle()
        assert "starting it again" not in site.read_log(), "a role process was restarted"
        return {"seconds to the next report": recoveries, **site.check_consistency()}


@contextmanager
def _stop_postgres(postgres: Postgres) -> Iterator[None]:
    postgres.stop_server()
    try:
        yield
    finally:
        postgres.start_server()


def list_postgres_processes(postgres: Postgres) -> list[psutil.Process]:
    server = psutil.Process(int((postgres.directory / "data/postmaster.pid").read_text().split()[0]))
    return [server, *server.children()]


@contextmanager
def freeze_postgres(postgres: Postgres) -> Iterator[None]:
    list_postgres_processes(postgres)[0].suspend()  # The postmaster first, so that it cannot fork.
    processes = list_postgres_processes(postgres)
    try:
        _send_signal(processes, signal.SIGSTOP)
        yield
    finally:
        _send_signal(processes, signal.SIGCONT)


def _send_signal(processes: list[psutil.Process], number: int) -> None:
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.send_signal(number)


@contextmanager
def _lock_database(site: Site) -> Iterator[None]:
    with site.harness.home.database.begin_write() as session:
        session.connection()
        yield


def run_disk_outage(environment: TrialEnvironment, megabytes: int = 64) -> TrialResult:
    """Put the home on a tmpfs of `megabytes`, and fill it with images and then with an unrelated file."""
    disk = environment.directory / "disk"
    small = replace(environment, directory=disk)
    storage = {"min_free_megabytes": megabytes // 8}
    with _create_tmpfs(disk, megabytes), closing(Site(small, storage=storage)) as site:
        site.harness.log_path = environment.directory / "home.log"
        with site.harness.run_daemon():
            metrics = _fill_home(site, disk)
        assert "No space left" in site.read_log() or "disk is full" in site.read_log(), "no write ever failed"
        # Retention deleted the files of delivered exams to free space.
        return metrics | site.check_consistency(has_files=False)


def _fill_home(site: Site, disk: Path) -> TrialResult:
    def wait_for_more_exams() -> None:
        accepted = len(site.acknowledged)
        wait_until(lambda: len(site.acknowledged) > accepted + 5, TIMEOUT_SECONDS)

    with site.generate_traffic(in_flight=1000):
        with _reject_stores(site):
            wait_until(lambda: site.status_counts[_OUT_OF_RESOURCES], TIMEOUT_SECONDS)
            fitted = len(site.acknowledged)
        wait_for_more_exams()
        with _fill_disk(disk / "filler"):
            time.sleep(30)
        recovery = site.wait_for_reports()
        wait_for_more_exams()
    site.wait_until_idle()
    return {
        "exams that fitted": fitted,
        "rejections": site.status_counts[_OUT_OF_RESOURCES],
        "seconds to the next report": recovery,
    }


@contextmanager
def _create_tmpfs(directory: Path, megabytes: int) -> Iterator[None]:
    """Mount a tmpfs at `directory` in a new mount namespace for this thread. Requires root."""
    assert ctypes.CDLL(None).unshare(os.CLONE_NEWNS) == 0, "unshare(CLONE_NEWNS) failed; run as root"
    directory.mkdir()
    subprocess.run(["mount", "--make-rprivate", "/"], check=True)
    subprocess.run(["mount", "-t", "tmpfs", "-o", f"size={megabytes}m", "spool", directory], check=True)
    try:
        yield
    finally:
        subprocess.run(["umount", "--lazy", directory], check=True)


@contextmanager
def _fill_disk(filler: Path) -> Iterator[None]:
    """Keep the file system full by appending to `filler` from a thread."""
    done, descriptor = threading.Event(), os.open(filler, os.O_WRONLY | os.O_CREAT)

    def write_zeros() -> None:
        while not done.wait(0.02):
            with contextlib.suppress(OSError):
                while True:
                    os.write(descriptor, bytes(2**16))

    thread = threading.Thread(target=write_zeros)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
        os.close(descriptor)
        filler.unlink()
