"""Optic disc localisation: the bright region where the large vessels converge."""

from dataclasses import dataclass
from functools import cache

import cv2
import numpy as np

from ophtha_daemon.models.cases import Pixels
from ophtha_daemon.models.imaging.field_of_view import FieldOfView, crop_square, resize_image
from ophtha_daemon.models.imaging.vessels import Plane, compute_local_mean

_SIZE = 192
_RADII = (10, 12, 14, 17, 20)
"""Disc radii in pixels at `_SIZE`, for fields of view from about 60 to 30 degrees."""


@dataclass(frozen=True)
class Disc:
    x: float
    y: float
    """The centre, as fractions of the field's width and height."""
    brightness: float = 0.0
    """The log brightness relative to the surroundings: 0.2 is about 20 % brighter."""
    vessels: float = 0.0
    """The local fraction of brightness absorbed by vertical dark lines."""


def find_disc(field: FieldOfView) -> Disc:
    """Return the best candidate, even if `field` contains no disc."""
    field = field.resize_to(_SIZE)
    inside = field.get_interior(0.015)
    colour = field.pixels.astype(np.float32)
    luminance = 0.35 * colour[..., 0] + 0.65 * colour[..., 1] + 4
    luminance = np.where(inside, luminance, compute_local_mean(luminance, inside, 4) + 1e-3)
    closed = np.asarray(cv2.morphologyEx(luminance, cv2.MORPH_CLOSE, np.ones((1, 7), np.uint8)), np.float32)

    darkening = np.minimum(1 - luminance / closed, 0.25).astype(np.float32)
    vertical = cv2.morphologyEx(darkening, cv2.MORPH_OPEN, np.ones((3, 1), np.uint8)) * inside
    vessels = cv2.GaussianBlur(vertical, (0, 0), sigmaX=6, sigmaY=12)
    baseline = np.median(vessels[inside]) if inside.any() else 0
    level = np.log(closed).astype(np.float32)
    brightness = compute_local_mean(level, inside, 5) - compute_local_mean(level, inside, 20)

    # A myopic choroid is also bright and striped, but is not round and has less excess luminance.
    roundness = _compute_roundness(level)
    excess = compute_local_mean(closed, inside, 5) - compute_local_mean(closed, inside, 20)
    rows, columns = np.ogrid[:_SIZE, :_SIZE]
    score = (
        np.maximum(excess, 0)
        * np.sqrt(np.maximum(vessels - baseline, 0) + 0.002)
        * cv2.dilate(roundness, np.ones((7, 7), np.uint8))
        * np.exp(-(((rows - _SIZE / 2) / (0.3 * _SIZE)) ** 2) / 2)
        * field.get_interior(0.03)
    )
    row, column = np.unravel_index(score.argmax(), score.shape)

    # Move from the peak (the cup) to the centre of the margin. A weighted mean is continuous in the
    # image, whereas an argmax can jump between similar candidates.
    fit = roundness * np.exp(-((rows - row) ** 2 + (columns - column) ** 2) / (2 * 12**2))
    weight = (fit / fit.max()) ** 12
    x, y = (float((weight * axis).sum() / weight.sum() + 0.5) / _SIZE for axis in (columns, rows))
    return Disc(x, y, float(brightness[row, column]), float(vessels[row, column]))


def crop_disc(field: FieldOfView, disc: Disc, size: int, width: float = 1 / 3) -> Pixels:
    """Crop a square centred on `disc`. `width` is a fraction of the field diameter."""
    side_length = round(width * field.size)
    left, top = (round(centre * field.size - side_length / 2) for centre in (disc.x, disc.y))
    return resize_image(crop_square(field.pixels, left, top, side_length), size, size)


def _compute_roundness(level: Plane) -> Plane:
    """Return, in [0, 1], how uniformly the gradient points inward on a ring around each pixel."""
    smooth = cv2.GaussianBlur(level, (0, 0), 1.5)
    slope_x, slope_y = (cv2.Sobel(smooth, cv2.CV_32F, *order, scale=1 / 8) for order in ((1, 0), (0, 1)))
    # Normalise the gradient, so that a complete faint margin outweighs one sharp edge.
    magnitude = cv2.magnitude(slope_x, slope_y) + 0.02
    slope_x, slope_y = slope_x / magnitude, slope_y / magnitude
    rings = map(build_ring_kernel, _RADII)
    responses = [cv2.filter2D(slope_x, -1, ring) + cv2.filter2D(slope_y, -1, ring.T.copy()) for ring in rings]
    return np.asarray(np.maximum(np.max(responses, axis=0), 1e-6), np.float32)


@cache
def build_ring_kernel(radius: int) -> Plane:
    """Return the x component of inward unit vectors on a circle of `radius`."""
    y, x = np.mgrid[-radius - 4 : radius + 5, -radius - 4 : radius + 5]
    distance = np.hypot(x, y) + 1e-6
    ring = np.exp(-((distance - radius) ** 2) / (2 * 1.5**2))
    return np.asarray(-x / distance * ring / ring.sum(), np.float32)
