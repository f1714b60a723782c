"""The parts of the installation that need no systemd. `benchmarks.trials.systemd` tests the others."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from tests.conftest import skip_or_fail

DEPLOY = Path(__file__).parents[2] / "deploy"


@pytest.mark.parametrize(
    ("settings", "expected_error"), [("", ""), ("[listener]\nunknown = 1", "Bad setting listener.unknown")]
)
def test_release_check_validates_settings_and_creates_no_file(tmp_path, settings, expected_error):
    (tmp_path / "ophtha.toml").write_text(settings)
    command = [sys.executable, DEPLOY / "check_release.py", tmp_path]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == bool(expected_error) and expected_error in result.stderr
    assert [path.name for path in tmp_path.iterdir()] == ["ophtha.toml"]


@pytest.mark.parametrize(
    ("parent_mode", "mode", "expected_directory"),
    [(0o755, 0o755, "parent/work"), (0o755, 0o700, "empty"), (0o700, 0o755, "empty")],
)
def test_wrapper_leaves_an_inaccessible_working_directory(parent_mode, mode, expected_directory):
    if os.geteuid():
        skip_or_fail("changing the user requires root")
    with tempfile.TemporaryDirectory() as directory:
        root = Path(directory)
        for name in ("empty", "parent/work", "current/bin"):
            (root / name).mkdir(parents=True)
        (root / "parent/work/image.dcm").touch()
        (root / "current/bin/ophtha").write_text('#!/bin/sh\necho "$(id -un) $(pwd -P) $*"')
        subprocess.run(["chmod", "-R", "755", root], check=True)
        (root / "parent").chmod(parent_mode)
        (root / "parent/work").chmod(mode)
        script = (DEPLOY / "ophtha").read_text().replace("/opt/ophtha", directory)
        command = ["sh", "-c", script.replace("-u ophtha", "-u nobody"), "ophtha", "route", "image.dcm"]
        result = subprocess.run(command, cwd=root / "parent/work", capture_output=True, text=True, check=True)
    assert result.stdout == f"nobody {root / expected_directory} route image.dcm\n"
    assert ("cannot read image.dcm" in result.stderr) == (expected_directory == "empty")
