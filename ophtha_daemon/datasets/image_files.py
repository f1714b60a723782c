"""Reads and writes JPEG, PNG, BMP and TIFF files, with the same pixel format as the DICOM reader."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import imagecodecs
import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageOps
from PIL.PngImagePlugin import PngInfo

from ophtha_daemon.datasets import tiff_files
from ophtha_daemon.dicom.header import PHANTOM_MARK
from ophtha_daemon.dicom.pixels import to_8_bits
from ophtha_daemon.models.cases import Pixels
from ophtha_daemon.models.errors import UnreadableImageError

IMAGE_SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".tif", ".tiff")
_FORMATS = ("JPEG", "PNG", "BMP", "TIFF")


def count_pages(path: Path) -> int:
    return read_metadata(path)[0]


def read_metadata(path: Path) -> tuple[int, bool]:
    """Return the page count of `path`, and whether its comment contains `PHANTOM_MARK`."""
    with _translate_errors():
        if tiff_files.is_tiff(path):
            page_indices, description = tiff_files.list_pages(path)
            return len(page_indices), PHANTOM_MARK in description
        # Only a TIFF has pages; a camera's JPEG may hold a preview as a second frame.
        with Image.open(path, formats=_FORMATS) as image:
            return 1, PHANTOM_MARK in str(image.info.get("Comment") or image.info.get("comment"))


def write_image(path: Path, pixels: Pixels, is_phantom: bool) -> None:
    """Write losslessly: a volume if `path` ends in `.tif`, else a PNG. Stores no text but `PHANTOM_MARK`."""
    if path.suffix == ".tif":
        first, *pages = map(Image.fromarray, pixels)
        mark = {"description": PHANTOM_MARK} if is_phantom else {}
        first.save(path, "TIFF", save_all=True, append_images=pages, compression="tiff_adobe_deflate", **mark)
        return
    text = PngInfo()
    if is_phantom:
        text.add_text("Comment", PHANTOM_MARK)
    Image.fromarray(pixels).save(path, "PNG", pnginfo=text, compress_level=1)


def read_image(path: Path, page: int = 0) -> Pixels:
    """Return `page` as upright 8-bit grey or RGB pixels, with transparent areas black."""
    with _translate_errors():
        if deep_page := read_deep_page(path, page):
            return _normalise_image(_convert_samples(*deep_page))
        with Image.open(path, formats=_FORMATS) as image:
            image.seek(tiff_files.list_pages(path)[0][page] if image.format == "TIFF" else page)
            return _normalise_image(image)


def read_pages(path: Path) -> list[Pixels]:
    pages = [read_image(path, page) for page in range(count_pages(path))]
    if len({page.shape for page in pages}) > 1:
        raise UnreadableImageError("its pages differ in size")
    return pages


def read_deep_page(path: Path, page: int) -> tuple[NDArray[Any], int, int, bool] | None:
    """As `tiff_files.read_deep_page`, for any format."""
    if tiff_files.is_tiff(path):
        return tiff_files.read_deep_page(path, tiff_files.list_pages(path)[0][page])
    with Image.open(path, formats=_FORMATS) as image:
        if image.format != "PNG" or ";16" not in str(image.tile):
            return None
        # Pillow keeps only the high byte of 16-bit colour, whatever depth is in use.
        orientation = image.getexif().get(ExifTags.Base.Orientation, 1)
        return imagecodecs.png_decode(path.read_bytes()), 16, orientation, False


def read_raw_samples(path: Path) -> NDArray[Any]:
    """Return the upright samples as stored: palette indices, alpha and 16-bit grey are not converted."""
    with _translate_errors(), Image.open(path, formats=_FORMATS) as image:
        return np.asarray(ImageOps.exif_transpose(image))


def _convert_samples(
    samples: NDArray[Any], bit_depth: int, orientation: int, is_inverted: bool = False
) -> Image.Image:
    """Build an 8-bit image from grey or RGB `samples`, whose last channel may be alpha."""
    channels = np.atleast_3d(samples)
    colour_count = 3 if channels.shape[-1] >= 3 else 1
    colour, alpha = to_8_bits(channels[..., :colour_count], bit_depth), channels[..., colour_count:]
    # Alpha has either the full bit depth or the 8 or 12 bits that the colour channels use.
    alpha_depth = next((depth for depth in (8, 12) if alpha.max(initial=0) == 2**depth - 1), bit_depth)
    pixels = np.dstack([255 - colour if is_inverted else colour, (alpha >> alpha_depth - 8).astype(np.uint8)])
    image = Image.fromarray(pixels[..., 0] if pixels.shape[-1] == 1 else pixels)
    image.getexif()[ExifTags.Base.Orientation] = orientation
    return image


def _normalise_image(image: Image.Image) -> Pixels:
    """Apply the EXIF orientation, composite onto black, and convert to grey or RGB."""
    image = ImageOps.exif_transpose(image)
    mode = "L" if image.mode in ("1", "L", "LA") else "RGB"
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "black"), image.convert("RGBA"))
    return np.asarray(image if image.mode == mode else image.convert(mode))


def read_volume(scans: list[tuple[Path, int]]) -> Pixels:
    """Stack the B-scans at the (path, page index) pairs in `scans`."""
    planes = []
    for path, page in scans:
        try:
            pixels = read_image(path, page)
        except UnreadableImageError as error:
            raise UnreadableImageError(f"the B-scan {path.name} is {error}") from error
        planes.append(pixels if pixels.ndim == 2 else pixels[..., 1])
        if planes[-1].shape != planes[0].shape:
            raise UnreadableImageError(f"{path.name} differs in size from the B-scan {scans[0][0].name}")
    return np.stack(planes)


def is_grey(path: Path) -> bool:
    try:
        pixels = read_image(path)
    except UnreadableImageError:
        return False
    return pixels.ndim == 2 or bool(np.ptp(pixels, axis=-1).mean() < 4)


@contextmanager
def _translate_errors() -> Iterator[None]:
    try:
        yield
    except UnreadableImageError:
        raise
    except Image.UnidentifiedImageError as error:
        raise UnreadableImageError("not a DICOM, JPEG, PNG, BMP or TIFF image") from error
    except Image.DecompressionBombError as error:
        raise UnreadableImageError("far larger than any image of an eye") from error
    except Exception as error:  # Every decoder has its own exception types.
        raise UnreadableImageError(getattr(error, "strerror", None) or "corrupt or truncated") from error
