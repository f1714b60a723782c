"""The encoding stage. Threads preprocess images while the networks encode the completed ones."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from itertools import islice

import numpy as np
from numpy.typing import NDArray

from ophtha_daemon.models.cases import ImageInput, Pixels
from ophtha_daemon.models.glaucoma.disc_branch import DiscBranch
from ophtha_daemon.models.glaucoma.disc_crops import GRID_SIZE
from ophtha_daemon.models.glaucoma.evidence import FUNDUS
from ophtha_daemon.models.glaucoma.layout import EncoderLayout
from ophtha_daemon.models.glaucoma.views import BRANCH_MODALITIES, GRID, PROFILE, PreprocessedImage
from ophtha_daemon.models.imaging.field_of_view import find_field_of_view
from ophtha_daemon.models.runtime.networks import Networks
from ophtha_daemon.models.runtime.threads import get_inference_thread_count

BATCH_SIZE = 8

ViewRequest = tuple[Future[PreprocessedImage], str]
"""A pending preprocessed image, and the branch whose views are to be encoded."""


def encode_images(
    images: Sequence[ImageInput],
    preprocess: Callable[[ImageInput], PreprocessedImage],
    layout: EncoderLayout,
    networks: Networks,
    exact_branch: str | None = None,
) -> Iterator[PreprocessedImage]:
    """Yield each preprocessed image with its views replaced by features of shape copies x width.

    The views of `exact_branch` are never encoded in int8 or bfloat16.
    """
    thread_count = get_inference_thread_count()
    with ThreadPoolExecutor(thread_count) as preprocess_pool, ThreadPoolExecutor() as encoder_pool:
        for start in range(0, len(images), BATCH_SIZE):
            futures, requests = [], defaultdict(list)
            for image in images[start : start + BATCH_SIZE]:
                futures.append(preprocess_pool.submit(preprocess, image))
                for branch in layout.branches:
                    if BRANCH_MODALITIES[branch] is image.modality:
                        requests[layout.get_encoder_name(branch), branch == exact_branch].append(
                            (futures[-1], branch)
                        )
            results = encoder_pool.map(partial(_run_encoder, layout, networks), requests, requests.values())
            features = {key: array for result in results for key, array in result.items()}
            for future in futures:
                image_views = future.result()
                arrays = {key: array for key, array in image_views.arrays.items() if key != PROFILE}
                arrays |= {key: array for (owner, key), array in features.items() if owner is future}
                yield replace(image_views, arrays=arrays)


def encode_discs(
    field_images: Mapping[ImageInput, PreprocessedImage],
    branch: DiscBranch,
    layout: EncoderLayout,
    networks: Networks,
) -> Iterator[PreprocessedImage]:
    """Yield the encoded disc of each photograph in `field_images`, which maps it to its encoded field."""

    def preprocess_disc(image: ImageInput) -> PreprocessedImage:
        field = field_images[image].field_of_view or find_field_of_view(image.load())
        assert field
        return branch.preprocess_disc(field_images[image], field, layout.recipe[FUNDUS]["size"])

    return encode_images(list(field_images), preprocess_disc, layout, networks)


def _run_encoder(
    layout: EncoderLayout, networks: Networks, key: tuple[str, bool], requests: Sequence[ViewRequest]
) -> dict[ViewRequest, NDArray[np.floating]]:
    name, is_exact = key
    shape = layout.shapes[name]

    def iter_views() -> Iterator[Pixels]:
        for future, branch in requests:
            for copy in future.result().arrays.get(branch, ()):
                for view in copy:  # A shared encoder takes a grey view as RGB.
                    yield view if view.shape == shape else view.repeat(3, axis=0)

    rows = iter(list(networks.run_network(name, map(np.ascontiguousarray, iter_views()), is_exact=is_exact)))
    features: dict[ViewRequest, NDArray[np.floating]] = {}
    for future, branch in requests:
        if branch in (arrays := future.result().arrays):
            copies, count = arrays[branch].shape[:2]
            pooled, grids = layout.split_rows(branch, np.array(list(islice(rows, copies * count))))
            pooled = pooled.reshape(copies, -1)
            if branch == FUNDUS and layout.grid_width:
                features[future, GRID] = grids.reshape(copies, GRID_SIZE, GRID_SIZE, -1).astype(np.float16)
            if branch == FUNDUS and PROFILE in arrays:
                pooled = np.hstack([pooled, np.tile(arrays[PROFILE], (copies, 1))])
            features[future, branch] = pooled
    return features
