import datetime
import itertools
import json
import shutil
from contextlib import closing
from xml.etree import ElementTree

import numpy as np
import pytest
from PIL import Image
from prometheus_client.parser import text_string_to_metric_families

from benchmarks.trials.privacy import Webhook
from ophtha_daemon.demo.objects import Study
from ophtha_daemon.models.errors import OphthaError
from ophtha_daemon.monitoring.drift import DISTANCE, UNGRADABLE, DriftMonitor
from ophtha_daemon.monitoring.metrics import Metrics
from ophtha_daemon.monitoring.shift_detection import ALARM_P_VALUE, find_strongest_shift
from ophtha_daemon.monitoring.webhook import send_due_alerts
from ophtha_daemon.service.scheduler import Scheduler
from ophtha_daemon.store import registry
from ophtha_daemon.store.tables import Mode
from tests.support.mock_peers import run_in_thread
from tests.support.real_images import split_gamma
from tests.support.records import add_exams, add_model, add_results, add_review
from tests.support.servers import wait_until


@pytest.fixture
def webhook():
    with closing(Webhook()) as server:
        yield server


@pytest.fixture
def harness(make_harness, webhook):
    return make_harness(monitoring={"webhook_url": webhook.url})


def collect_alerts(harness, webhook):
    webhook.bodies.clear()
    DriftMonitor(harness.home.database).raise_alerts()
    send_due_alerts(harness.home)
    return [json.loads(body) for body in webhook.bodies]


def list_drifting_signals(harness):
    return {
        (device["device"], name)
        for device in harness.run_json("drift")["devices"]
        for name, signal in device["signals"].items()
        if signal["is_drifting"]
    }


def add_analysed_exams(harness, model, count, outcomes=("none",), distance=0.3, date=None, **options):
    exams = add_exams(harness, count, date)
    distances = np.random.default_rng(exams[0]).normal(distance, 0.03, count).tolist()
    add_results(harness, model, exams, itertools.cycle(outcomes), distances=distances, **options)
    return exams


def load_thumbnail(path):
    """Resize both cameras' photographs to one size, so that size cannot be the detected difference."""
    with Image.open(path) as image:
        image.thumbnail((256, 256), reducing_gap=1)
        return np.asarray(image)


def test_real_camera_change_alerts_and_same_camera_does_not(
    harness, make_harness, webhook, real_data, tmp_path
):
    first, second = (list(half.items()) for half in split_gamma(real_data))
    for path, grade in first[:30]:
        (tmp_path / "data" / grade).mkdir(parents=True, exist_ok=True)
        Image.fromarray(load_thumbnail(path)).save(tmp_path / "data" / grade / f"{path.stem}.bmp")
    brief = ("--set", "contrastive.epochs=5", "--set", "evidential.epochs=10", "--set", "branches=['fundus']")
    harness.run_command("train", "glaucoma", tmp_path / "data", "--name", "site", "--recipe", "demo", *brief)
    harness.run_command("models", "activate", "site")

    def analyse_photographs(harness, paths, camera):
        for path in paths:
            harness.receive_images(
                Study(f"ID{path.stem}").build_photograph(
                    load_thumbnail(path), Manufacturer=camera, DeviceSerialNumber=None
                )
            )
        harness.run_until_idle()
        return collect_alerts(harness, webhook)

    same_camera = [path for path, _ in first[30:] + second]
    for start in range(0, 60, 10):
        assert not analyse_photographs(harness, same_camera[start : start + 10], "Old")
    assert harness.run_json("drift")["devices"][0]["status"] == "No drift seen."

    twin = make_harness(monitoring={"webhook_url": webhook.url})
    for current_harness in (harness, twin):
        current_harness.home.database.engine.dispose()
    shutil.copytree(harness.home.directory, twin.home.directory, dirs_exist_ok=True)
    other_camera = sorted(real_data.glob("odir/*/*_left.jpg"))[::10][:50]
    for current_harness, header in ((harness, "Old"), (twin, "New")):
        days = (
            analyse_photographs(current_harness, other_camera[start : start + 10], header)
            for start in range(0, 50, 10)
        )
        (alert,) = next(filter(None, days))
        assert alert["kind"] == "drift" and f"site:1 on {header}. Drifting" in alert["text"]


def test_stationary_values_raise_no_alarm_under_repeated_testing():
    random = np.random.default_rng(0)
    for signal, values in (
        (DISTANCE, random.lognormal(0, 1, 1500)),
        (UNGRADABLE, 1.0 * (random.random(1500) < 0.05)),
    ):
        shifts = [find_strongest_shift(signal, values[:end]) for end in range(len(values))]
        assert not any(shift and shift.p_value < ALARM_P_VALUE for shift in shifts)


