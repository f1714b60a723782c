"""Outlines of the optic disc and cup from a segmentation, and their proportions."""

from dataclasses import dataclass

import cv2
import numpy as np
from numpy.typing import NDArray

Polygon = NDArray[np.float32]
"""Vertices x (x, y), where (0, 0) is the top-left corner of the top-left pixel."""

VERTEX_COUNT = 48
SHAPE_FEATURE_COUNT = 5
_SUBDIVISIONS = 4


@dataclass(frozen=True)
class DiscShape:
    """Lengths are in the unit of the outlines."""

    vcdr: float
    area_ratio: float
    diameter: float
    """The disc's vertical extent."""
    rim_width: float
    rim_clock_hour: int
    """The position of the narrowest rim: 12 is up and 3 is right."""


def trace_outline(level: NDArray[np.floating]) -> Polygon | None:
    """Return the convex hull of the largest region where `level` is positive, with evenly spaced vertices.

    The boundary is interpolated between pixels, so that a small change of `level` moves it only slightly.
    """
    level = np.pad(level, 1, constant_values=-np.abs(level).max())
    count, labels, statistics, _ = cv2.connectedComponentsWithStats((level > 0).view(np.uint8))
    if count == 1:
        return None
    is_inside, points = labels == 1 + statistics[1:, cv2.CC_STAT_AREA].argmax(), []
    for axis, (down, right) in enumerate([(1, 0), (0, 1)]):
        rows, columns = np.nonzero(np.diff(is_inside, axis=axis))
        first, second = level[rows, columns], level[rows + down, columns + right]
        crossing = first / (first - second)
        points.append(np.column_stack([columns + right * crossing, rows + down * crossing]) - 0.5)
    hull = cv2.convexHull(np.concatenate(points).astype(np.float32))
    return _resample_polygon(np.asarray(hull[:, 0], np.float32), VERTEX_COUNT)


def measure_shape(disc: Polygon, cup: Polygon) -> DiscShape:
    diameter = float(np.ptp(disc[:, 1]))
    margin, edge = (_resample_polygon(outline, _SUBDIVISIONS * VERTEX_COUNT) for outline in (disc, cup))
    widths = np.sqrt(np.min((margin[:, :1] - edge[:, 0]) ** 2 + (margin[:, 1:] - edge[:, 1]) ** 2, axis=1))
    right, down = margin[widths.argmin()] - margin.mean(axis=0)
    return DiscShape(
        vcdr=min(float(np.ptp(cup[:, 1])) / diameter, 1.0),
        area_ratio=min(cv2.contourArea(cup) / cv2.contourArea(disc), 1.0),
        diameter=diameter,
        rim_width=float(widths.min()),
        rim_clock_hour=round(float(np.arctan2(right, -down)) * 6 / np.pi) % 12 or 12,
    )


def compute_shape_features(disc: Polygon, cup: Polygon) -> NDArray[np.float32]:
    """Return the proportions that indicate glaucoma. They are independent of scale and of the eye's side."""
    shape = measure_shape(disc, cup)
    superior_rim, inferior_rim = cup[:, 1].min() - disc[:, 1].min(), disc[:, 1].max() - cup[:, 1].max()
    rims = np.array([shape.rim_width, superior_rim, inferior_rim]) / shape.diameter
    return np.array([shape.vcdr, shape.area_ratio**0.5, *rims], np.float32)


def _resample_polygon(polygon: Polygon, vertex_count: int) -> Polygon:
    closed = np.vstack([polygon, polygon[:1]])
    distances = np.concatenate([[0], np.linalg.norm(np.diff(closed, axis=0), axis=1).cumsum()])
    steps = np.linspace(0, distances[-1], vertex_count, endpoint=False)
    return np.column_stack([np.interp(steps, distances, axis) for axis in closed.T]).astype(np.float32)
