"""A hospital's server: a container with an administrator, the source of both releases, and a PACS."""

import functools
import json
import re
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import requests
from pydicom import Dataset
from pynetdicom import evt

from benchmarks.trials.systemd.container import TIMEOUT_SECONDS, Container
from ophtha_daemon.demo.objects import Study
from ophtha_daemon.demo.pacs import DemoPacs, is_listening
from ophtha_daemon.demo.phantoms import cornea
from tests.support.servers import wait_until

HOME = "/var/lib/ophtha"
INSTALL = "/usr/src/current/deploy/install.sh"
LISTENER_PORT, PACS_PORT, CONSOLE_PORT = 11112, 104, 8712
HOME_PYTHON = "/home/shared/python3.14"
"""An interpreter that every user can run, but that `ProtectHome` hides from the service."""

_SETTINGS = f"""
[site]
demonstration = true
[grouping]
quiet_seconds = 2
[delivery]
longest_backoff_seconds = 2
[[peers]]
ae_title = "PACS"
host = "127.0.0.1"
port = {PACS_PORT}
"""
# Runs the interpreter, and adds the cached dependencies to a new environment, so that pip needs no network.
_PYTHON_WRAPPER = """#!/bin/sh
{interpreter} "$@" || exit
[ "$2" != venv ] || echo /opt/cache/{name}/lib/{name}/site-packages >"$4/lib/{name}/site-packages/cache.pth"
"""


class Pacs(DemoPacs):
    is_full = False

    def handle_store(self, event: evt.Event) -> int:
        return 0xA700 if self.is_full else super().handle_store(event)


class Host(Container):
    console_url = f"http://127.0.0.1:{CONSOLE_PORT}"

    def __init__(self, root: Path, cache: Path, sources: Path) -> None:
        super().__init__(root, {"/opt/cache": cache, "/usr/src": sources} | _get_python_mounts())
        self.pacs = Pacs(port=PACS_PORT)
        subprocess.run(["cp", "--archive", cache / "debian", root], check=True)
        subprocess.run(
            ["useradd", "--root", root, "--create-home", "-K", "HOME_MODE=0700", "admin"], check=True
        )
        (root / "etc/sudoers.d/admin").write_text("admin ALL=(ALL) NOPASSWD: ALL\n")
        (root / "etc/hostname").write_text("trial\n")
        (root / "etc/hosts").write_text("127.0.0.1 localhost trial\n")
        (root / "etc/pip.conf").write_text("[global]\nno-index = true\nfind-links = /opt/cache/wheels\n")
        for path, interpreter, name in (
            ("/usr/local/bin/python3", "/usr/bin/python3", "python3.11"),
            ("/usr/local/bin/python3.14", "/opt/python/bin/python3.14", "python3.14"),
            (HOME_PYTHON, "/home/shared/python/bin/python3.14", "python3.14"),
        ):
            wrapper = root / path.lstrip("/")
            wrapper.parent.mkdir(exist_ok=True)
            wrapper.write_text(_PYTHON_WRAPPER.format(interpreter=interpreter, name=name))
            wrapper.chmod(0o755)
        self.home_directory = root / HOME.lstrip("/")

    def close(self) -> None:
        self.pacs.close()

    def run_as_admin(self, script: str, expected_code: int | None = 0) -> str:
        return self.run_shell(script, user="admin", expected_code=expected_code)

    def run_json(self, command: str) -> Any:
        return json.loads(self.run_as_admin(f"sudo ophtha {command} --json"))

    def write_settings(self, extra_tables: str = "") -> None:
        (self.home_directory / "ophtha.toml").write_text(_SETTINGS + extra_tables)

    def write_drop_in(self, lines: str) -> None:
        (directory := self.root / "etc/systemd/system/ophtha.service.d").mkdir()
        (directory / "override.conf").write_text(f"[Service]\n{lines}\n")
        self.run_shell("systemctl daemon-reload")

    def sign_in(self, name: str, password: str) -> requests.Session:
        wait_until(lambda: is_listening(CONSOLE_PORT))
        session, url = requests.Session(), f"{self.console_url}/sign-in"
        session.trust_env = False
        (token,) = re.findall(r'name="csrf-token" content="(.*?)"', session.get(url).text)
        form = {"name": name, "password": password, "csrf_token": token}
        assert session.post(url, form, allow_redirects=False).status_code == 303
        return session

    def send_images(self, images: list[Dataset]) -> None:
        assert self.pacs.send_images(images, LISTENER_PORT) == [0] * len(images)

    def wait_for_report(self, patient_id: str) -> dict[str, Dataset]:
        """Return the report objects of `patient_id` by modality, once the PACS has its SR and its PDF."""

        def find_report() -> dict[str, Dataset] | None:
            objects = {item.Modality: item for item in self.pacs.received if item.PatientID == patient_id}
            return objects if {"SR", "DOC"} <= objects.keys() else None

        return wait_until(find_report, TIMEOUT_SECONDS)

    def check_reporting(self, patient_id: str) -> None:
        """Assert that a new confocal exam reaches the PACS with the outcome `positive`."""
        self.send_images(build_infected_exam(patient_id))
        self.wait_for_report(patient_id)
        (exam,) = self.run_json(f"exams list --patient {patient_id}")["exams"]
        assert [result["outcome"] for result in exam["results"]] == ["positive"], exam


def log_step(step: Callable[[Host], None]) -> Callable[[Host], None]:
    @functools.wraps(step)
    def run_step(host: Host) -> None:
        step(host)
        print(f"passed  {step.__name__}", flush=True)

    return run_step


def build_infected_exam(patient_id: str, **attributes: Any) -> list[Dataset]:
    return Study(patient_id).build_confocal_series(cornea.draw_frames(600, 12, range(1, 11)), **attributes)


def _get_python_mounts() -> dict[str, Path]:
    """Debian 12 has no Python 3.14, so the container uses this one, which must be a relocatable build."""
    return dict.fromkeys(("/opt/python", "/home/shared/python"), Path(sys.base_prefix))
