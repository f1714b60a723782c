"""Recognition of a colour fundus photograph or an HRT corneal frame in a file that has no header.

Infrared and red-free images, B-scans and confocal frames are all grey, and a wrong guess would send an image
to another task's model. A confocal frame therefore needs both the HRT's format and corneal tissue.
"""

import cv2
import numpy as np

from ophtha_daemon.models.cases import Pixels
from ophtha_daemon.models.imaging.field_of_view import find_field_of_view
from ophtha_daemon.models.imaging.frame_quality import check_frame
from ophtha_daemon.models.imaging.ivcm import FRAME_SIZE, extract_frame
from ophtha_daemon.models.imaging.photograph_quality import check_photograph

_FIELD_SIZE = 64
_MIN_REDDISH_FRACTION = 0.6
_MIN_CIRCLE_COVERAGE = 0.7
"""A rectangular image covers at most 0.64 of its enclosing circle."""
_BLACK_LEVEL = 8
_MAX_CAPTION_ROWS = 128
_MAX_GREY_SPREAD = 4
_MIN_SPECKLE_CONTRAST = 0.035
"""Corneal frames have 0.05 or more. The few retinal images that pass the gate have less than 0.03."""


def is_fundus_photograph(pixels: Pixels) -> bool:
    """Return True for a reddish field of view of any quality, and for any image that the gate accepts."""
    if pixels.ndim == 2 or (field := find_field_of_view(pixels, _FIELD_SIZE)) is None:
        return False
    red, green, blue = field.pixels[field.mask].T.astype(np.float32)
    is_reddish = (red >= green) & (red > 1.15 * blue + 2)
    is_round = field.mask.mean() >= _MIN_CIRCLE_COVERAGE * np.pi / 4
    # An eyelid or shadow removes part of the circle, and leaves the black surround.
    has_black_corners = np.median(pixels[[0, 0, -1, -1], [0, -1, 0, -1]].max(axis=-1)) <= _BLACK_LEVEL
    if (is_round or has_black_corners) and is_reddish.mean() >= _MIN_REDDISH_FRACTION:
        return True
    return check_photograph(pixels).rejection_reason is None


def has_confocal_format(pixels: Pixels) -> bool:
    """Return True for a grey image of the HRT's frame size, with or without a caption bar."""
    rows, columns = pixels.shape[:2]
    has_size = columns == FRAME_SIZE and 0 <= rows - FRAME_SIZE <= _MAX_CAPTION_ROWS
    return has_size and (pixels.ndim == 2 or bool(np.ptp(pixels, axis=-1).mean() < _MAX_GREY_SPREAD))


def is_corneal_frame(pixels: Pixels) -> bool:
    if not has_confocal_format(pixels) or check_frame(pixels, frame := extract_frame(pixels)):
        return False
    levels = frame.astype(np.float32)
    speckle = np.abs(levels - cv2.GaussianBlur(levels, (0, 0), 1.5)) / (levels + 20)
    return bool(np.median(speckle) >= _MIN_SPECKLE_CONTRAST)
