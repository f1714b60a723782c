import json
import logging
import re
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
from safetensors.numpy import load_file

from benchmarks.speed import gpu
from ophtha_daemon.analysis.model_service import ModelService
from ophtha_daemon.datasets.dataset import Dataset
from ophtha_daemon.demo.objects import Study
from ophtha_daemon.demo.phantoms import cornea
from ophtha_daemon.models import bundle as bundle_files
from ophtha_daemon.models import tasks
from ophtha_daemon.models.backend_comparison import compare_findings
from ophtha_daemon.models.backends import BackendVerification, InferenceBackend
from ophtha_daemon.models.bundle import CARD, CHECKSUMS, MANIFEST, SITE_VERIFICATIONS, Bundle
from ophtha_daemon.models.errors import OphthaError
from ophtha_daemon.models.findings import Finding, GlaucomaDetails, KeratitisDetails, Opinion, Outcome, Task
from ophtha_daemon.models.recipes import load_recipe
from ophtha_daemon.models.runtime import int8, networks, openvino_runner
from ophtha_daemon.models.runtime.acceleration import select_accurate_backend
from ophtha_daemon.models.runtime.device import list_compiled_backends
from ophtha_daemon.monitoring.metrics import Metrics
from ophtha_daemon.monitoring.model_checks import check_model
from ophtha_daemon.store.home import Home
from ophtha_daemon.store.tables import Mode, StoredFeatures
from ophtha_daemon.workflows import backend_verification
from ophtha_daemon.workflows.model_archive import export_model, import_model
from ophtha_daemon.workflows.training import train_model
from ophtha_daemon.workflows.validation import StoredModel
from tests.models.keratitis.exams import make_case, make_phantom_cases
from tests.support.exam_lifecycle import count_rows
from tests.support.harness import DaemonHarness, get_outcomes, get_sr_text


@pytest.fixture(scope="module", autouse=True)
def small_network_limits():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(networks, "_MIN_WEIGHT_COUNT", 0)
        patch.setattr(int8, "_MIN_CHANNEL_COUNT", 16)
        patch.setattr(openvino_runner, "supports_bfloat16", lambda: False)  # The same backends on every CPU.
        yield


@pytest.fixture(scope="module")
def cases():
    return make_phantom_cases(range(10), 10, range(2, 8))


@pytest.fixture(scope="module")
def trained(tmp_path_factory, cases, small_network_limits):
    home = Home.create(tmp_path_factory.mktemp("home"), {"analysis": {"device": "cpu"}})
    briefly = ["image.max_steps=60", "image.batch=8", "sequence.max_steps=2"]
    train_model(home, Task.FK, Dataset(cases), "quick", load_recipe(Task.FK, "demo", briefly))
    return StoredModel.from_name(home, "quick")


@pytest.fixture
def bundle_copy(trained, tmp_path):
    return Bundle.write_directory(
        tmp_path / "copy", trained.bundle.manifest, trained.bundle.load_weights(), ""
    )


def load_backend(bundle):
    return tasks.load_model(bundle, "cpu").backend


def verify_bundle(bundle, cases):
    return backend_verification.verify_locally(bundle, cases[:2], bundle.manifest.thresholds, "cpu")


def simulate_saturation(monkeypatch):
    """As a processor would whose integer sums overflow."""
    grid = int8._compute_weight_grid
    monkeypatch.setattr(
        int8, "_compute_weight_grid", lambda weights: (grid(weights)[0].clamp(-20, 20), grid(weights)[1])
    )


def test_training_verifies_int8_and_the_bundle_serves_it_without_converting_again(trained, monkeypatch):
    (verification,) = trained.bundle.manifest.verifications
    assert (
        verification.backend,
        verification.case_count,
        verification.changed_outcome_count,
        verification.rejection_reason,
    ) == (InferenceBackend.OPENVINO_INT8, 2, 0, "")
    assert 0 < verification.mean_difference <= 0.01
    card = (trained.bundle.directory / CARD).read_text()
    assert "| openvino-int8 | 2 | 0 |" in card and "the model runs as openvino-int8" in card
    monkeypatch.delattr(openvino_runner, "_compile_module")
    assert load_backend(trained.bundle) == "openvino-int8"


