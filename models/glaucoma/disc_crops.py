"""Views of the optic disc at a standard scale, illumination and contrast."""

from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from ophtha_daemon.models.cases import Pixels
from ophtha_daemon.models.imaging.field_of_view import FieldOfView, resize_image

MAP_SIZE = 64
"""The side length of a thumbnail and of a mask decoder's output."""
GRID_SIZE = 16
"""The side length of the feature grid that a mask decoder takes."""

_REFERENCE_COLOUR = np.array([150, 85, 55], np.float32)
_REFERENCE_CONTRAST = np.array([45, 48, 42], np.float32)
_TYPICAL_CONTRAST_RATIOS = np.array([0.7, 1.0, 1.1], np.float32)
_BACKGROUND_SIZE, _BACKGROUND_SIGMA = 28, 4.5


@dataclass(frozen=True)
class Square:
    """A square's centre and side length, as fractions of the field's diameter."""

    x: float
    y: float
    width: float

    def to_source(self, field: FieldOfView) -> NDArray[np.float32]:
        """Return the left edge, top edge and side length in the photograph's pixels."""
        side_length = round(field.diameter)
        corner = field.corner + (np.array([self.x, self.y]) - self.width / 2) * side_length
        return np.array([*corner, self.width * side_length], np.float32)


FULL_FIELD = Square(0.5, 0.5, 1.0)


def build_disc_views(field: FieldOfView, square: Square, size: int) -> Pixels:
    """Return two copies x one view x RGB x rows x columns. The second copy is mirrored."""
    bounds = np.array([square.x - square.width / 2, square.y - square.width / 2, square.width]) * field.size
    pixels = sample_square(field.pixels, bounds, size)
    is_inside = sample_square(field.mask.view(np.uint8) * np.uint8(255), bounds, size) == 255
    view = _normalise_view(pixels, cv2.erode(is_inside.astype(np.float32), np.ones((5, 5), np.uint8)))
    return np.ascontiguousarray(np.moveaxis(np.stack([view, view[:, ::-1]]), -1, 1)[:, None])


def make_thumbnails(views: Pixels) -> Pixels:
    """Resize the first view of each copy to copies x RGB x `MAP_SIZE` x `MAP_SIZE`."""
    return np.array([[resize_image(plane, MAP_SIZE, MAP_SIZE) for plane in copy[0]] for copy in views])


def sample_square(image: NDArray[Any], bounds: NDArray[np.floating], size: int) -> NDArray[Any]:
    """Resample the square (left, top, side length) with subpixel precision, padding with zeros."""
    left, top, side_length = map(float, bounds)
    samples = size * max(1, round(side_length / size))  # Oversampled, then averaged, to prevent aliasing.
    step = side_length / samples
    to_image = np.array([[step, 0, left + (step - 1) / 2], [0, step, top + (step - 1) / 2]])
    flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
    return resize_image(cv2.warpAffine(image, to_image, (samples, samples), flags=flags), size, size)


def _normalise_view(pixels: Pixels, mask: NDArray[Any]) -> Pixels:
    """Divide by the retina's smoothed colour, and equalise the contrast. The disc fills half the width."""
    size = len(pixels)
    offsets = (np.arange(size, dtype=np.float32) + 0.5) * 2 / size - 1
    radius = np.hypot(offsets[:, None], offsets)
    weights = mask * np.clip((radius - 0.55) * 5, 0.02, 1)
    level = np.log(pixels.astype(np.float32) + 16)
    sums = resize_image(np.dstack([level * weights[..., None], weights]), _BACKGROUND_SIZE, _BACKGROUND_SIZE)
    sums = cv2.GaussianBlur(sums, (0, 0), _BACKGROUND_SIGMA, borderType=cv2.BORDER_REFLECT)
    background = resize_image(sums[..., :3] / (sums[..., 3:] + 1e-4), size, size)
    detail = (level - background) * mask[..., None]
    contrast = np.sqrt(np.square(detail[radius < 0.7]).mean(axis=0)) + 0.01
    # Halfway to the green channel's gain, so that a saturated or empty channel's noise is not amplified.
    gain = _REFERENCE_CONTRAST / np.sqrt(contrast * contrast[1] * _TYPICAL_CONTRAST_RATIOS)
    return np.asarray(np.clip(_REFERENCE_COLOUR + detail * gain, 0, 255), np.uint8)
