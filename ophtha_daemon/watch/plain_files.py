"""Conversion of a JPEG, PNG, BMP, TIFF or AVI file to DICOM pixel data, with no further loss.

Native decoders can crash or hang, so callers run `convert_file` through `run_isolated`.
"""

import hashlib
import signal
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import imagecodecs
import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageOps
from pydicom import Dataset, FileMetaDataset, uid
from pydicom.encaps import encapsulate
from tifffile import TiffFile

from ophtha_daemon.core.settings import LimitSettings
from ophtha_daemon.datasets import image_files, modality_recognition, tiff_files
from ophtha_daemon.dicom.header import PHANTOM_MARK
from ophtha_daemon.dicom.pixels import to_8_bits
from ophtha_daemon.intake.routing import get_size_limit_reason
from ophtha_daemon.models.cases import Pixels
from ophtha_daemon.models.errors import UnreadableImageError
from ophtha_daemon.models.findings import Modality
from ophtha_daemon.watch.video_files import is_video, read_video

SUFFIXES = (*image_files.IMAGE_SUFFIXES, ".avi")

_JPEG_PREFIX = b"\xff\xd8\xff"
_IMAGE_PREFIXES = (_JPEG_PREFIX, b"\x89PNG", b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_JPEG_METHOD = "ISO_10918_1"
_DECODER_TIMEOUT_SECONDS = 60
_SAMPLED_FRAME_COUNT = 16
_MAX_SIDE_LENGTH = 2**16 - 1


@dataclass(frozen=True)
class ConvertedFile:
    dataset: Dataset
    """The pixel data and the attributes that describe it."""
    content_digest: str
    """Equal for files with equal pixels, whatever their format and metadata."""
    modality: Modality | None
    """None unless it was declared, or the pixels leave no doubt."""
    has_confocal_format: bool


def has_image_prefix(path: Path) -> bool:
    with path.open("rb") as file:
        prefix = file.read(18)
    is_bitmap = prefix[:2] == b"BM" and prefix[15:18] == bytes(3)  # The high bytes of its header size.
    return prefix.startswith(_IMAGE_PREFIXES) or is_bitmap or is_video(prefix)


def convert_file(
    path: Path, modality: Modality | None, has_confocal_sibling: bool, limits: LimitSettings
) -> ConvertedFile:
    """Raise `UnreadableImageError` for a file that is corrupt, truncated, unsupported or over `limits`."""
    signal.alarm(_DECODER_TIMEOUT_SECONDS)
    dataset = Dataset()
    dataset.file_meta = FileMetaDataset()
    dataset.file_meta.TransferSyntaxUID = uid.ExplicitVRLittleEndian
    with path.open("rb") as file:
        prefix = file.read(12)
    if is_video(prefix):
        video = read_video(path, limits)
        frames, lossy_method, frame_milliseconds = video.frames, video.lossy_method, video.frame_milliseconds
        samples: NDArray[Any] = frames
    else:
        frames, frame_milliseconds = _read_frames(path, limits), 0
        lossy_method = _JPEG_METHOD if prefix.startswith(_JPEG_PREFIX) else _get_tiff_lossy_method(path)
        samples = _read_deep_samples(path, frames)
        if image_files.read_metadata(path)[1]:
            dataset.DeviceSerialNumber = PHANTOM_MARK
    has_confocal_format = modality_recognition.has_confocal_format(frames[0])
    if has_confocal_format and has_confocal_sibling:  # A blank or blurred frame shows no tissue.
        modality = modality or Modality.IVCM
    modality = modality or _recognise_modality(frames)
    if samples.ndim == 4 and modality is not Modality.FUNDUS and (samples == samples[..., :1]).all():
        samples = samples[..., 0]
    digest = hashlib.sha256(f"{samples.shape}".encode())
    digest.update(np.ascontiguousarray(samples).data)

    codestream = _read_baseline_jpeg(path) if prefix.startswith(_JPEG_PREFIX) else None
    _set_pixel_data(dataset, frames if codestream else samples, codestream)
    dataset.FrameIncrementPointer, dataset.FrameTime = "FrameTime", f"{frame_milliseconds:.6g}"
    dataset.LossyImageCompression = "01" if lossy_method else "00"
    if lossy_method:
        dataset.LossyImageCompressionMethod = lossy_method
        dataset.LossyImageCompressionRatio = f"{frames.nbytes / path.stat().st_size:.3g}"
    return ConvertedFile(dataset, digest.hexdigest(), modality, has_confocal_format)


def _read_frames(path: Path, limits: LimitSettings) -> Pixels:
    page_count = image_files.count_pages(path)
    first_page = image_files.read_image(path)
    pixel_count = first_page.shape[0] * first_page.shape[1]
    if reason := get_size_limit_reason(limits, pixel_count, page_count, first_page.nbytes * page_count):
        raise UnreadableImageError(reason)
    if max(first_page.shape) > _MAX_SIDE_LENGTH:
        raise UnreadableImageError(f"more than {_MAX_SIDE_LENGTH} rows or columns")
    return np.stack(image_files.read_pages(path)) if page_count > 1 else first_page[np.newaxis]


def _read_deep_samples(path: Path, frames: Pixels) -> NDArray[Any]:
    """Return the upright 16-bit samples if the DICOM reader scales them to `frames`; otherwise `frames`."""
    pages = []
    for index, frame in enumerate(frames):
        if not (deep_page := image_files.read_deep_page(path, index)):
            return frames
        samples, bit_depth, orientation, is_inverted = deep_page
        samples = np.atleast_3d(samples)
        samples = samples[..., :3] if frame.ndim == 3 else samples[..., 0]
        if bit_depth <= 8 or samples.min() < 0:
            return frames
        # Transposing the pixel indices applies the orientation to samples of any depth.
        rows, columns = samples.shape[:2]
        indices = Image.fromarray(np.arange(rows * columns, dtype=np.int32).reshape(rows, columns))
        indices.getexif()[ExifTags.Base.Orientation] = orientation
        samples = samples.reshape(-1, *samples.shape[2:])[np.asarray(ImageOps.exif_transpose(indices))]
        pages.append((2**bit_depth - 1 - samples if is_inverted else samples).astype(np.uint16))
    samples = np.stack(pages)
    return samples if np.array_equal(to_8_bits(samples, 16), frames) else frames


def _read_baseline_jpeg(path: Path) -> bytes | None:
    """Return the file's bytes if it is an upright baseline JPEG in grey or YCbCr; otherwise None."""
    codestream = path.read_bytes()
    # A decoder accepts the zeros of a preallocated file as scan data.
    if codestream.endswith(bytes(32)) and codestream.rfind(b"\xff\xd9") < codestream.rfind(b"\xff\xda"):
        raise UnreadableImageError("corrupt or truncated")
    with Image.open(path, formats=["JPEG"]) as image:
        is_upright = image.getexif().get(ExifTags.Base.Orientation, 1) not in range(2, 9)
        band_count = len(image.getbands())
        frame_header = struct.pack(
            ">HHBHHB", 0xFFC0, 8 + 3 * band_count, 8, image.height, image.width, band_count
        )
    is_supported = band_count == 1 or imagecodecs.jpeg_info(codestream)["colorspace"] == "YCbCr"
    return codestream if is_upright and is_supported and frame_header in codestream else None


def _get_tiff_lossy_method(path: Path) -> str:
    if not tiff_files.is_tiff(path):
        return ""
    with TiffFile(path) as tiff:
        names = {tiff.pages[index].aspage().compression.name for index in tiff_files.list_pages(path)[0]}  # type: ignore[attr-defined]
    lossy_names = sorted(name for name in names if "JPEG" in name or "WEBP" in name)
    return next((_JPEG_METHOD if name in ("JPEG", "OJPEG") else name[:16] for name in lossy_names), "")


def _recognise_modality(frames: Pixels) -> Modality | None:
    if any(map(modality_recognition.is_corneal_frame, frames[:: 1 + len(frames) // _SAMPLED_FRAME_COUNT])):
        return Modality.IVCM
    return (
        Modality.FUNDUS if len(frames) == 1 and modality_recognition.is_fundus_photograph(frames[0]) else None
    )


def _set_pixel_data(dataset: Dataset, samples: NDArray[Any], codestream: bytes | None) -> None:
    is_colour, bit_depth = samples.ndim == 4, 8 * samples.itemsize
    pixels = samples if len(samples) > 1 else samples[0]
    dataset.set_pixel_data(
        pixels, "RGB" if is_colour else "MONOCHROME2", bit_depth, generate_instance_uid=False
    )
    dataset.NumberOfFrames = len(samples)
    if not is_colour:
        dataset.PresentationLUTShape = "IDENTITY"
    if codestream:
        dataset.file_meta.TransferSyntaxUID = uid.JPEGBaseline8Bit
        dataset.PhotometricInterpretation = "YBR_FULL_422" if is_colour else "MONOCHROME2"
        dataset.add_new("PixelData", "OB", encapsulate([codestream]))
        dataset["PixelData"].is_undefined_length = True