def test_drift_alerts_once_and_again_after_recovery(harness, webhook):
    model = add_model(harness, "first")
    add_analysed_exams(harness, model, 300)
    assert not collect_alerts(harness, webhook)
    add_analysed_exams(harness, model, 20, distance=0.4)
    (first,) = collect_alerts(harness, webhook)
    assert "distance from the training images is 0.39 in the latest 20 exams, and was 0.30" in first["text"]
    add_analysed_exams(harness, model, 20, distance=0.4)
    assert not collect_alerts(harness, webhook)
    add_analysed_exams(harness, model, 320)
    assert not collect_alerts(harness, webhook) and not list_drifting_signals(harness)
    add_analysed_exams(harness, model, 20, distance=0.2)
    (second,) = collect_alerts(harness, webhook)
    assert second["id"] != first["id"]


@pytest.mark.parametrize(
    ("outcomes", "count", "signals"),
    [
        (("ungradable", "none"), 40, {"ungradable"}),
        (("indeterminate", "none"), 40, {"indeterminate"}),
        (("advanced",), 10, set()),
        (("early", "none"), 80, {"positive"}),
    ],
)
def test_rate_drift_is_detected_per_device(harness, outcomes, count, signals):
    model = add_model(harness, "first")
    for device in ("Steady", "Camera"):
        add_analysed_exams(harness, model, 100, ["none"] * 19 + ["early"], device=device)
    add_analysed_exams(harness, model, count, outcomes)
    assert list_drifting_signals(harness) == {("Camera", signal) for signal in signals}


def test_agreement_uses_only_the_random_sample(database_harness):
    harness, model = database_harness, add_model(database_harness, "first")
    exams = add_analysed_exams(harness, model, 50)
    for exam_id in exams:
        add_review(harness, exam_id, R="none" if exam_id <= 30 else "early", is_sampled=exam_id <= 30)
    assert not list_drifting_signals(harness)
    for exam_id in exams[-10:]:
        add_review(harness, exam_id, R="early", is_sampled=True)
    assert list_drifting_signals(harness) == {("Camera", "agreement")}


def test_new_device_is_compared_with_previous_devices_until_accepted(harness):
    model = add_model(harness, "first")
    add_analysed_exams(harness, model, 100)
    add_analysed_exams(harness, model, 20, device="Renamed")
    add_analysed_exams(harness, model, 20, device="New", distance=0.45)
    assert list_drifting_signals(harness) == {("New", "distance")}
    (key,) = (device["key"] for device in harness.run_json("drift")["devices"] if device["is_drifting"])
    assert f"--accept {key}" in harness.run_command("drift")
    with pytest.raises(OphthaError, match="No device has the key"):
        harness.run_command("drift", "--accept", "New")

    harness.run_command("drift", "--accept", key)
    add_analysed_exams(harness, model, 60, device="New", distance=0.45)
    assert not list_drifting_signals(harness) and "accept drift" in harness.run_command("audit")
    add_analysed_exams(harness, model, 20, device="New", distance=0.6)
    assert list_drifting_signals(harness) == {("New", "distance")}


def test_training_patients_new_thresholds_and_old_exams_are_not_drift(harness):
    model = add_model(harness, "first", trained_on=[f"p{number}" for number in range(1, 101)])
    add_analysed_exams(harness, model, 100, distance=0.1)
    add_analysed_exams(harness, model, 100)
    assert not list_drifting_signals(harness)
    add_analysed_exams(harness, model, 20, ["ungradable"], date=datetime.date(2015, 1, 1))
    with harness.home.database.begin_write() as session:
        registry.set_thresholds(session, model, {}, "stricter")
    add_analysed_exams(harness, model, 40, ["indeterminate"])
    assert not list_drifting_signals(harness)


def test_drift_plots_metrics_and_alert_for_active_model(harness, webhook, tmp_path):
    device = '$\\x$ "<b>'
    for model, mode in (
        (add_model(harness, name, mode), mode) for name, mode in zip("ab", Mode, strict=True)
    ):
        for distance in (0.3, 0.5):
            add_analysed_exams(harness, model, 40, distance=distance, device=device, mode=mode)
    with run_in_thread(Scheduler(harness.home)):
        wait_until(lambda: b"Drifting" in b"".join(webhook.bodies))
    # These models have no files, which raises an alert of the kind "model".
    (alert,) = (alert for alert in map(json.loads, webhook.bodies) if alert["kind"] != "model")
    assert alert["text"].startswith("Ophtha: a:1 on")

    families = text_string_to_metric_families(Metrics(harness.home).render_text().decode())
    samples = [sample for family in families for sample in family.samples]
    assert [sample.value for sample in samples if sample.name == "ophtha_drifting_devices"] == [1]
    expected_labels = {
        "model": "a:1",
        "mode": "active",
        "device": device,
        "modality": "fundus",
        "signal": "distance",
    }
    assert {
        sample.name: round(sample.value, 1) for sample in samples if sample.labels == expected_labels
    } == {**{"ophtha_drifting": 1, "ophtha_drift_reference": 0.3, "ophtha_drift_latest": 0.5}}
    harness.run_command("drift", "--plots", tmp_path / "plots")
    for path in (tmp_path / "plots").iterdir():
        assert (
            ElementTree.parse(path).getroot().tag.endswith("svg")
            and path.read_text().count(": drifting") == 1
        )
    assert len(list((tmp_path / "plots").iterdir())) == 2
