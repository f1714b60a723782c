"""Runs each role in its own process, and restarts it if it exits or hangs."""

import contextlib
import logging
import os
import re
import signal
import sys
import threading
import time
from collections.abc import Collection
from multiprocessing.connection import Connection
from pathlib import Path
from pkgutil import resolve_name
from typing import TYPE_CHECKING

from ophtha_daemon.core import processes
from ophtha_daemon.core.processes import SPAWN, ExitReason, get_process_name
from ophtha_daemon.core.systemd import notify_systemd
from ophtha_daemon.models.errors import OphthaError

if TYPE_CHECKING:
    from ophtha_daemon.service.heartbeat import HeartbeatWriter
    from ophtha_daemon.store.home import Home

log = logging.getLogger(__name__)

# Import strings, so that each process loads only the libraries of its own role.
_ROLE_FACTORIES = {
    "listener": "ophtha_daemon.service.listener_factory:create_listener",
    "scheduler": "ophtha_daemon.service.scheduler:Scheduler",
    "worker": "ophtha_daemon.analysis.worker:Worker",
    "sender": "ophtha_daemon.service.sender_role:SenderRole",
    "console": "ophtha_daemon.console.server:ConsoleServer",
    "watcher": "ophtha_daemon.watch.watcher:Watcher",
}

_WAITING = b"waiting"
_MISCONFIGURED = 78  # EX_CONFIG
_RESTART_SECONDS = 2
_STOP_SECONDS = 20
_HEARTBEAT_TIMEOUT_SECONDS = 120


class _RoleProcess:
    """One process of a role. Once ready, it sends a heartbeat each second, `_WAITING` while it waits."""

    def __init__(self, directory: Path, role: str, *, is_first: bool) -> None:
        self.role, self.is_first, self.is_ready = role, is_first, False
        self.is_waiting = self._is_hung = False
        self._heartbeats, child_end = SPAWN.Pipe(duplex=False)
        self._oom_kill_counts = _read_oom_kill_counts()
        self.process = SPAWN.Process(target=_run_role, args=(directory, role, child_end), name=role)
        self.process.start()
        child_end.close()
        self.name = get_process_name(self.process.pid)
        self.started_at = self._last_heartbeat_at = time.monotonic()
        log.info("started the %s as process %s", role, self.process.pid)

    def poll_heartbeats(self) -> None:
        with contextlib.suppress(EOFError):
            while self._heartbeats.poll():
                self.is_waiting = self._heartbeats.recv_bytes() == _WAITING
                self.is_ready, self._last_heartbeat_at = True, time.monotonic()
        heartbeat_age = time.monotonic() - self._last_heartbeat_at
        if self.process.is_alive() and heartbeat_age > _HEARTBEAT_TIMEOUT_SECONDS:
            self._is_hung = True
            self.process.kill()

    def get_exit_reason(self) -> ExitReason:
        if self._is_hung or self.process.exitcode not in (0, -signal.SIGKILL, -signal.SIGTERM):
            return ExitReason.CRASHED
        had_oom_kill = _read_oom_kill_counts() != self._oom_kill_counts
        return ExitReason.OUT_OF_MEMORY if had_oom_kill else ExitReason.KILLED


def run_supervisor(home: Home, roles: Collection[str]) -> None:
    """Run until SIGTERM or SIGINT. Jobs then have `_STOP_SECONDS` to finish, or are requeued uncounted."""
    from ophtha_daemon.service.heartbeat import HeartbeatWriter

    processes.start_logging("supervisor")
    stop = _stop_on_signals()
    writer = HeartbeatWriter(home.database)
    children = [_RoleProcess(home.directory, role, is_first=True) for role in dict.fromkeys(roles)]
    was_ready = False
    try:
        while not stop.wait(0.2):
            children = [_ensure_running(child, home.directory, writer) for child in children]
            ready = [child for child in children if child.is_ready and child.process.is_alive()]
            alive = {child.name: child.role for child in ready if not child.is_waiting}
            writer.set_live_roles(alive)
            if not was_ready and (was_ready := len(ready) == len(children)):
                notify_systemd(f"READY=1\nSTATUS=Running: {', '.join(alive.values())}")
            notify_systemd("WATCHDOG=1")
    finally:
        notify_systemd("STOPPING=1")
        for child in children:
            child.process.terminate()
        deadline = time.monotonic() + _STOP_SECONDS
        for child in children:
            child.process.join(max(0, deadline - time.monotonic()))
            child.process.kill()
            child.process.join(1)
            writer.record_exit(child.name, ExitReason.STOPPED)
        writer.close()


def _ensure_running(child: _RoleProcess, directory: Path, writer: HeartbeatWriter) -> _RoleProcess:
    child.poll_heartbeats()
    code = child.process.exitcode
    # After startup, an error in the settings file must not stop the other roles.
    if code == _MISCONFIGURED and child.is_first:
        raise OphthaError(f"The {child.role} cannot start; see the error above.")
    if code is None or time.monotonic() - child.started_at < _RESTART_SECONDS:
        return child
    exit_reason = child.get_exit_reason()
    log.error("the %s %s (code %d); starting it again", child.role, exit_reason, code)
    writer.record_exit(child.name, exit_reason)
    return _RoleProcess(directory, child.role, is_first=False)


def _read_oom_kill_counts() -> list[str]:
    """Return the kernel's OOM kill counter, if it has one."""
    counters = Path("/proc/vmstat")
    return re.findall(r"oom_kill \d+", counters.read_text()) if counters.exists() else []


def _run_role(directory: Path, role: str, heartbeats: Connection) -> None:
    processes.configure_privacy()
    processes.configure_gc()
    processes.start_logging(role)
    if role == "listener":
        processes.configure_thread_memory()
    stop = _stop_on_signals()
    from ophtha_daemon.store.heartbeats import unregister_process
    from ophtha_daemon.store.home import Home

    try:
        home = Home(directory)
        name = get_process_name()
        processes.start_parent_monitor(lambda: unregister_process(home.database, name, ExitReason.KILLED))
        if role == "worker":
            with contextlib.suppress(OSError):  # The OOM killer must prefer the worker to the listener.
                Path("/proc/self/oom_score_adj").write_text("500")
        runner = resolve_name(_ROLE_FACTORIES[role])(home)
        threading.Thread(target=_send_heartbeats, args=(heartbeats, runner), daemon=True).start()
        runner.run(stop)
    except OphthaError as error:
        log.error("%s", error)
        sys.exit(_MISCONFIGURED)
    except Exception as error:
        log.error("%s", processes.format_exception_location(error))
        os._exit(1)  # A thread that the role started must not keep the process alive.


def _send_heartbeats(heartbeats: Connection, runner: object) -> None:
    with contextlib.suppress(BrokenPipeError):
        while True:
            heartbeats.send_bytes(_WAITING if getattr(runner, "is_waiting", False) else b"")
            time.sleep(1)


def _stop_on_signals() -> threading.Event:
    stop = threading.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        # Set from another thread: the signal can interrupt this one while it holds the event's lock.
        signal.signal(number, lambda *_: threading.Thread(target=stop.set).start())
    return stop
