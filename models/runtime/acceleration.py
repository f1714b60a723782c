"""Backend selection for networks that have no verified bundle yet, as in training and cross-validation."""

import random
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file, save

from ophtha_daemon.models.array_cache import compute_digest
from ophtha_daemon.models.backends import InferenceBackend, format_backend_error
from ophtha_daemon.models.bundle import Arrays
from ophtha_daemon.models.cases import ImageInput
from ophtha_daemon.models.files import open_atomic
from ophtha_daemon.models.progress import print_progress
from ophtha_daemon.models.runtime.device import list_compiled_backends
from ophtha_daemon.models.runtime.networks import Networks, Row

MIN_IMAGE_COUNT = 16
"""With fewer images, conversion takes longer than it saves."""
MIN_COSINE = 0.998
"""Between a backend's output and the float32 output, for every checked item."""

_CALIBRATION_IMAGE_COUNT = 12
_CHECK_IMAGE_COUNT = 4


def select_accurate_backend(
    networks: Networks,
    extract_features: Callable[[Sequence[ImageInput]], object],
    images: Sequence[ImageInput],
    cache_directory: Path,
) -> None:
    """Switch `networks` to the fastest backend whose outputs match float32 on a sample of `images`.

    `extract_features` must pass its argument through `networks`. The int8 ranges come from another sample.
    They are stored under `cache_directory` with the conversions, so later folds and runs reuse both.
    """
    networks.reset_to_eager()
    if len(images) < MIN_IMAGE_COUNT or not networks.are_worth_converting:
        return
    sample = random.Random(0).sample(images, _CHECK_IMAGE_COUNT + _CALIBRATION_IMAGE_COUNT)
    with networks.record_outputs() as recorders:
        extract_features(sample[:_CHECK_IMAGE_COUNT])
    if not (expected_rows := [row for recorder in recorders.values() for row in recorder.rows]):
        return
    directory = cache_directory / "backends"
    modalities = sorted({image.modality for image in images})
    ranges_path = directory / f"{compute_digest([networks.compute_fingerprint(), modalities])}.safetensors"

    def get_ranges() -> Arrays:
        if not ranges_path.exists():
            with networks.record_ranges() as ranges:
                extract_features(sample[_CHECK_IMAGE_COUNT:])
            with open_atomic(ranges_path) as file:
                file.write(save(ranges))
        return load_file(ranges_path)

    for backend in list_compiled_backends(networks.device):
        try:
            arrays = get_ranges() if backend is InferenceBackend.OPENVINO_INT8 else {}
            networks.set_backend(backend, arrays, directory)
            rows = [row for name in recorders for row in networks.run_network(name, recorders[name].items)]
            cosine = np.min(list(map(_compute_cosine, expected_rows, rows)))
        except Exception as error:  # Not every backbone converts, and float32 can always extract features.
            print_progress(f"Not using {backend}: {format_backend_error(error)}")
            continue
        if cosine >= MIN_COSINE:
            print_progress(f"Extracting features as {backend} (cosine to float32: {cosine:.4f})")
            return
        print_progress(f"Not using {backend}: its cosine to float32 is {cosine:.4f}, below {MIN_COSINE}")
    networks.reset_to_eager()


def _compute_cosine(first: Row, second: Row) -> float:
    return float(first @ second / (np.linalg.norm(first) * np.linalg.norm(second)))
