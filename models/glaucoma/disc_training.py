"""Training the disc branch's locator and segmenter on graders' masks."""

import math
import zlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from ophtha_daemon.models.array_cache import compute_digest
from ophtha_daemon.models.cases import Case, ImageInput
from ophtha_daemon.models.findings import Modality
from ophtha_daemon.models.glaucoma.cached_encoding import CachedEncoder
from ophtha_daemon.models.glaucoma.disc_crops import MAP_SIZE, sample_square
from ophtha_daemon.models.glaucoma.disc_decoder import DiscDecoders, MaskDecoder
from ophtha_daemon.models.glaucoma.disc_geometry import measure_shape
from ophtha_daemon.models.glaucoma.measurement_fitting import VcdrSample, fit_measurement_thresholds
from ophtha_daemon.models.glaucoma.measurement_metrics import get_reference_vcdr
from ophtha_daemon.models.glaucoma.measurements import UNFITTED_THRESHOLDS
from ophtha_daemon.models.glaucoma.views import BOUNDS, GRID, OUTLINES, THUMBNAILS, PreprocessedImage
from ophtha_daemon.models.progress import map_in_threads
from ophtha_daemon.models.tasks import Json, TrainingRun
from ophtha_daemon.models.training.loop import Batch, Schedule, fit_network

MIN_MASK_COUNT = 20
_MAX_MASK_COUNT = 3000
"""The grids of all training masks are in memory, at up to 1 MB each."""
_HELD_OUT_INTERVAL = 8
_BATCH_SIZE, _RATE = 12, 0.006
_OFFSET_GAIN = 4


@dataclass(frozen=True)
class MaskedImage:
    case: Case
    image: ImageInput

    @property
    def is_held_out(self) -> bool:
        """Whether the segmenter does not train on it, so that it can calibrate the vCDR's interval."""
        return zlib.crc32(self.case.patient.encode()) % _HELD_OUT_INTERVAL == 0


def list_masked_images(cases: Iterable[Case]) -> list[MaskedImage]:
    """Return the photographs that have masks, in an order that is independent of the split."""
    masked = [MaskedImage(case, image) for case in cases for image in case.images if image.load_mask]
    return sorted(masked, key=lambda item: item.image.digest)[:_MAX_MASK_COUNT]


def train_disc_decoders(
    encoder: CachedEncoder, channel_count: int, masked: Sequence[MaskedImage], config: Json, run: TrainingRun
) -> DiscDecoders:
    """Train the locator, then the segmenter on the views that the locator finds."""
    decoders, images = DiscDecoders(channel_count), [item.image for item in masked]
    load_field, steps = encoder.encode_fields(images), config["steps"]
    masked = [item for item in masked if GRID in load_field(item.image).arrays]
    digest = encoder.compute_stage_digest()
    _train_decoder("disc-locator", decoders.locator, masked, load_field, digest, math.ceil(steps / 3), run)
    load_disc, digest = encoder.encode_discs(images, decoders), encoder.compute_stage_digest(decoders.locator)
    training = [item for item in masked if not item.is_held_out] or masked
    _train_decoder("disc-segmenter", decoders.segmenter, training, load_disc, digest, steps, run)
    return decoders


def fit_vcdr_thresholds(
    cases: Sequence[Case],
    masked: Sequence[MaskedImage],
    encode: Callable[[Sequence[ImageInput]], list[PreprocessedImage]],
) -> dict[str, float]:
    """Fit the vCDR's offset, interval and repeatability on photographs that did not train the segmenter."""
    trained = {item.case.patient_key for item in masked if not item.is_held_out}
    pairs = [
        (case, image)
        for case in cases
        for image in case.images
        if image.modality is Modality.FUNDUS and case.patient_key not in trained
    ]
    samples = [
        VcdrSample(
            case,
            image,
            measure_shape(*encoded.arrays[OUTLINES]).vcdr,
            get_reference_vcdr(image, image.load_mask() if image.load_mask else None),
        )
        for (case, image), encoded in zip(pairs, encode([image for _, image in pairs]), strict=True)
        if OUTLINES in encoded.arrays and not encoded.rejection_reason
    ]
    return UNFITTED_THRESHOLDS | fit_measurement_thresholds(samples)


