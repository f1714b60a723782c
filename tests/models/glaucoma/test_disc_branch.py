import subprocess
import sys
from dataclasses import replace

import cv2
import numpy as np
import pytest

from ophtha_daemon.demo.phantoms import retina
from ophtha_daemon.models import tasks
from ophtha_daemon.models.backends import InferenceBackend
from ophtha_daemon.models.bundle import COMPILED
from ophtha_daemon.models.findings import Modality, Outcome
from ophtha_daemon.models.glaucoma.disc_geometry import trace_outline
from ophtha_daemon.models.glaucoma.labels import STAGED
from ophtha_daemon.models.glaucoma.views import BOUNDS
from ophtha_daemon.models.runtime import int8, networks
from tests.models.glaucoma.phantom_cases import make_case, make_image, make_masked_photograph


@pytest.fixture(scope="module")
def masked_cases():
    return [
        make_case(STAGED[seed % 3], seed, make_masked_photograph(STAGED[seed % 3], seed))
        for seed in range(48)
    ]


@pytest.fixture(scope="module")
def disc_model(train_model, masked_cases):
    return train_model(masked_cases, "fundus.size=64", "vessels.size=64", "oct.size=64")


def compute_dice(outline, region):
    drawn = cv2.fillPoly(np.zeros(region.shape, np.uint8), [np.round(np.array(outline) - 0.5).astype(int)], 1)
    return 2 * (drawn & region).sum() / (drawn.sum() + region.sum())


@pytest.mark.parametrize("grade", STAGED)
def test_vcdr_matches_the_mask_of_an_unseen_eye(disc_model, grade):
    image = make_masked_photograph(grade, 500)
    finding = disc_model.predict_finding(replace(image, load_mask=None))
    heights = [np.ptp(np.nonzero(image.load_mask() > level)[0]) for level in (0, 1)]
    assert finding.measurements[0].vcdr.value == pytest.approx(heights[1] / heights[0], abs=0.08)
    assert finding.details.branches["disc"].probabilities[grade] > 0.4


TRANSFORMS = {
    "mirrored": lambda pixels: pixels[:, ::-1],
    "cropped": lambda pixels: pixels[60:-60],
    "padded": lambda pixels: cv2.copyMakeBorder(pixels, 40, 200, 500, 90, cv2.BORDER_CONSTANT),
    "6000 pixels": lambda pixels: cv2.copyMakeBorder(
        cv2.resize(pixels, (4000, 4000), interpolation=cv2.INTER_LINEAR),
        0,
        0,
        1000,
        1000,
        cv2.BORDER_CONSTANT,
    ),
}


@pytest.mark.parametrize("transform", TRANSFORMS.values(), ids=TRANSFORMS)
def test_outline_is_in_source_pixels(disc_model, transform):
    pixels, mask = (
        transform(draw(Outcome.EARLY, 501)) for draw in (retina.draw_photograph, retina.draw_mask)
    )
    (measured,) = disc_model.predict_finding(make_image(Modality.FUNDUS, pixels.copy())).measurements
    assert compute_dice(measured.disc_outline, mask > 0) > 0.9
    assert compute_dice(measured.cup_outline, mask > 1) > 0.8


def test_outline_follows_a_shift_of_less_than_a_pixel():
    rows, columns = np.indices((64, 64)) + 0.5
    for radius in (10.0, 10.1, 10.45):
        outline = trace_outline(radius - np.hypot(rows - 30.2, columns - 33))
        assert np.hypot(*(outline - (33, 30.2)).T) == pytest.approx(radius, abs=0.04)
    assert trace_outline(-rows) is None


