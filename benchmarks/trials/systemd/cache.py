"""The inputs of the trial that are slow to create. Only this module uses the network."""

import shutil
import subprocess
from pathlib import Path
from tempfile import TemporaryDirectory

from ophtha_daemon.datasets.sources import load_dataset
from ophtha_daemon.demo import patients
from ophtha_daemon.models.findings import Task
from ophtha_daemon.models.recipes import load_recipe
from ophtha_daemon.workflows.training import train_model
from tests.support.harness import DaemonHarness

_CONSTRAINTS_FILE = "deploy/constraints.txt"
_DEBIAN_PACKAGES = "dbus,procps,python3-venv,sudo,systemd-sysv"
# The backbone exceeds the minimum weight count for OpenVINO. Its accuracy is irrelevant.
_RECIPE_OVERRIDES = ("backbone.name=resnet10t", "image.size=64", "image.stages=[-3]", "image.max_steps=20")


def ensure_debian_tree(directory: Path) -> None:
    if not directory.exists():
        staging = directory.with_suffix(".part")
        shutil.rmtree(staging, ignore_errors=True)
        options = ["--variant=minbase", f"--include={_DEBIAN_PACKAGES}", "bookworm", staging]
        subprocess.run(["unshare", "--mount", "debootstrap", *options], check=True, stdout=subprocess.DEVNULL)
        staging.rename(directory)


def sync_dependencies(python: str, source: Path, environment: Path) -> None:
    """Install the pinned dependencies of `source` in `environment`, and its build backend in ../wheels."""
    requirements = "".join((source / name).read_text() for name in ("pyproject.toml", _CONSTRAINTS_FILE))
    if (marker := environment / "requirements").exists() and marker.read_text() == requirements:
        return
    if not environment.exists():
        subprocess.run([python, "-m", "venv", environment], check=True)
    pip = [environment / "bin/python", "-I", "-m", "pip", "-qq", "--no-cache-dir"]
    constraint = ["--constraint", source / _CONSTRAINTS_FILE]
    with TemporaryDirectory() as temporary_directory:  # setuptools writes to the source directory.
        copy = shutil.copytree(source, Path(temporary_directory, "source"), symlinks=True)
        subprocess.run([*pip, "install", *constraint, copy], check=True)
    subprocess.run([*pip, "uninstall", "--yes", "ophtha"], check=True)
    subprocess.run(
        [*pip, "download", *constraint, "--dest", environment.parent / "wheels", "setuptools"], check=True
    )
    marker.write_text(requirements)


def ensure_compilable_model(path: Path) -> None:
    """Export a demonstration keratitis model named `compilable` to `path`."""
    if not path.exists():
        with TemporaryDirectory() as temporary_directory:
            harness = DaemonHarness(Path(temporary_directory, "home"))
            archive = patients.write_keratitis_archive(Path(temporary_directory, "archive"))
            dataset = load_dataset(Task.FK, [archive], harness.home.settings)
            recipe = load_recipe(Task.FK, "demo", _RECIPE_OVERRIDES)
            train_model(harness.home, Task.FK, dataset, "compilable", recipe)
            harness.run_command("models", "export", "compilable", path)
        path.chmod(0o644)
