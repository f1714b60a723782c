"""The vessel map of a fundus photograph: scikit-image's Frangi filter, implemented with OpenCV."""

from collections.abc import Sequence
from functools import cache

import cv2
import numpy as np
from numpy.typing import NDArray

from ophtha_daemon.models.imaging.field_of_view import FieldOfView

Plane = NDArray[np.float32]

SIGMAS = (1.0, 2.0, 3.0)
"""In pixels, for a field size of 512."""
GAMMA = 0.02
"""Constant, because scikit-image's automatic value makes the output scale depend on a single pixel."""
_BETA = 0.5


def compute_vessel_map(field: FieldOfView, size: int = 512) -> Plane:
    """Return the vesselness in [0, 1] of the locally normalised green channel; 0 at the field boundary."""
    field = field.resize_to(size)
    green = field.pixels[..., 1].astype(np.float32)
    background = compute_local_mean(green, field.get_interior(0.01), size / 24)
    relative = np.where(field.get_interior(0.01), green / (background + 4), 1).astype(np.float32)
    scale = size / 512
    sigmas = sorted({max(1.0, sigma * scale) for sigma in SIGMAS})
    return apply_frangi(relative, sigmas, GAMMA / scale) * field.get_interior(0.025)


def compute_local_mean(plane: Plane, mask: NDArray[np.bool_], sigma: float) -> Plane:
    """Return a Gaussian mean over `mask` only, so that the black border does not bias it."""
    step = max(1, int(sigma / 3))
    weighted = np.dstack([plane * mask, mask]).astype(np.float32)
    small = cv2.resize(weighted, None, fx=1 / step, fy=1 / step, interpolation=cv2.INTER_AREA)
    small = cv2.GaussianBlur(small, (0, 0), sigma / step)
    return np.asarray(cv2.resize(small[..., 0] / (small[..., 1] + 1e-4), plane.shape[::-1]), np.float32)


def apply_frangi(plane: Plane, sigmas: Sequence[float], gamma: float) -> Plane:
    """Detect dark ridges. Equals `skimage.filters.frangi(plane, sigmas, gamma=gamma)` except at the edges."""
    strongest = np.zeros_like(plane)
    for sigma in sigmas:
        smooth, slope, curve = _build_kernels(sigma)
        xx, xy, yy = (
            cv2.sepFilter2D(plane, cv2.CV_32F, across, down, borderType=cv2.BORDER_REFLECT)
            for across, down in ((curve, smooth), (slope, slope), (smooth, curve))
        )
        mean, spread = (xx + yy) / 2, cv2.magnitude((xx - yy) / 2, xy)
        # If `mean` is positive, so is the eigenvalue of greater magnitude, which indicates a dark ridge.
        major, minor = (mean + spread) ** 2, (mean - spread) ** 2
        lineness = cv2.exp(minor / (major + 1e-20) * (-0.5 / _BETA**2))
        contrast = 1 - cv2.exp(np.minimum((major + minor) * (0.5 / gamma**2), 30) * -1)
        np.maximum(strongest, lineness * contrast * (mean > 0), out=strongest)
    return strongest


@cache
def _build_kernels(sigma: float) -> tuple[Plane, ...]:
    """Return Gaussian derivatives of order 0, 1 and 2, each as two half-variance passes like scikit-image."""
    radius, half = int(4 * sigma + 1.5), sigma / np.sqrt(2)
    offsets = np.arange(-radius, radius + 1)
    gaussian = np.exp(-0.5 * (offsets / half) ** 2)
    gaussian /= gaussian.sum()
    passes = gaussian, gaussian * -offsets / half**2
    kernels = [np.convolve(passes[a], passes[b], "same") for a, b in ((0, 0), (0, 1), (1, 1))]
    kernels[2] -= kernels[2].sum() * kernels[0]
    return tuple(kernel.astype(np.float32) for kernel in kernels)