def _train_decoder(
    stage: str,
    decoder: MaskDecoder,
    masked: Sequence[MaskedImage],
    load_encoded: Callable[[ImageInput], PreprocessedImage],
    inputs_digest: str,
    step_count: int,
    run: TrainingRun,
) -> None:
    """Train `decoder` in place. `inputs_digest` identifies the encoding of the views.

    The result is cached, so that folds with the same masks share their decoder and its disc views.
    """
    sources = {source: index for index, source in enumerate(dict.fromkeys(m.case.source for m in masked))}
    key = [(sources[item.case.source], item.image.digest, item.image.mask_digest) for item in masked]
    directory = run.cache / "decoders" / compute_digest([stage, inputs_digest, step_count, run.seed, key])
    directory.mkdir(mode=0o700, parents=True, exist_ok=True)

    def load_example(item: MaskedImage) -> tuple[Tensor, ...]:
        arrays = load_encoded(item.image).arrays
        targets = _build_targets(item.image, arrays[BOUNDS])
        copies = np.stack([targets, targets[..., ::-1]])[: len(arrays[GRID])]
        source_indices = np.full(len(copies), sources[item.case.source])
        return tuple(map(torch.tensor, (arrays[GRID], arrays[THUMBNAILS], copies, source_indices)))

    data = [torch.cat(column) for column in zip(*map_in_threads(load_example, masked), strict=True)]
    torch.default_generator.manual_seed(run.seed)
    decoder.load_state_dict(MaskDecoder(len(decoder.mean)).state_dict())
    decoder.fit_scale(data[0][:: 1 + len(data[0]) // 128])
    # Graders draw cups of different sizes. An offset per source absorbs that, and is then discarded.
    offsets = nn.Embedding(len(sources), 2, _weight=torch.zeros(len(sources), 2))
    network = nn.ModuleDict({"decoder": decoder, "offsets": offsets})
    epochs = math.ceil(step_count * _BATCH_SIZE / len(data[0]))
    schedule = Schedule(
        _RATE, _BATCH_SIZE, epochs, weight_decay=0.1, final_rate=0.0, warmup_epochs=epochs // 4
    )
    weights = np.bincount(data[3].numpy())[data[3].numpy()] ** -0.5
    fit_network(
        stage, network, data, _compute_loss, schedule, replace(run, checkpoints=directory), None, weights
    )


def _build_targets(image: ImageInput, bounds: np.ndarray) -> np.ndarray:
    """Return the disc's and the cup's coverage of each cell, from 0 to 255."""
    assert image.load_mask
    mask = image.load_mask()
    return np.stack([sample_square((mask > level) * np.uint8(255), bounds, MAP_SIZE) for level in (0, 1)])


def _compute_loss(network: Any, batch: Batch, epoch: int) -> Tensor:
    grids, thumbnails, targets, source_indices = batch
    offsets = network["offsets"](source_indices) - network["offsets"].weight.mean(0)
    logits = network["decoder"](grids, thumbnails) + _OFFSET_GAIN * offsets[..., None, None]
    probabilities, targets = logits.sigmoid(), targets / 255
    cross_entropy = functional.binary_cross_entropy_with_logits(logits, targets, reduction="none").mean(
        (2, 3)
    )
    dice = 2 * (probabilities * targets).sum((2, 3)) / (probabilities + targets).sum((2, 3)).clamp(min=1e-6)
    is_drawn = targets.amax((2, 3)) > 0  # A mask without a cup says nothing about the cup.
    return ((3 * cross_entropy + 1 - dice) * is_drawn).mean()