def test_an_export_includes_the_verification(trained, tmp_path, monkeypatch):
    export_model(trained, tmp_path / "model.zip")
    other = Home.create(tmp_path / "other", {})
    import_model(other, tmp_path / "model.zip", "renamed")
    monkeypatch.delattr(openvino_runner, "_compile_module")
    assert load_backend(StoredModel.from_name(other, "renamed").bundle) == "openvino-int8"


def test_copies_of_a_frame_count_once_in_int8(trained, cases):
    model, images = tasks.load_model(trained.bundle, "cpu"), cases[0].images[:3] * 5
    assert model.score_eye(images, model.extract_features(images))["distinct_frames"] == 3


def test_a_borderline_case_is_decided_in_float32_and_recomputed_once(
    trained, bundle_copy, tmp_path, monkeypatch
):
    pixels = cornea.draw_frames(700, 30, [12])
    model, images = tasks.load_model(trained.bundle, "cpu"), make_case("exam", pixels).images
    coarse = max(model.score_eye(images, model.extract_features(images))["frames"])
    with model.networks.run_in_float32():
        exact = max(model.score_eye(images, model.extract_features(images))["frames"])
    assert exact != coarse

    harness = DaemonHarness(tmp_path / "home").activate_bundles(bundle_copy.directory)
    one_frame_decides = ("sigma=1", "sigma_per_100_frames=0", "window=0", "min_frames=1")
    harness.run_command("thresholds", "set", "quick", *one_frame_decides, f"frame={(exact + coarse) / 2}")
    harness.receive_images(Study("P").build_confocal(pixels))
    assert get_outcomes(harness.run_until_idle()[0]) == {"R": "positive" if exact > coarse else "negative"}
    assert "Computed in: openvino-int8, and float32 for a close call" in get_sr_text(
        harness.read_reports()[-1]
    )
    assert 0 < count_rows(harness, StoredFeatures, StoredFeatures.part.contains("float32/")) < len(pixels)

    monkeypatch.delattr(type(model), "extract_features")
    for changes, backend in (([], "openvino-int8, and"), (["frame=0"], "openvino-int8\n")):
        harness.run_command("thresholds", "set", "quick", *one_frame_decides, *changes)
        harness.run_command("reprocess", "--patient", "P")
        assert harness.run_until_idle()[0]["state"] == "reported"
        assert f"Computed in: {backend}" in get_sr_text(harness.read_reports()[-1])


def test_a_machine_with_other_arithmetic_falls_back_at_load(bundle_copy, monkeypatch, caplog):
    simulate_saturation(monkeypatch)
    with caplog.at_level(logging.WARNING):
        assert load_backend(bundle_copy) == "openvino-float32"
    assert "test pattern" in caplog.text


def test_a_backend_that_will_not_load_leaves_float32(bundle_copy, monkeypatch):
    monkeypatch.delattr(openvino_runner, "_compile_module")
    assert load_backend(bundle_copy) == "float32"
    assert [
        verification.rejection_reason[:16]
        for verification in verify_bundle(bundle_copy, make_phantom_cases(range(2), 5, [1]))
    ] == ["it failed to run"] * 2


def test_backends_that_failed_to_convert_in_training_return_without_retraining(
    bundle_copy, cases, tmp_path, monkeypatch
):
    failures = [
        BackendVerification(backend, 2, rejection_reason="it failed to run (AttributeError)")
        for backend in list_compiled_backends("cpu")
    ]
    weights = {
        name: array for name, array in bundle_copy.load_weights().items() if not name.startswith("forms/")
    }
    bundle = Bundle.write_directory(
        bundle_copy.directory, replace(bundle_copy.manifest, verifications=failures), weights, ""
    )
    harness = DaemonHarness(tmp_path / "home", analysis={"device": "cpu"}).activate_bundles(bundle.directory)

    def load_in_worker():
        ModelService(harness.home).load_active_models()
        (status,) = harness.run_json("status")["backends"]
        return status

    status = load_in_worker()
    reason = "not verified on labelled cases: it failed to run (AttributeError)"
    assert (status["backend"], status["skipped_backends"]) == ("openvino-float32", {"openvino-int8": reason})
    assert f"Not openvino-int8: {reason}" in harness.run_command("status")
    messages = [message for _, message in check_model(harness.home, Task.FK, Mode.ACTIVE)]
    assert f"It runs as openvino-float32 on cpu. Not openvino-int8: {reason}" in messages[-1]
    metrics = Metrics(harness.home).render_text().decode()
    assert 'ophtha_model_backend{backend="openvino-float32",' in metrics
    assert re.search(r'model_backend_skipped{backend="openvino-int8",.*AttributeError', metrics)

    stored = StoredModel.from_name(harness.home, "quick").bundle
    (verification,) = backend_verification.verify_missing_backends(
        stored, cases[:4], stored.manifest.thresholds, "cpu"
    )
    assert (verification.backend, verification.rejection_reason) == ("openvino-int8", "")
    assert (
        backend_verification.verify_missing_backends(stored, cases[:4], stored.manifest.thresholds, "cpu")
        == []
    )
    status = load_in_worker()
    assert (status["backend"], status["skipped_backends"]) == ("openvino-int8", {})