def test_compiled_model_gives_the_same_features_without_torch_or_scipy(disc_model, monkeypatch, tmp_path):
    monkeypatch.setattr(networks, "_MIN_WEIGHT_COUNT", 0)
    assert tasks.load_model(disc_model.bundle, "cpu").backend == InferenceBackend.OPENVINO_FLOAT32
    image = make_masked_photograph(Outcome.EARLY, 506)
    np.save(tmp_path / "pixels.npy", image.load())
    script = f"""if True:
        import sys, pathlib, numpy as np
        from ophtha_daemon.models import bundle, cases, findings, tasks
        from ophtha_daemon.models.runtime import networks
        networks._MIN_WEIGHT_COUNT = 0
        directory = pathlib.Path({str(disc_model.bundle.directory)!r})
        model = tasks.load_model(bundle.Bundle.from_directory(directory), "cpu")
        image = cases.ImageInput(findings.Modality.FUNDUS, lambda: np.load("pixels.npy"))
        np.save("vector.npy", model.extract_features([image])[0].vector)
        sys.exit(sorted({{"torch", "timm", "scipy"}} & sys.modules.keys()) or 0)
    """
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    (expected,) = disc_model.model.extract_features([image])
    assert np.load(tmp_path / "vector.npy") == pytest.approx(expected.vector, rel=0.01, abs=0.01)


def test_int8_does_not_move_the_disc_view(disc_model, monkeypatch):
    monkeypatch.setattr(networks, "_MIN_WEIGHT_COUNT", 0)
    monkeypatch.setattr(int8, "_MIN_CHANNEL_COUNT", 16)
    model = tasks.load_model(disc_model.bundle, "cpu")
    images = [make_masked_photograph(Outcome.EARLY, seed) for seed in (507, 508)]
    expected = next(model.encode_images(images)).arrays
    with model.networks.record_ranges() as ranges:
        model.extract_features(images)
    model.networks.set_backend(InferenceBackend.OPENVINO_INT8, ranges, disc_model.bundle.directory / COMPILED)
    actual = next(model.encode_images(images)).arrays
    assert np.array_equal(actual[BOUNDS], expected[BOUNDS])
    assert not np.allclose(actual["fundus"], expected["fundus"], rtol=1e-3)


def test_rejected_photograph_has_no_measurement(disc_model):
    blurred = cv2.GaussianBlur(retina.draw_photograph(Outcome.EARLY, 502), (0, 0), 9)
    sharp = make_masked_photograph(Outcome.EARLY, 502)
    finding = disc_model.predict_finding(make_image(Modality.FUNDUS, blurred), sharp)
    assert list(finding.rejected) == [0] and [item.image_index for item in finding.measurements] == [1]


def test_implausible_outline_gives_no_measurement_and_no_opinion(disc_model, monkeypatch):
    segmenter = disc_model.model.modules.disc.segmenter
    forward = segmenter.forward
    monkeypatch.setattr(segmenter, "forward", lambda *inputs: forward(*inputs) + 100)
    finding = disc_model.predict_finding(make_masked_photograph(Outcome.ADVANCED, 503))
    assert finding.used == (0,) and finding.measurements == ()
    assert finding.details.branches["disc"] is None and finding.details.branches["fundus"]


def test_unlabelled_cases_supply_the_masks(train_model, masked_cases):
    suspects = [replace(case, source="suspects", label=Outcome.INDETERMINATE) for case in masked_cases]
    unmasked = [replace(c, images=(replace(c.images[0], load_mask=None),)) for c in masked_cases]
    finding = train_model(unmasked + suspects).predict_finding(make_masked_photograph(Outcome.NONE, 504))
    assert finding.outcome is Outcome.NONE and finding.measurements[0].vcdr.value < 0.42


def test_too_few_masks_train_a_model_without_measurements(train_model, masked_cases):
    model = train_model(masked_cases[:18])
    assert model.predict_finding(make_masked_photograph(Outcome.NONE, 505)).measurements == ()
    assert "vcdr_offset" not in model.trained.thresholds
    assert any("20 masks" in warning for warning in model.trained.model_warnings)


def test_saliency_peaks_on_the_disc(disc_model):
    image = make_masked_photograph(Outcome.ADVANCED, 506)
    heat = cv2.resize(disc_model.model.compute_saliency(image), (512, 512))
    near_disc = cv2.dilate(image.load_mask(), np.ones((41, 41), np.uint8)) > 0
    assert heat[near_disc].mean() > 3 * heat[~near_disc].mean()
