"""Inference of the disc branch: from a field's features to a disc view, its outlines and their features."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from ophtha_daemon.models.cases import Pixels
from ophtha_daemon.models.glaucoma.disc_crops import Square, build_disc_views, make_thumbnails
from ophtha_daemon.models.glaucoma.disc_geometry import compute_shape_features, trace_outline
from ophtha_daemon.models.glaucoma.evidence import DISC, FUNDUS
from ophtha_daemon.models.glaucoma.views import BOUNDS, GRID, OUTLINES, THUMBNAILS, PreprocessedImage
from ophtha_daemon.models.imaging.disc import Disc
from ophtha_daemon.models.imaging.field_of_view import FieldOfView, resize_image
from ophtha_daemon.models.imaging.laterality import estimate_right_eye_score
from ophtha_daemon.models.imaging.photograph_quality import NO_DISC, check_disc

LOCATOR, SEGMENTER = "locator", "segmenter"

_VIEW_WIDTH = 2.0
"""In disc diameters."""
_MIN_VIEW_WIDTH = 0.2
"""As a fraction of the field. The locator underestimates the size of a faint disc."""
_TRACE_SIZE = 256
_DISC_HEIGHTS = (0.3, 0.85)
"""The plausible range, as a fraction of the view."""
_MAX_DISC_ELONGATION = 1.6
_MIN_SOLIDITY = 0.9
"""The minimum fraction of the convex outline that the segmented disc fills."""
_MIN_COPY_OVERLAP = 0.8
"""The minimum Dice coefficient between the discs of a view and of its mirrored copy."""


@dataclass(frozen=True)
class DiscBranch:
    run_decoder: Callable[[str, NDArray[Any], Pixels], NDArray[np.float32]]
    """Maps a decoder's name, a batch of one grid, and its thumbnail to logits."""

    def locate_disc(self, field_image: PreprocessedImage) -> tuple[Square, bool]:
        """Return the square of the disc view, and whether a disc is more probable there than not."""
        probabilities = 1 / (1 + np.exp(-self._decode_masks(LOCATOR, field_image)[0, 0].clip(-30, 30)))
        peak = float(probabilities.max())
        count, labels = cv2.connectedComponents((probabilities > 0.1 * peak).view(np.uint8))
        component = 1 + np.bincount(labels.ravel(), probabilities.ravel(), count)[1:].argmax()
        # Moments are continuous in the features, so rounding errors move the view only slightly.
        moments = cv2.moments(np.where(labels == component, probabilities / peak, 0))
        x, y = ((moments[name] / moments["m00"] + 0.5) / len(labels) for name in ("m10", "m01"))
        diameter = 2 * np.sqrt(moments["m00"] / np.pi) / len(labels)
        return Square(x, y, float(np.clip(_VIEW_WIDTH * diameter, _MIN_VIEW_WIDTH, 1))), peak >= 0.5

    def preprocess_disc(
        self, field_image: PreprocessedImage, field: FieldOfView, size: int
    ) -> PreprocessedImage:
        """Return the views of the disc that the encoded `field_image` shows, with their quality."""
        square, is_located = self.locate_disc(field_image)
        disc, views = Disc(square.x, square.y), build_disc_views(field, square, size)
        reason, quality = field_image.rejection_reason, 0.0
        if not reason:
            reason, quality = check_disc(field, disc)
        reason = reason or (None if is_located else NO_DISC)
        arrays: dict[str, NDArray[Any]] = {
            FUNDUS: views,
            THUMBNAILS: make_thumbnails(views),
            BOUNDS: square.to_source(field),
        }
        right_eye_score = 0.0 if reason else estimate_right_eye_score(field, disc)
        return PreprocessedImage(arrays, reason, quality, (field, disc), right_eye_score)

    def measure_disc(
        self, field_image: PreprocessedImage, disc_image: PreprocessedImage
    ) -> PreprocessedImage:
        """Combine both encoded stages. Without a plausible outline, there is no `DISC` or `OUTLINES`."""
        disc_features = disc_image.arrays[FUNDUS]
        field_features = field_image.arrays[FUNDUS].repeat(len(disc_features), 0)
        arrays = {k: v for k, v in field_image.arrays.items() if k not in (GRID, THUMBNAILS)}
        arrays[FUNDUS] = np.hstack([field_features, disc_features])
        arrays[BOUNDS] = bounds = disc_image.arrays[BOUNDS]
        if (outlines := _trace_outlines(self._decode_masks(SEGMENTER, disc_image))) is not None:
            arrays |= {
                DISC: compute_shape_features(*outlines)[None],
                OUTLINES: bounds[:2] + outlines * bounds[2],
            }
        return replace(disc_image, arrays=arrays)

    def _decode_masks(self, decoder: str, image: PreprocessedImage) -> NDArray[np.float32]:
        """Return logits as copies x (disc, cup) x rows x columns, with the second copy mirrored back."""
        copies = zip(image.arrays[GRID], image.arrays[THUMBNAILS], strict=True)
        first, *others = (
            self.run_decoder(decoder, grid[None], thumbnail[None]) for grid, thumbnail in copies
        )
        return np.concatenate([first, *(logits[..., ::-1] for logits in others)])


def _trace_outlines(logits: NDArray[np.float32]) -> NDArray[np.float32] | None:
    """Return (disc, cup) x vertices x (x, y) as fractions of the view, or None if they are implausible."""
    disc_logits, cup_logits = (resize_image(plane, _TRACE_SIZE, _TRACE_SIZE) for plane in logits.mean(axis=0))
    is_disc, by_copy = disc_logits > 0, logits[:, 0] > 0
    if (disc := trace_outline(disc_logits)) is None:
        return None
    width, height = np.ptp(disc, axis=0)
    if not (
        _DISC_HEIGHTS[0] <= height / _TRACE_SIZE <= _DISC_HEIGHTS[1]
        and max(width / height, height / width) <= _MAX_DISC_ELONGATION
        and 1 < disc.min() <= disc.max() < _TRACE_SIZE - 1
        and is_disc.sum() >= _MIN_SOLIDITY * cv2.contourArea(disc)
        and 2 * by_copy.all(axis=0).sum() >= _MIN_COPY_OVERLAP * by_copy.sum()
    ):
        return None
    # A crowded disc has no probable cup; its most cup-like part gives a small ratio.
    is_inside = is_disc & (
        cv2.fillConvexPoly(np.zeros(is_disc.shape, np.uint8), disc.astype(np.int32), (1,)) > 0
    )
    cup_level = np.minimum(cup_logits - min(0, cup_logits[is_inside].max() - 1), disc_logits)
    cup = trace_outline(np.where(is_inside, cup_level, -np.abs(cup_level)))
    return None if cup is None else np.stack([disc, cup]) / np.float32(_TRACE_SIZE)
