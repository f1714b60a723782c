"""Encoding for training, with each stage's result cached on disk for later folds and runs."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from ophtha_daemon.models.array_cache import ArrayCache, compute_digest
from ophtha_daemon.models.cases import ImageInput
from ophtha_daemon.models.findings import Modality
from ophtha_daemon.models.glaucoma.disc_crops import Square, build_disc_views
from ophtha_daemon.models.glaucoma.disc_decoder import DiscDecoders
from ophtha_daemon.models.glaucoma.encoding import encode_discs, encode_images
from ophtha_daemon.models.glaucoma.evidence import DISC, FUNDUS
from ophtha_daemon.models.glaucoma.network import Encoders
from ophtha_daemon.models.glaucoma.rules import PLURALS
from ophtha_daemon.models.glaucoma.views import BRANCH_MODALITIES, GRID, PreprocessedImage, preprocess_image
from ophtha_daemon.models.imaging.disc import find_disc
from ophtha_daemon.models.progress import map_in_threads
from ophtha_daemon.models.runtime.acceleration import select_accurate_backend
from ophtha_daemon.models.runtime.backbones import compute_weights_digest
from ophtha_daemon.models.tasks import Json, TrainingRun
from ophtha_daemon.models.training.loop import get_training_device

VIEWS = "glaucoma views"
_TYPICAL_VIEW_WIDTH = 0.3

Loader = Callable[[ImageInput], PreprocessedImage]
Encode = Callable[[Sequence[ImageInput]], Iterable[PreprocessedImage]]


class CachedEncoder:
    def __init__(self, encoders: Encoders, recipe: Json, run: TrainingRun) -> None:
        self._layout, self._recipe, self._run = encoders.layout, recipe, run
        self._branches = list(encoders.widths)
        self._networks = encoders.as_networks(str(get_training_device()))
        self._selected_modality: Modality | None = None
        content = ["glaucoma features", compute_weights_digest(encoders)]
        self._features = build_caches(content, self._branches, recipe, run)
        self._views = build_caches(VIEWS, self._branches, recipe, run)

    def encode_images(
        self, images: Sequence[ImageInput], decoders: DiscDecoders | None
    ) -> list[PreprocessedImage]:
        """Return what `Grader.encode_images` yields, without previews."""
        load_field = self.encode_fields(images)
        if decoders is None:
            return list(map(load_field, images))
        load_disc, cache = self.encode_discs(images, decoders), self._get_disc_cache(decoders)
        branch = decoders.build_branch()

        def measure_disc(image: ImageInput) -> np.ndarray:
            return branch.measure_disc(load_field(image), load_disc(image)).to_record()

        located = self._select_located(images)
        cache.compute_missing(
            "Outlining discs", located, lambda batch: list(map_in_threads(measure_disc, batch))
        )
        return [
            _load_image(cache, image) if cache.has_array(image) else load_field(image) for image in images
        ]

    def encode_fields(self, images: Sequence[ImageInput]) -> Loader:
        """Run the stage that needs no learned disc position: without a disc branch, the only stage."""
        for modality, cache in self._features.items():
            group = [image for image in images if image.modality is modality]
            self._fill_cache(f"Encoding {PLURALS[modality]}", cache, group, self._encode_fields)
        return self._load_field

    def encode_discs(self, images: Sequence[ImageInput], decoders: DiscDecoders) -> Loader:
        """Encode the discs that `decoders.locator` finds. `encode_fields` must have run on `images`."""

        def encode_batch(batch: Sequence[ImageInput]) -> Iterable[PreprocessedImage]:
            field_images = {image: self._load_field(image) for image in batch}
            return encode_discs(field_images, decoders.build_branch(), self._layout, self._networks)

        cache = self._get_disc_cache(decoders.locator)
        self._fill_cache("Encoding discs", cache, self._select_located(images), encode_batch)
        return lambda image: _load_image(cache, image)

    def compute_stage_digest(self, *networks: Any) -> str:
        """Identify the photographs' features after `networks`."""
        weights = list(map(compute_weights_digest, networks))
        return compute_digest([self._features[Modality.FUNDUS].directory.name, weights])

    def _get_disc_cache(self, network: Any) -> ArrayCache:
        return ArrayCache(self._run.cache, self.compute_stage_digest(network))

    def _select_located(self, images: Sequence[ImageInput]) -> list[ImageInput]:
        """Return the photographs in which a field of view was found."""
        cache, photographs = (
            self._features[Modality.FUNDUS],
            (i for i in images if i.modality is Modality.FUNDUS),
        )
        return [
            image
            for image in photographs
            if GRID in (cache.load_array(image, is_mapped=True).dtype.names or ())
        ]

    def _load_field(self, image: ImageInput) -> PreprocessedImage:
        return _load_image(self._features[image.modality], image)

    def _encode_fields(self, batch: Sequence[ImageInput]) -> Iterable[PreprocessedImage]:
        def get_views(image: ImageInput) -> PreprocessedImage:
            if self._views[image.modality].has_array(image):
                return _load_image(self._views[image.modality], image)
            return preprocess_image(image, self._recipe, self._branches)

        return encode_images(batch, get_views, self._layout, self._networks)

    def _encode_sample(self, batch: Sequence[ImageInput]) -> None:
        """Run every kind of view through the networks, with approximate discs as there may be no locator."""
        for image in list(self._encode_fields(batch)):
            if field := image.field_of_view:
                disc, size = find_disc(field), self._recipe[FUNDUS]["size"]
                view = build_disc_views(field, Square(disc.x, disc.y, _TYPICAL_VIEW_WIDTH), size)[0]
                list(self._networks.run_network(self._layout.get_encoder_name(FUNDUS), view))

    def _fill_cache(
        self, title: str, cache: ArrayCache, images: Sequence[ImageInput], encode: Encode
    ) -> None:
        if (missing := cache.list_missing(images)) and self._selected_modality is not missing[0].modality:
            select_accurate_backend(self._networks, self._encode_sample, images, self._run.cache)
            self._selected_modality = missing[0].modality
        cache.compute_missing(title, missing, lambda batch: [image.to_record() for image in encode(batch)])


def build_caches(
    content: object, branches: Sequence[str], recipe: Json, run: TrainingRun
) -> dict[Modality, ArrayCache]:
    """Return one cache per modality, so that a change to the OCT branch invalidates no photographs."""
    configs: dict[Modality, Json] = defaultdict(dict)
    for branch in branches:
        configs[BRANCH_MODALITIES[branch]][branch] = recipe[branch] if branch != DISC else {}
    return {modality: ArrayCache(run.cache, [content, group]) for modality, group in configs.items()}


def _load_image(cache: ArrayCache, image: ImageInput) -> PreprocessedImage:
    return PreprocessedImage.from_record(cache.load_array(image))
