import json
import os
import re
import socket
import subprocess
import tempfile
import tomllib
import typing
from contextlib import closing
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from ophtha_daemon.core.settings import Settings, parse_settings, read_settings
from ophtha_daemon.demo.pacs import LOOPBACK, find_free_port, is_listening
from ophtha_daemon.monitoring.metrics import Metrics
from tests.conftest import find_system_tool, skip_or_fail
from tests.monitoring.test_endpoints import send_get
from tests.support.exam_lifecycle import PEERS, build_frame
from tests.support.harness import OPHTHA, DaemonHarness
from tests.support.servers import Orthanc, open_private_network, wait_until

ROOT = Path(__file__).parents[2]
DEPLOY = ROOT / "deploy"
UNITS = ["ophtha.service", "ophtha-worker@.service"]
PROGRAM, HOME = "/opt/ophtha/current/bin/ophtha", "/var/lib/ophtha"


def read_unit(name):
    return (DEPLOY / "systemd" / name).read_text()


@pytest.mark.parametrize("name", UNITS)
def test_unit_is_valid_and_hardened(name, tmp_path):
    unit, analyze = tmp_path / name, find_system_tool("systemd-analyze")
    unit.write_text(read_unit(name).replace(PROGRAM, str(OPHTHA)))
    verified = subprocess.run([analyze, "verify", unit], capture_output=True, text=True, check=True)
    assert "ophtha" not in verified.stderr
    subprocess.run([analyze, "security", "--offline=true", "--threshold=25", unit], check=True)


@pytest.mark.parametrize("name", UNITS)
def test_unit_can_create_gpu_device_nodes_before_start(name):
    def get_values(key):
        return re.findall(rf"^{key}=(.*)", read_unit(name), re.MULTILINE)

    assert get_values("DevicePolicy") == ["closed"]
    assert get_values("DeviceAllow") == ["char-nvidia* rwm"]
    programs = [command.split()[0] for command in get_values("ExecStartPre")]
    assert programs == ["-+/usr/bin/nvidia-smi", "-+/usr/bin/nvidia-modprobe"]
    # DeviceAllow resolves its pattern in /proc/devices at start, so the module must be loaded before.
    assert all("modprobe@nvidia_uvm.service" in get_values(key)[0].split() for key in ("Wants", "After"))
    assert get_values("CapabilityBoundingSet") == [""] and not get_values("PrivateDevices")


def test_units_have_identical_sandbox_settings():
    assert len({read_unit(name).partition("User=")[2] for name in UNITS}) == 1


def test_unit_commands_run_unprivileged_and_send_notifications():
    if os.geteuid():
        skip_or_fail("changing the user requires root")
    with (
        tempfile.TemporaryDirectory() as directory,
        socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager,
    ):
        port = find_free_port()
        harness = DaemonHarness(Path(directory, "home"), monitoring={"port": port})
        harness.home.database.engine.dispose()
        manager.bind(f"{directory}/notify")
        manager.settimeout(180)
        subprocess.run(["chown", "-R", "nobody", directory], check=True)
        # The interpreter or the checkout may be under root's home directory, so `nobody` may read any file.
        capabilities = ["--inh-caps=+dac_read_search", "--ambient-caps=+dac_read_search"]
        setpriv = [find_system_tool("setpriv"), "--reuid=nobody", "--regid=65534", "--clear-groups"]
        environment = {"NOTIFY_SOCKET": f"{directory}/notify"}
        daemons = []
        try:
            for name in UNITS:
                line = re.search(rf"^ExecStart={PROGRAM} (.*)", read_unit(name), re.MULTILINE)[1]
                arguments = line.replace(HOME, f"{directory}/home").split()
                command = [*setpriv, *capabilities, OPHTHA, *arguments]
                daemons.append(subprocess.Popen(command, env=environment, cwd=directory))
                while not manager.recv(4096).startswith(b"READY=1"):
                    assert daemons[-1].poll() is None
                assert is_listening(harness.port) and manager.recv(4096) == b"WATCHDOG=1"
            wait_until(lambda: send_get(port, "/healthz")[0] == 200)
            wait_until(lambda: 'ophtha_roles{role="worker"} 2' in send_get(port, "/metrics")[1])
        finally:
            manager.close()
            for daemon in daemons:
                daemon.terminate()
            assert [daemon.wait(45) for daemon in daemons] == [0, 0]
        assert not any(harness.run_json("status")["roles"].values())


def test_example_settings_list_every_key_with_its_default():
    example = DEPLOY / "ophtha.example.toml"
    assert read_settings(example) == Settings()
    values = tomllib.loads(re.sub(r"^#(?=[\w\[])", "", example.read_text(), flags=re.MULTILINE))
    settings = parse_settings(values)
    assert set(values) == set(Settings.model_fields)
    for name, field in Settings.model_fields.items():
        is_list = typing.get_origin(field.annotation) is tuple
        section, table = (value[0] if is_list else value for value in (getattr(settings, name), values[name]))
        definitions = type(section).model_fields
        assert set(table) == {definition.alias or key for key, definition in definitions.items()}, name
        if name != "routes":
            for key, definition in definitions.items():
                assert definition.is_required() or definition.default in (None, getattr(section, key)), key


def test_every_dependency_is_pinned_within_its_range():
    lines = (DEPLOY / "constraints.txt").read_text().splitlines()[1:]
    pins = dict(re.fullmatch(r"([a-z0-9-]+)==([\w.]+)", line).groups() for line in lines)
    for line in tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]:
        requirement = Requirement(line)
        assert pins[canonicalize_name(requirement.name)] in requirement.specifier, line


def test_alert_rules_are_valid_and_use_exported_metrics(make_harness):
    rules = DEPLOY / "prometheus/alerts.yml"
    subprocess.run([find_system_tool("promtool"), "check", "rules", rules], check=True)
    exported = re.findall(
        r"^# TYPE (ophtha_\w+)", Metrics(make_harness(peers=PEERS).home).render_text().decode(), re.MULTILINE
    )
    assert set(re.findall(r"ophtha_\w+", rules.read_text())) <= set(exported)


def test_orthanc_example_forwards_only_eye_images(make_harness, tmp_path):
    options = json.loads(re.sub(r"^//.*", "", (DEPLOY / "orthanc/ophtha.json").read_text()))
    options["LuaScripts"] = [str(DEPLOY / "orthanc" / Path(name).name) for name in options["LuaScripts"]]
    with open_private_network():
        port = options["DicomModalities"]["ophtha"][2] = find_free_port()
        harness = make_harness(listener={"port": port}, sources=[{"ae_title": "ORTHANC", "host": LOOPBACK}])
        with (
            harness.run_daemon("listener"),
            closing(Orthanc(tmp_path / "orthanc", port, **options)) as orthanc,
        ):
            orthanc.upload_dataset(build_frame("scan", Modality="CT"))
            orthanc.upload_dataset(build_frame("eye"))
            wait_until(lambda: harness.list_exams() and orthanc.get_job_states() == {"Success"})
    assert [exam["patient_id"] for exam in harness.list_exams()] == ["eye"] and not harness.list_skipped()
