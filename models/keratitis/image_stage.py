"""Training stage 1, on the whole network or on a frozen backbone's cached maps."""

import math
from collections.abc import Sequence
from dataclasses import asdict
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from ophtha_daemon.models.array_cache import ArrayCache
from ophtha_daemon.models.cases import ImageInput, Pixels
from ophtha_daemon.models.keratitis.augmentation import Augmentation
from ophtha_daemon.models.keratitis.frame_set import FrameSet
from ophtha_daemon.models.keratitis.image_network import FrameSummary, ImageNetwork
from ophtha_daemon.models.keratitis.targets import compute_label_loss
from ophtha_daemon.models.progress import map_in_threads
from ophtha_daemon.models.runtime.acceleration import select_accurate_backend
from ophtha_daemon.models.runtime.backbones import compute_weights_digest
from ophtha_daemon.models.runtime.network_specs import Network
from ophtha_daemon.models.runtime.networks import Networks
from ophtha_daemon.models.tasks import Json, TrainingRun
from ophtha_daemon.models.training.loop import Batch, Schedule, Stream, fit_network, get_training_device

_MAX_CACHED_VIEWS = 6000
"""Limits the total, so a large and therefore varied data set gets fewer augmented views per frame."""
_FRAMES_PER_CALL = 128
_MAPS = "maps"


class ImageStage:
    """Trains the whole network, with new augmentations in each epoch."""

    def __init__(self, network: ImageNetwork, config: Json, run: TrainingRun) -> None:
        self.network, self.config, self.run = network.to(get_training_device()), config, run
        self.trained_module: nn.Module = self.network
        self.augmentation = Augmentation.from_recipe(config)

    def train_network(self, training: FrameSet, validation: FrameSet) -> None:
        targets = training.targets

        def load_example(index: int, rng: np.random.Generator) -> tuple[Any, ...]:
            inputs = self._load_input(training, training.images[index], rng)
            return inputs, targets.truth[index], targets.uncertainty[index]

        def compute_loss(_network: nn.Module, batch: Batch, _epoch: int) -> Tensor:
            inputs, truth, uncertainty = batch
            logits = self.network.head(self._compute_maps(inputs)).logits
            return compute_label_loss(logits, truth, uncertainty).mean()

        def validate_network(_network: nn.Module) -> float:
            logits = self.summarise_frames(validation)[0][:, -1]
            return validation.targets.compute_validation_loss(logits, self.config["select_by_auc"])

        stream, schedule = Stream(len(training.images), load_example), Schedule.from_recipe(self.config)
        module, weights = self.trained_module, targets.balanced_weights
        fit_network("image", module, stream, compute_loss, schedule, self.run, validate_network, weights)

    @torch.no_grad()
    def summarise_frames(self, frames: FrameSet, *, is_augmented: bool = False) -> FrameSummary:
        """Run the network on one view of each of `frames`."""

        def load_input(index: int) -> NDArray[Any]:
            rng = np.random.default_rng([self.run.seed, index]) if is_augmented else None
            return self._load_input(frames, frames.images[index], rng)

        network = self.network.eval()
        inputs = map_in_threads(load_input, range(len(frames.images)), network.batch_size)
        parts = []
        while batch := list(islice(inputs, network.batch_size)):
            maps = self._compute_maps(network.to_device_batch(batch))
            parts.append(network.summarise_maps(maps).cpu().numpy())
        return network.split_rows(np.concatenate(parts))

    def _load_input(
        self, frames: FrameSet, image: ImageInput, rng: np.random.Generator | None = None
    ) -> NDArray[Any]:
        frame, count = frames.load_frame(image), self.augmentation.orientation_count
        return self.augmentation.augment_frame(frame, int(rng.integers(count)), rng) if rng else frame

    def _compute_maps(self, inputs: Tensor) -> list[Tensor]:
        return self.network.encode_frames(inputs)


class FrozenImageStage(ImageStage):
    """Trains only the head, on feature maps that are cached per view across runs.

    The head trains on augmented views, if any. Stage 2 uses the unaugmented view, which is less overfitted.
    """

    def train_network(self, training: FrameSet, validation: FrameSet) -> None:
        views = min(self.config["cached_views"], _MAX_CACHED_VIEWS // len(training.images))
        settings = {key: self.config[key] for key in ("size", "level_light", "stages")}
        digest = compute_weights_digest(self.network.backbone)
        description = ["confocal maps", digest, settings | asdict(self.augmentation), self.network.map_shapes]
        self.caches = [ArrayCache(self.run.cache, [description, view]) for view in range(views + 1)]
        shape = (self.network.size, self.network.size)
        networks = Networks(
            {_MAPS: Network.from_module(_FeatureMaps(self.network), shape)}, str(self.network.device)
        )
        uncached = [image for cache in self.caches for image in cache.list_missing(training.images)]
        encode = partial(self._encode_view, networks)
        # Calibration uses the unaugmented view, so the backend must be accurate on that one.
        select_accurate_backend(networks, partial(encode, training, 0), uncached, self.run.cache)
        for frames, view in [(validation, 0), *((training, view) for view in range(views + 1))]:
            name = "validation frames" if frames is validation else f"view {view + 1}/{views + 1}"
            compute = partial(encode, frames, view)
            self.caches[view].compute_missing(f"Encoding {name}", frames.images, compute, _FRAMES_PER_CALL)
        self.trained_module = self.network.head
        super().train_network(training, validation)

    def _load_input(
        self, frames: FrameSet, image: ImageInput, rng: np.random.Generator | None = None
    ) -> NDArray[Any]:
        unaugmented, *augmented = self.caches
        cache = augmented[rng.integers(len(augmented))] if rng and augmented else unaugmented
        return cache.load_array(image)

    def _compute_maps(self, inputs: Tensor) -> list[Tensor]:
        shapes = self.network.map_shapes
        parts = inputs.split([math.prod(shape) for shape in shapes], dim=1)
        return [part.float().view(-1, *shape) for part, shape in zip(parts, shapes, strict=True)]

    def _encode_view(
        self, networks: Networks, frames: FrameSet, view: int, images: Sequence[ImageInput]
    ) -> NDArray[np.float16]:
        def load_view(image: ImageInput) -> Pixels:
            frame, rng = frames.load_frame(image), np.random.default_rng([view, *image.digest.encode()])
            orientation = view % self.augmentation.orientation_count
            return self.augmentation.augment_frame(frame, orientation, rng) if view else frame

        rows, limit = list(networks.run_network(_MAPS, map(load_view, images))), np.finfo(np.float16).max
        return np.clip(rows, -limit, limit).astype(np.float16)


class _FeatureMaps(nn.Module):
    """Maps each frame to one row that holds all of the backbone's feature maps."""

    def __init__(self, network: ImageNetwork) -> None:
        super().__init__()
        self.network = network

    def forward(self, frames: Tensor) -> Tensor:
        return torch.cat([grid.flatten(1) for grid in self.network.encode_frames(frames)], dim=1)
