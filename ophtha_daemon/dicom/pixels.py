"""Decoding of every supported transfer syntax to 8-bit grey or RGB frames."""

import math
import os
import queue
import resource
import signal
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import contextmanager
from functools import partial
from multiprocessing.util import Finalize
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray
from pydicom import Dataset, uid
from pydicom.encaps import get_frame
from pydicom.pixels import apply_color_lut, as_pixel_options, get_decoder

from ophtha_daemon.core.processes import SPAWN, init_helper_process
from ophtha_daemon.dicom import codestreams, colour
from ophtha_daemon.dicom.codestreams import PixelOptions
from ophtha_daemon.dicom.header import Header, get_number
from ophtha_daemon.dicom.parsing import read_through_pixel_data
from ophtha_daemon.models.cases import Pixels
from ophtha_daemon.models.errors import UnreadableImageError
from ophtha_daemon.models.reasons import Reason, ReasonCode

JPEG_XL_SYNTAXES = tuple(uid.UID(f"1.2.840.10008.1.2.4.{number}") for number in (110, 111, 112))
"""Lossless, JPEG recompression and general JPEG XL, which pydicom 3.0 does not define."""

# The order is the listener's preference, so lossless syntaxes come first.
# None selects pydicom's built-in decoder.
_FRAME_DECODERS: dict[str, codestreams.FrameDecoder | None] = {
    uid.ExplicitVRLittleEndian: None,
    uid.ImplicitVRLittleEndian: None,
    uid.ExplicitVRBigEndian: None,
    uid.DeflatedExplicitVRLittleEndian: None,
    uid.JPEGLSLossless: codestreams.decode_jpeg_ls,
    uid.JPEGLosslessSV1: codestreams.decode_jpeg,
    uid.JPEGLossless: codestreams.decode_jpeg,
    uid.JPEG2000Lossless: codestreams.decode_jpeg_2000,
    uid.HTJ2KLossless: codestreams.decode_jpeg_2000,
    uid.HTJ2KLosslessRPCL: codestreams.decode_jpeg_2000,
    uid.RLELossless: None,
    JPEG_XL_SYNTAXES[0]: codestreams.decode_jpeg_xl,
    uid.JPEGBaseline8Bit: codestreams.decode_jpeg,
    uid.JPEGExtended12Bit: codestreams.decode_jpeg,
    uid.JPEGLSNearLossless: codestreams.decode_jpeg_ls,
    uid.JPEG2000: codestreams.decode_jpeg_2000,
    uid.HTJ2K: codestreams.decode_jpeg_2000,
    JPEG_XL_SYNTAXES[1]: codestreams.decode_recompressed_jpeg,
    JPEG_XL_SYNTAXES[2]: codestreams.decode_jpeg_xl,
}
DECODABLE_SYNTAXES = tuple(_FRAME_DECODERS)
LOSSY_SYNTAXES = DECODABLE_SYNTAXES[DECODABLE_SYNTAXES.index(uid.JPEGBaseline8Bit) :]
DECODER_COUNT = min(8, os.cpu_count() or 1)
UNDECODABLE = Reason(
    ReasonCode.UNDECODABLE,
    "pixel data is corrupt, truncated or an unsupported export; send it again as standard DICOM",
)

_IN_PROCESS_SYNTAXES = {uid.JPEGBaseline8Bit, uid.JPEGExtended12Bit}
_ISOLATED_SYNTAXES = {syntax for syntax, decode in _FRAME_DECODERS.items() if decode} - _IN_PROCESS_SYNTAXES
"""Decoded in a subprocess, where a crash in native code affects only one object."""
_MAX_DARK_LEVEL_COUNT = 32
_DECODER_TIMEOUT_SECONDS = 600
_MAX_DECODER_BYTES = 8 * 2**30
_MAX_OBJECT_BYTES = 4 * 2**30
_FRAMES_PER_TASK = 4

Values = NDArray[Any]
"""Frames at their stored bit depth."""

