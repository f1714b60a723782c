import cv2
import numpy as np
import pytest
from skimage import filters

from ophtha_daemon.demo.phantoms import retina
from ophtha_daemon.models.findings import Outcome
from ophtha_daemon.models.imaging.disc import find_disc
from ophtha_daemon.models.imaging.field_of_view import find_field_of_view, resize_image
from ophtha_daemon.models.imaging.oct import find_layers, flatten_volume, resize_scan
from ophtha_daemon.models.imaging.vessels import apply_frangi, compute_vessel_map

PHOTOGRAPH = retina.draw_photograph(Outcome.EARLY, 3, size=800)
VOLUME = retina.draw_volume(Outcome.NONE, 3, shape=(8, 496, 256))


def compute_correlation(first, second):
    return np.corrcoef(first.ravel(), second.ravel())[0, 1]


def add_caption(pixels):
    return cv2.putText(np.pad(pixels, ((0, 0), (300, 0), (0, 0))), "OD 12:30", (5, 40), 0, 1, (255,) * 3, 2)


@pytest.mark.parametrize(
    "change",
    [
        lambda pixels: np.pad(pixels, ((40, 10), (500, 250), (0, 0))),
        lambda pixels: np.pad(pixels, ((1200, 1200), (1200, 1200), (0, 0))),
        lambda pixels: cv2.resize(pixels, (2000, 2000)),
        lambda pixels: cv2.resize(pixels, (400, 400), interpolation=cv2.INTER_AREA),
        lambda pixels: pixels[70:-70],
        lambda pixels: np.maximum(pixels, 16),
        add_caption,
    ],
    ids=["border", "wide border", "large", "small", "cut", "grey border", "caption"],
)
def test_the_field_and_disc_do_not_depend_on_framing(change):
    baseline, changed = find_field_of_view(PHOTOGRAPH), find_field_of_view(change(PHOTOGRAPH))
    shared = baseline.get_interior(0.02) & changed.get_interior(0.02)
    assert shared.mean() > 0.6
    assert np.abs(baseline.pixels[shared].astype(int) - changed.pixels[shared]).mean() < 2.5
    first, second = find_disc(baseline), find_disc(changed)
    assert np.hypot(first.x - second.x, first.y - second.y) < 0.005


def test_field_outside_the_image_bounds_is_masked():
    field = find_field_of_view(PHOTOGRAPH[70:-70])
    assert not field.mask[:50].any()
    assert field.mask[field.size // 2, 10:-10].all()
    assert field.diameter == pytest.approx(800 / 1.02, rel=0.01)


@pytest.mark.parametrize("shape", [(300, 300, 3), (1, 1, 3), (2, 5000)])
def test_black_image_has_no_field_of_view(shape):
    assert find_field_of_view(np.zeros(shape, np.uint8)) is None


@pytest.mark.parametrize("eye", "RL")
def test_disc_detection_ignores_a_brighter_reflection(eye):
    pixels = retina.draw_photograph(Outcome.NONE, 5, eye)
    cup = cv2.minMaxLoc(cv2.GaussianBlur(find_field_of_view(pixels).pixels[..., 2], (0, 0), 12))[3]
    disc = find_disc(find_field_of_view(cv2.circle(pixels, (256, 420), 14, (255, 255, 255), -1)))
    assert (disc.x, disc.y) == pytest.approx(np.divide(cup, 768), abs=0.025)


def test_frangi_agrees_with_scikit_image():
    plane = PHOTOGRAPH[250:550, 400:700, 1].astype(np.float32) / 255
    ours, theirs = apply_frangi(plane, (1, 3, 5), 0.02), filters.frangi(plane, (1, 3, 5), gamma=0.02)
    inner = np.s_[22:-22, 22:-22]
    assert compute_correlation(ours[inner], theirs[inner]) > 0.999
    assert np.abs(ours - theirs)[inner].mean() < 1e-4


def test_the_vessel_map_ignores_exposure_and_the_rim():
    field = find_field_of_view(PHOTOGRAPH)
    bright, dim = (
        compute_vessel_map(field),
        compute_vessel_map(find_field_of_view((PHOTOGRAPH * 0.6).astype(np.uint8))),
    )
    assert compute_correlation(bright, dim) > 0.95
    assert dim.mean() == pytest.approx(bright.mean(), rel=0.15)
    assert not bright[~field.resize_to(512).get_interior(0.02)].any()


@pytest.mark.parametrize(
    "change",
    [
        lambda volume: np.roll(volume, -120, axis=1),
        lambda volume: np.stack([np.roll(volume[..., x], x // 3, axis=1) for x in range(256)], axis=-1),
        lambda volume: np.stack([cv2.resize(scan, (512, 992)) for scan in volume]).repeat(3, axis=0),
        lambda volume: np.pad(volume, ((0, 0), (200, 100), (0, 0))),
        lambda volume: (volume * 0.4).astype(np.uint8),
    ],
    ids=["high", "tilted", "larger", "border", "dim"],
)
def test_flattening_is_invariant_to_scan_geometry_and_gain(change):
    assert (
        compute_correlation(flatten_volume(VOLUME, 8, 48, 32), flatten_volume(change(VOLUME), 8, 48, 32))
        > 0.95
    )


@pytest.mark.parametrize("shape", [(992, 512), (496, 768), (768, 128), (300, 512), (885, 500), (400, 64)])
def test_fast_b_scan_downsampling_differs_only_in_rounding(shape):
    scan = np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8)
    gaps = np.abs(resize_scan(scan).astype(int) - resize_image(scan, 384, 64))
    assert gaps.max() <= 1
    assert gaps.mean() < 0.15


def test_the_traced_retina_is_thinner_in_glaucoma():
    healthy, advanced = (
        find_layers(retina.draw_volume(grade, 1)) for grade in (Outcome.NONE, Outcome.ADVANCED)
    )
    assert advanced.thickness < 0.75 * healthy.thickness


def test_blank_volume_flattens_to_zeros():
    assert not flatten_volume(np.zeros((3, 64, 64), np.uint8), 4, 32, 32).any()


def test_real_pigment_epithelium_is_level_after_flattening(real_data):
    for path in sorted((real_data / "fundus-oct-pairs").glob("*_oct.jpg")):
        flat = flatten_volume(cv2.imread(str(path), cv2.IMREAD_GRAYSCALE)[None], 1, 96, 64)[0]
        brightest = 48 + flat[48:].argmax(axis=0)
        # The bright outer band is two lines, about 8 rows apart at this size.
        assert (np.abs(brightest - 78) <= 8).mean() > 0.8, path.name
