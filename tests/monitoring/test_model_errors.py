"""A model that cannot serve is reported by every interface, until it is repaired."""

import json
import shutil
from dataclasses import replace

import pytest

from benchmarks.trials.privacy import Webhook
from ophtha_daemon.analysis.model_service import ModelService
from ophtha_daemon.demo.objects import Study
from ophtha_daemon.models.bundle import FORMAT_VERSION, MANIFEST, WEIGHTS, Bundle
from ophtha_daemon.models.findings import Task
from ophtha_daemon.monitoring.endpoints import list_health_errors
from ophtha_daemon.monitoring.metrics import Metrics
from ophtha_daemon.monitoring.model_errors import raise_model_alerts
from ophtha_daemon.monitoring.webhook import send_due_alerts
from ophtha_daemon.store import registry
from ophtha_daemon.store.error_messages import explain_job_error
from ophtha_daemon.store.tables import Mode
from tests.support.harness import make_noise
from tests.support.mock_peers import run_doctor


def flip_bit(path):
    content = bytearray(path.read_bytes())
    content[-1] ^= 1
    path.write_bytes(content)


DAMAGE = {
    "weights": lambda directory: flip_bit(directory / WEIGHTS),
    "manifest": lambda directory: (directory / MANIFEST).write_text("[]"),
    "directory": shutil.rmtree,
}


def get_errors(harness):
    return harness.run_json("status")["model_errors"]


def get_failed_gauge(harness, mode):
    prefix = f'ophtha_model_failed{{mode="{mode}",model="demo-fk:1",task="fk"}} '
    return float(Metrics(harness.home).render_text().decode().split(prefix)[1].split()[0])


@pytest.mark.parametrize("damage", DAMAGE)
def test_damage_is_reported_until_the_model_is_imported_again(
    make_harness, start_server, bundles, tmp_path, damage
):
    webhook = start_server(Webhook())
    harness = make_harness(monitoring={"webhook_url": webhook.url}).activate_bundles(bundles[Task.FK])
    harness.run_command("models", "export", "demo-fk", tmp_path / "model.zip")
    assert not get_errors(harness)
    DAMAGE[damage](next(harness.home.bundles.iterdir()))
    assert "demo-fk:1 is damaged" in harness.run_command(
        "status"
    ) and "damaged, active" in harness.run_command("models", "list")
    assert "The active model demo-fk:1 is damaged." in list_health_errors(harness.home)
    assert get_failed_gauge(harness, "active") == 1
    for _ in range(2):
        raise_model_alerts(harness.home)
        send_due_alerts(harness.home)
    (alert,) = map(json.loads, webhook.bodies)
    assert alert["kind"] == "model" and "Import it again" in alert["text"]
    assert not harness.worker.models.refresh_models()
    harness.run_command("models", "import", tmp_path / "model.zip")
    assert not get_errors(harness) and get_failed_gauge(harness, "active") == 0
    assert harness.worker.models.refresh_models()


def test_intact_model_that_fails_to_load_makes_exams_wait(harness, bundles, tmp_path):
    source = Bundle.from_directory(bundles[Task.GLAUCOMA])
    Bundle.write_directory(tmp_path / "bundle", source.manifest, {"other": make_noise()}, "")
    harness.activate_bundles(tmp_path / "bundle").receive_images(Study("P1").build_photograph(make_noise()))
    assert harness.run_until_idle()[0]["state"] == "waiting"
    status = harness.run_json("status")
    assert (status["queue"]["waiting"], status["queue"]["queued"], status["backends"]) == (1, 0, [])
    (error,) = status["model_errors"]
    assert not error["is_damaged"] and "loading them failed" in error["reason"]
    checks = json.loads(run_doctor(harness, "--json").stdout)
    assert any(check["grade"] == "FAILED" and "loading them failed" in check["message"] for check in checks)


def test_shadow_model_of_a_later_release_needs_an_upgrade(make_harness, bundles, tmp_path, monkeypatch):
    harness, source = make_harness(), Bundle.from_directory(bundles[Task.FK])
    manifest = replace(source.manifest, format_version=FORMAT_VERSION + 1)
    with monkeypatch.context() as patch, harness.home.database.begin_write() as session:
        patch.setattr("ophtha_daemon.models.bundle.FORMAT_VERSION", FORMAT_VERSION + 1)
        bundle = Bundle.write_directory(tmp_path / "bundle", manifest, source.load_weights(), "")
        registry.start_shadow(session, harness.home, registry.register_bundle(session, harness.home, bundle))
    assert not ModelService(harness.home, Mode.SHADOW).refresh_models()
    output = harness.run_command("status")
    assert "shadow model demo-fk:1 is not loadable" in output and "Upgrade Ophtha" in output
    assert get_failed_gauge(harness, "shadow") == 1
    assert not any("model" in error for error in list_health_errors(harness.home))


@pytest.mark.parametrize(
    ("diagnostic", "expected"),
    [
        ("ValueError in assess:10 > read:20", "internal error"),
        ("KeyError in run_out_of_memory:1", "internal error"),
        ("_ArrayMemoryError in decode:3", "ran out of memory"),
        ("OutOfMemoryError in forward:3", "ran out of memory"),
        ("its worker ran out of memory", "ran out of memory"),
        ("its worker crashed or hung", "deadline_seconds"),
        ("its worker was killed", "was stopped"),
        ("", "was stopped"),
        ("OSError (No space left on device) in write:3", "disk was full"),
        ("PermissionError (Permission denied) in open:3", "permissions"),
        ("AcceleratorError in forward:3", "GPU"),
        ("the database cannot be used: SECRET", "database was unavailable"),
        ("earlier images have left the spool; send the study again, or reprocess it", "Send the study again"),
    ],
)
def test_stored_job_error_is_explained_without_its_location(diagnostic, expected):
    message = explain_job_error(diagnostic)
    assert expected in message and ":" not in message and "Error" not in message
