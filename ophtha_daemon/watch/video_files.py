"""Decoding of AVI files, through OpenCV."""

import os
import re
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from io import BytesIO
from itertools import islice
from pathlib import Path

import cv2
import numpy as np
from PIL import Image

from ophtha_daemon.core.settings import LimitSettings
from ophtha_daemon.intake.routing import get_size_limit_reason
from ophtha_daemon.models.cases import Pixels
from ophtha_daemon.models.errors import UnreadableImageError
from ophtha_daemon.models.reasons import Reason, ReasonCode

_TRUNCATED = "a corrupt or truncated AVI file, or one with an unsupported codec"
_LOSSLESS_CODECS = re.compile(r"|DIB|RGB|RAW|Y800|Y8|GREY|FFV1|FFVH|HFYU|MPNG|PNG|M?RLE|LAGS|ULR[GA]|ULY0")
_PACKETS_ONLY = (cv2.CAP_PROP_FORMAT, -1)
_COMPRESSION_METHODS = {"MJPG": "ISO_10918_1", "H264": "ISO_14496_10"}


@dataclass(frozen=True)
class Video:
    frames: Pixels
    """RGB, or grey if the three channels of every frame are equal."""
    frame_milliseconds: float
    lossy_method: str
    """Empty for a codec that is known to be lossless."""


def is_video(prefix: bytes) -> bool:
    return prefix[:4] == b"RIFF" and prefix[8:12] == b"AVI "


def read_video(path: Path, limits: LimitSettings) -> Video:
    """Raise `UnreadableImageError` unless every frame is decoded. `path` must satisfy `is_video`."""
    os.environ["OPENCV_FFMPEG_LOGLEVEL"] = "-8"
    cv2.utils.logging.setLogLevel(cv2.utils.logging.LOG_LEVEL_SILENT)
    _check_riff_chunks(path)
    capture = cv2.VideoCapture(path, cv2.CAP_FFMPEG, _PACKETS_ONLY)
    packet_count = 0
    while packet_count <= limits.frames and capture.grab():
        packet_count += 1
    pixel_count = capture.get(cv2.CAP_PROP_FRAME_WIDTH) * capture.get(cv2.CAP_PROP_FRAME_HEIGHT)
    if reason := get_size_limit_reason(limits, pixel_count, packet_count, 3 * pixel_count * packet_count):
        raise UnreadableImageError(reason)
    frames = []
    for frame in islice(_iter_frames(path), packet_count):
        is_grey = (frame[..., 0] == frame[..., 1]).all() and (frame[..., 0] == frame[..., 2]).all()
        frames.append(frame[..., :1].copy() if is_grey else frame)
    # A dropped frame is declared but has no packet. Frames that were never written leave zeros, not an index.
    is_short = packet_count < capture.get(cv2.CAP_PROP_FRAME_COUNT) and not _has_index(path)
    if not frames or len(frames) < packet_count or is_short:
        raise UnreadableImageError(Reason(ReasonCode.UNREADABLE, _TRUNCATED))
    pixels = np.stack(np.broadcast_arrays(*frames))
    codec = re.sub(
        r"[^A-Z0-9]",
        "",
        int(capture.get(cv2.CAP_PROP_FOURCC)).to_bytes(4, "little").decode("latin-1").upper(),
    )
    method = "" if _LOSSLESS_CODECS.fullmatch(codec) else _COMPRESSION_METHODS.get(codec, codec)
    rate = capture.get(cv2.CAP_PROP_FPS)
    return Video(pixels[..., 0] if pixels.shape[-1] == 1 else pixels, 1000 / rate if rate > 0 else 0, method)


def _iter_frames(path: Path) -> Iterator[Pixels]:
    """Yield RGB frames. Pillow decodes uncompressed ones, since OpenCV crashes on 24-bit bottom-up rows."""
    with path.open("rb") as file:
        match = re.search(rb"vids.*?strf(.{4})(.*)", file.read(2**16), re.DOTALL)
    bitmap_header = match[2][: int.from_bytes(match[1], "little")] if match else b""
    is_bitmap = bitmap_header[16:20] == bytes(4)  # biCompression is BI_RGB.
    capture = cv2.VideoCapture(path, cv2.CAP_FFMPEG, _PACKETS_ONLY if is_bitmap else ())
    while (frame := capture.read()[1]) is not None:
        if not is_bitmap:
            yield cv2.cvtColor(frame, cv2.COLOR_BGR2RGB)  # type: ignore[misc]
            continue
        # The header may be followed by codec data, so the offset of the pixels is stated.
        file_header = b"BM" + struct.pack("<3I", 0, 0, 14 + len(bitmap_header))
        try:
            image = Image.open(
                BytesIO(file_header + bitmap_header + frame.tobytes()), formats=["BMP"]
            ).convert("RGB")
        except OSError:
            return
        yield np.asarray(image)


def _check_riff_chunks(path: Path) -> None:
    """A recorder writes each chunk's size last, and a partial copy ends within a chunk."""
    with path.open("rb") as file:
        while (header := file.read(8))[:4] == b"RIFF":
            size = int.from_bytes(header[4:], "little")
            if not size or file.seek(size, os.SEEK_CUR) > path.stat().st_size:
                raise UnreadableImageError(Reason(ReasonCode.UNREADABLE, _TRUNCATED))


def _has_index(path: Path) -> bool:
    with path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - 2**20))
        return bool(re.search(rb"(?:idx1|ix\d\d)", file.read()))