_idle_decoders: queue.LifoQueue[ProcessPoolExecutor | None] = queue.LifoQueue()
for _ in range(DECODER_COUNT):
    _idle_decoders.put(None)


def decode_pixels(header: Header) -> Pixels:
    """Return frames x rows x columns in stored order, with a last axis of RGB for colour."""
    return Frames(header).decode_all_frames()


class Frames:
    """The result of `decode_pixels`, with each frame decoded on first access. Not thread-safe.

    A truncated object raises `UnreadableImageError` on construction; a corrupt frame only on access.
    """

    def __init__(self, header: Header) -> None:
        self._header, syntax = header, header.dataset.file_meta.TransferSyntaxUID
        if syntax not in _FRAME_DECODERS:
            raise colour.build_export_error("a private or video transfer syntax")
        self._is_isolated = syntax in _ISOLATED_SYNTAXES
        if header.frame_count == 1 or syntax in (uid.DeflatedExplicitVRLittleEndian, uid.ExplicitVRBigEndian):
            self._values = self._run_decoder(partial(read_stored_values, header.path))
            self._is_read = np.ones(header.frame_count, bool)
        else:
            self._read = partial(_read_frames, header.path, *_find_frames(header.path))
            (last,) = self._run_decoder(partial(self._read, [header.frame_count - 1]))
            if header.frame_count * last.nbytes > _MAX_OBJECT_BYTES:
                message = f"decodes to more than the limit of {_MAX_OBJECT_BYTES >> 30} GB"
                raise UnreadableImageError(Reason(ReasonCode.OVER_LIMIT, message))
            self._values = np.empty((header.frame_count, *last.shape), last.dtype)
            self._values[-1] = last
            self._is_read = np.arange(header.frame_count) == header.frame_count - 1
        if len(self._values) != header.frame_count:
            raise UnreadableImageError(UNDECODABLE)
        self._pixels: Pixels | None = None
        self._is_palette = header.get_text("PhotometricInterpretation") == "PALETTE COLOR"
        self.shape: tuple[int, ...] = self._values.shape + (3,) * self._is_palette

    def __len__(self) -> int:
        return len(self._values)

    def __getitem__(self, indices: NDArray[np.intp]) -> Pixels:
        if np.array_equal(indices, np.arange(len(self))):
            return self.decode_all_frames()
        self._load_frames(indices)
        values = self._values[indices]
        if self._is_depth_unambiguous(values):
            return _as_pixels(values, self._header.dataset)
        return self.decode_all_frames()[indices]

    def decode_all_frames(self) -> Pixels:
        if self._pixels is None:
            self._load_frames(np.arange(len(self)))
            self._pixels = _as_pixels(self._values, self._header.dataset)
        return self._pixels

    def _is_depth_unambiguous(self, values: Values) -> bool:
        """Return whether `values` scale as they would with all frames, which may use more bits or a sign."""
        if values.dtype.kind != "u" or self._is_palette:
            return False
        bits = _get_bit_depth(self._header.dataset)
        return values.dtype == np.uint8 or bits <= 8 or bool(values.max() >= 2 ** (8 if bits <= 12 else 12))

    def _load_frames(self, indices: NDArray[np.intp]) -> None:
        def load_batch(batch: NDArray[np.intp]) -> None:
            values = self._run_decoder(partial(self._read, batch.tolist()))
            if values.dtype != self._values.dtype:
                raise UnreadableImageError(UNDECODABLE)
            self._values[batch] = values
            self._is_read[batch] = True

        if len(missing := np.unique(indices[~self._is_read[indices]])):
            batches = np.array_split(missing, math.ceil(len(missing) / _FRAMES_PER_TASK))
            with ThreadPoolExecutor(DECODER_COUNT) as pool:
                list(pool.map(load_batch, batches))

    def _run_decoder(self, read: Callable[[], Values]) -> Values:
        return run_isolated(read) if self._is_isolated else read()