def test_doctor_warns_that_a_bundle_verified_on_a_cpu_runs_in_float32_on_a_gpu(
    bundle_copy, tmp_path, monkeypatch
):
    harness = DaemonHarness(tmp_path / "home").activate_bundles(bundle_copy.directory)
    monkeypatch.setattr("ophtha_daemon.monitoring.model_checks.choose_device", lambda _: "cuda")
    *_, (grade, message) = check_model(harness.home, Task.FK, Mode.ACTIVE)
    assert grade == "warning"
    assert message.startswith("It runs as float32 on cuda. Not cuda-float16: not verified")


def test_status_shows_the_verified_backend_before_a_worker_has_loaded_the_model(bundle_copy, tmp_path):
    (status,) = (
        DaemonHarness(tmp_path / "home")
        .activate_bundles(bundle_copy.directory)
        .run_json("status")["backends"]
    )
    assert (status["backend"], status["host"]) == ("openvino-int8", None)


@pytest.mark.parametrize(
    ("is_int8_faulty", "expected"), [(False, "openvino-int8"), (True, "openvino-float32")]
)
def test_feature_extraction_takes_the_fastest_accurate_backend(
    bundle_copy, cases, tmp_path, monkeypatch, is_int8_faulty, expected
):
    if is_int8_faulty:
        simulate_saturation(monkeypatch)
    model = tasks.get_trainer(Task.FK).load_model(bundle_copy, "cpu")
    select_accurate_backend(
        model.networks, model.extract_features, cases[0].images + cases[1].images, tmp_path
    )
    assert model.backend == expected


def test_bfloat16_is_verified_after_int8_on_a_processor_that_has_it(bundle_copy, cases, monkeypatch):
    """Without bfloat16 instructions OpenVINO computes this backend in float32, so this tests selection."""
    monkeypatch.setattr(openvino_runner, "supports_bfloat16", lambda: True)
    simulate_saturation(monkeypatch)
    rejected, accepted = verify_bundle(bundle_copy, cases)
    assert rejected.is_rejection
    assert load_backend(bundle_copy) == accepted.backend == "openvino-bfloat16"
    monkeypatch.setattr(openvino_runner, "supports_bfloat16", lambda: False)
    assert load_backend(bundle_copy) == "openvino-float32"


def test_a_site_rejection_overrules_training_even_when_its_record_is_damaged(bundle_copy, cases, monkeypatch):
    with monkeypatch.context() as patch:
        simulate_saturation(patch)
        refused, accepted = verify_bundle(bundle_copy, cases)
    assert refused.backend == InferenceBackend.OPENVINO_INT8 and refused.rejection_reason
    assert load_backend(bundle_copy) == accepted.backend == "openvino-float32"
    record = bundle_copy.directory / SITE_VERIFICATIONS
    for damaged in (record.read_bytes()[:-4] + b"\0\0\0\1", b"cut"):
        record.write_bytes(damaged)
        networks = tasks.load_model(bundle_copy, "cpu").networks
        assert networks.backend == "openvino-float32"
        assert "is damaged" in networks.skipped_backends["openvino-int8"]


def test_verifying_again_does_not_change_what_int8_means(bundle_copy, cases):
    def extract_features():
        model = tasks.load_model(bundle_copy, "cpu")
        assert model.backend == "openvino-int8"
        return np.concatenate([item.vector for item in model.extract_features(cases[0].images)])

    before = extract_features()
    verify_bundle(bundle_copy, cases)
    assert np.array_equal(extract_features(), before)


