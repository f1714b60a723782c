"""A Debian system with systemd as PID 1, under systemd-nspawn, in the caller's network namespace."""

import os
import signal
import subprocess
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import psutil

from tests.support.servers import wait_until

TIMEOUT_SECONDS = 600

# systemd-nspawn sees only the trial's cgroup and a private /run, so it changes neither on the host.
_LAUNCH_SCRIPT = """
echo $$ >"$0/cgroup.procs"
exec unshare --mount --cgroup --pid --fork --mount-proc sh -ec '
  mount -t tmpfs tmpfs /run
  mount -t tmpfs tmpfs /sys/fs/cgroup
  mount -t cgroup2 cgroup2 /sys/fs/cgroup
  exec systemd-nspawn "$@"' sh "$@"
"""
_NSPAWN_OPTIONS = (
    "--boot",
    "--register=no",
    "--keep-unit",
    "--link-journal=no",
    "--resolv-conf=off",
    "--console=pipe",
    "--bind=/dev/fuse",
)
_ENVIRONMENT = {"PATH": "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin", "LANG": "C.UTF-8"}


class Container:
    def __init__(self, root: Path, read_only_mounts: Mapping[str, Path]) -> None:
        self.root = root
        self._binds = [f"--bind-ro={source}:{target}" for target, source in read_only_mounts.items()]
        self._init_pid = 0

    @contextmanager
    def boot_system(self) -> Iterator[None]:
        """Boot on entry and power off on exit. The file system persists."""
        with _create_cgroup() as cgroup:
            command = ["sh", "-ec", _LAUNCH_SCRIPT, cgroup, *_NSPAWN_OPTIONS, *self._binds, "-D", self.root]
            process = psutil.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL)

            def find_init() -> list[int]:
                assert process.poll() is None, "systemd-nspawn exited during the boot"
                pids = [child.pid for child in process.children(recursive=True)]
                return [pid for pid in pids if Path(f"/proc/{pid}/root/run/systemd/private").exists()]

            self._init_pid = wait_until(find_init)[0]
            self.run_shell("systemctl is-system-running --wait", expected_code=None)
            try:
                yield
            except Exception as error:
                error.add_note(self.run_shell("journalctl --lines 40 -t ophtha -t systemd"))
                raise
            os.kill(self._init_pid, signal.SIGRTMIN + 4)  # Starts poweroff.target.
            process.wait(TIMEOUT_SECONDS)

    def run_shell(self, script: str, *, user: str = "root", expected_code: int | None = 0) -> str:
        """Return the output of `script`, run in the home directory of `user`. None accepts any exit code."""
        namespaces = ["--mount", "--pid", "--uts", "--ipc", "--cgroup"]
        command = ["nsenter", f"--target={self._init_pid}", *namespaces, "runuser", "-u", user, "--"]
        result = subprocess.run(
            [*command, "bash", "-ec", f"cd; {script}"],
            env=_ENVIRONMENT,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=TIMEOUT_SECONDS,
        )
        message = f"`{script}` exited with {result.returncode}, not {expected_code}:\n{result.stdout}"
        assert expected_code in (None, result.returncode), message
        return result.stdout.strip()

    def get_unit_property(self, name: str, unit: str = "ophtha") -> str:
        return self.run_shell(f"systemctl show --value --property {name} {unit}")


@contextmanager
def _create_cgroup() -> Iterator[Path]:
    """Create a child of this process's cgroup. On exit, kill the processes in it and remove it."""
    mount = next(entry.mountpoint for entry in psutil.disk_partitions(all=True) if entry.fstype == "cgroup2")
    parent = Path("/proc/self/cgroup").read_text().rpartition("0::/")[2].strip()
    cgroup = Path(mount, parent, f"ophtha-trial-{os.getpid()}")
    cgroup.mkdir()
    try:
        yield cgroup
    finally:
        (cgroup / "cgroup.kill").write_text("1")
        wait_until(lambda: "populated 0" in (cgroup / "cgroup.events").read_text())
        for directory, _, _ in cgroup.walk(top_down=False):
            directory.rmdir()