def run_isolated[Result](read: Callable[[], Result]) -> Result:
    """Call `read` in a subprocess that runs one task at a time, so that a crash affects no other task."""
    decoder = _idle_decoders.get() or _create_decoder()
    try:
        for _ in range(2):  # The process may have exited for an unrelated cause.
            try:
                return decoder.submit(_read_with_timeout, read).result()
            except BrokenProcessPool:
                decoder = _create_decoder()
        raise UnreadableImageError(UNDECODABLE)
    finally:
        _idle_decoders.put(decoder)


def to_8_bits(pixels: NDArray[Any], bits: int) -> Pixels:
    """Scale by the bit depth in use. Normalising to the maximum value would hide a dark or blank image.

    Exports store 8-bit and 12-bit values in wider words without declaring it. A dark image also has low
    values, but few distinct levels; only one that would scale to all zeros is always treated as 8-bit.
    """
    if pixels.dtype.kind == "i" and pixels.min() < -(2 ** (bits - 4)):  # Ignore slightly negative noise.
        pixels = pixels.astype(np.int32) + 2 ** (bits - 1)
    if bits < 8:
        return np.clip(pixels * (255 / (2**bits - 1)) + 0.5, 0, 255).astype(np.uint8)
    if pixels.dtype == np.uint8:
        return pixels
    peak = int(pixels.max())
    depth = next((depth for depth in (8, 12) if peak < 2**depth), bits)
    sample = pixels.ravel()[:: 1 + pixels.size // 1_000_000]
    if depth < bits and (peak >> (bits - 8) == 0 or len(np.unique(sample)) > _MAX_DARK_LEVEL_COUNT):
        bits = depth
    return np.clip(pixels >> max(0, bits - 8), 0, 255).astype(np.uint8)


def _as_pixels(values: Values, dataset: Dataset) -> Pixels:
    with _translate_errors():
        interpretation = dataset.PhotometricInterpretation
        if interpretation == "PALETTE COLOR":
            values = _apply_palette(values, dataset)
            return to_8_bits(values, values.itemsize * 8)
        pixels = to_8_bits(values, _get_bit_depth(dataset))
        is_inverted = interpretation == "MONOCHROME1" or (
            interpretation == "MONOCHROME2" and dataset.get("PresentationLUTShape") == "INVERSE"
        )
        return 255 - pixels if is_inverted else pixels


def _apply_palette(indices: Values, dataset: Dataset) -> Values:
    colours = apply_color_lut(indices, dataset)[..., :3]
    # pydicom casts indices to the type of the table's entries, and reads plain tables as little-endian.
    is_big_endian = dataset.file_meta.TransferSyntaxUID == uid.ExplicitVRBigEndian
    is_byte_swapped = is_big_endian and "RedPaletteColorLookupTableData" in dataset
    if colours.itemsize == 1 and (is_byte_swapped or indices.max() > 255):
        raise colour.build_export_error("an 8-bit palette is big-endian or has 16-bit indices")
    return colours.byteswap() if is_byte_swapped else colours


def _get_bit_depth(dataset: Dataset) -> int:
    """Return BitsStored, extended up to HighBit for samples that are not aligned at bit 0."""
    high_bit = int(get_number(dataset, "HighBit") or 0)
    return max(dataset.BitsStored, high_bit + 1 if high_bit < dataset.BitsAllocated else 0)


def read_stored_values(path: Path) -> Values:
    with path.open("rb") as file, _translate_errors():
        dataset = read_through_pixel_data(file)
        syntax, options = _get_encoding(dataset)
        return _decode_frames(dataset.PixelData, syntax, options, list(range(options["number_of_frames"])))


def _find_frames(path: Path) -> tuple[int, str, PixelOptions]:
    """Return the file offset of the pixel data, the transfer syntax and the pixel options."""
    with path.open("rb") as file, _translate_errors():
        dataset = read_through_pixel_data(file, defer_size=65536)
        element: Any = dataset.get_item("PixelData", keep_deferred=True)
        return element.value_tell, *_get_encoding(dataset)


def _read_frames(path: Path, start: int, syntax: str, options: PixelOptions, indices: list[int]) -> Values:
    with path.open("rb") as file, _translate_errors():
        file.seek(start)
        return _decode_frames(file, syntax, options, indices)


def _decode_frames(data: bytes | BinaryIO, syntax: str, options: PixelOptions, indices: list[int]) -> Values:
    """Return the frames at `indices` at their stored bit depth, with colour converted to RGB."""
    if decode_frame := _FRAME_DECODERS[syntax]:
        layout: PixelOptions = {name: options.get(name) for name in ("number_of_frames", "extended_offsets")}
        decoded = (decode_frame(get_frame(data, index, **layout), options) for index in indices)
    else:
        interpretation = options["photometric_interpretation"]
        # pydicom upsamples only YBR_FULL_422, whose sample layout YBR_PARTIAL_422 shares.
        options = options | {"photometric_interpretation": interpretation.replace("PARTIAL", "FULL")}
        read_frame = partial(get_decoder(syntax).as_array, data, raw=True, **options)
        plugin = "pydicom" if syntax == uid.RLELossless else ""
        decoded = ((read_frame(index=index, decoding_plugin=plugin)[0], interpretation) for index in indices)
    frames = [colour.convert_to_rgb(samples, colour_space) for samples, colour_space in decoded]
    return np.stack(frames) if len(frames) > 1 else frames[0][np.newaxis]


def _get_encoding(dataset: Dataset) -> tuple[str, PixelOptions]:
    dataset.file_meta.setdefault("TransferSyntaxUID", uid.ImplicitVRLittleEndian)
    syntax = dataset.file_meta.TransferSyntaxUID
    colour.check_interpretation(dataset.PhotometricInterpretation, dataset.SamplesPerPixel)
    element: Any = dataset.get_item("PixelData", keep_deferred=True)
    options = as_pixel_options(
        dataset,
        allow_excess_frames=False,
        bits_stored=_get_bit_depth(dataset),
        pixel_keyword="PixelData",
        pixel_vr=element.VR,
        planar_configuration=dataset.get("PlanarConfiguration") or 0,
    )
    if syntax in uid.UncompressedTransferSyntaxes:
        _check_native_layout(element.length, options)
    return syntax, options


def _check_native_layout(byte_count: int, options: PixelOptions) -> None:
    """Check that uncompressed PixelData of `byte_count` bytes can have the layout in `options`."""
    factors = ("number_of_frames", "rows", "columns", "bits_allocated")
    plane_bytes = math.prod(options[name] for name in factors) / 8
    interpretation = options["photometric_interpretation"]
    is_subsampled = interpretation.endswith("_422")
    if byte_count < plane_bytes * (2 if is_subsampled else options["samples_per_pixel"]):
        raise UnreadableImageError(UNDECODABLE)
    if is_subsampled and (byte_count >= 3 * plane_bytes or options["planar_configuration"]):
        raise colour.build_colour_error(interpretation)


@contextmanager
def _translate_errors() -> Iterator[None]:
    try:
        yield
    except MemoryError, UnreadableImageError:
        raise
    except Exception as error:  # Each decoder raises other types.
        raise UnreadableImageError(UNDECODABLE) from error


def _create_decoder() -> ProcessPoolExecutor:
    decoder = ProcessPoolExecutor(1, SPAWN, _start_decoder)
    # A spawned process joins its children on exit, which would deadlock with an idle decoder.
    Finalize(None, decoder.shutdown, exitpriority=20)
    return decoder


def _start_decoder() -> None:
    init_helper_process()
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # A clean stop lets the worker finish its current job.
    # A corrupt codestream can make a decoder allocate far more than its frame size.
    _, hard_limit = resource.getrlimit(resource.RLIMIT_DATA)
    if hard_limit == resource.RLIM_INFINITY:
        resource.setrlimit(resource.RLIMIT_DATA, (_MAX_DECODER_BYTES, hard_limit))


def _read_with_timeout[Result](read: Callable[[], Result]) -> Result:
    signal.alarm(_DECODER_TIMEOUT_SECONDS)
    try:
        return read()
    except MemoryError:
        raise UnreadableImageError(UNDECODABLE) from None
    finally:
        signal.alarm(0)