def test_a_backend_that_changed_an_outcome_is_not_cleared_on_fewer_cases(bundle_copy, cases):
    rejection = BackendVerification(InferenceBackend.OPENVINO_INT8, 3, 1, 0.005, 0.1, "it changed an outcome")
    refused = Bundle.write_directory(
        bundle_copy.directory,
        replace(bundle_copy.manifest, verifications=[rejection]),
        bundle_copy.load_weights(),
        "",
    )
    assert verify_bundle(refused, cases)[0] == rejection
    assert [
        verification.backend
        for verification in refused.load_verifications()[0]
        if not verification.rejection_reason
    ] == ["openvino-float32"]


def test_a_format_1_bundle_runs_in_float32_until_a_site_verifies_it(bundle_copy, cases):
    weights = {
        name: array for name, array in bundle_copy.load_weights().items() if not name.startswith("forms/")
    }
    directory = Bundle.write_directory(bundle_copy.directory, bundle_copy.manifest, weights, "").directory
    fields = json.loads((directory / MANIFEST).read_bytes())
    del fields["forms"]
    (directory / MANIFEST).write_text(json.dumps(fields | {"format_version": 1}))
    (directory / CHECKSUMS).write_bytes(bundle_files._compute_checksums(directory))
    old = Bundle.from_directory(directory)
    assert load_backend(old) == "openvino-float32"
    verify_bundle(old, cases)
    assert load_backend(old) == "openvino-int8"
    assert Bundle.from_directory(directory).sha256 == old.sha256
    assert max(array.size for array in load_file(directory / SITE_VERIFICATIONS).values()) < 3000


def test_too_little_data_verifies_nothing(bundle_copy, cases):
    for few, cause in (
        ([replace(c, images=c.images[:4]) for c in cases], "10 images"),
        (cases[::2], "both"),
    ):
        with pytest.raises(OphthaError, match=cause):
            verify_bundle(bundle_copy, few)
    verifications, arrays = backend_verification.verify_backends(
        bundle_copy, cases[:1], cases, bundle_copy.manifest.thresholds, "cpu"
    )
    assert (
        len(verifications) == 2
        and all(verification.rejection_reason for verification in verifications)
        and not arrays
    )


def make_keratitis_finding(*scores, outcome=Outcome.NEGATIVE):
    return Finding(outcome, details=KeratitisDetails(scores, 0, 0, 3, 7))


def make_glaucoma_finding(healthy):
    opinion = Opinion({Outcome.NONE: healthy, Outcome.EARLY: 1 - healthy, Outcome.ADVANCED: 0}, 0.1)
    return Finding(Outcome.NONE, details=GlaucomaDetails(opinion, {}, 0, Outcome.NONE, (), 0.9))


@pytest.mark.parametrize(
    ("exact", "faster", "rejection"),
    [
        (make_keratitis_finding(0.1, 0.2, None), make_keratitis_finding(0.109, 0.191, None), ""),
        (make_keratitis_finding(0.1, 0.2), make_keratitis_finding(0.111, 0.189), "it moved"),
        (make_keratitis_finding(0.1, 0.9), make_keratitis_finding(0.1, None), "it moved"),
        (
            make_keratitis_finding(0.1),
            make_keratitis_finding(0.1, outcome=Outcome.INDETERMINATE),
            "it changed",
        ),
        (make_glaucoma_finding(0.9), make_glaucoma_finding(0.891), ""),
        (make_glaucoma_finding(0.9), make_glaucoma_finding(0.889), "it moved"),
        (make_glaucoma_finding(0.9), make_glaucoma_finding(np.nan), "it moved"),
        (Finding(Outcome.UNGRADABLE), Finding(Outcome.UNGRADABLE), "no image"),
    ],
)
def test_a_backend_must_keep_every_outcome_and_the_probabilities(exact, faster, rejection):
    assert " ".join(compare_findings("form", [exact], [faster]).rejection_reason.split()[:2]) == rejection


def test_the_gpu_command_needs_no_dicom_or_database_library():
    libraries = {"pydicom", "pydantic", "sqlalchemy", "openvino"}
    script = f"import sys, benchmarks.speed.gpu; sys.exit(sorted({libraries} & sys.modules.keys()) or 0)"
    subprocess.run([sys.executable, "-c", script], check=True)


def test_the_gpu_command_runs_on_the_cpu(capsys):
    assert gpu.main(["--device", "cpu", "--small"]) == 0
    assert capsys.readouterr().out.count("| yes |") == 4
