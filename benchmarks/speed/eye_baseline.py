"""The baseline glaucoma pipeline on decoded arrays: scikit-image's resize and Frangi filter, and eager torch.

It uses the model's weights and input sizes, and reads only the required B-scans. It reuses Ophtha's disc
detection, disc views, outlines and layer segmentation, skips the quality checks, and imports no Ophtha
module outside models/.
"""

import numpy as np
import torch
from skimage import filters, transform

from ophtha_daemon.models.cases import Pixels
from ophtha_daemon.models.glaucoma import polar_profile
from ophtha_daemon.models.glaucoma.disc_crops import (
    FULL_FIELD,
    GRID_SIZE,
    Square,
    build_disc_views,
    make_thumbnails,
)
from ophtha_daemon.models.glaucoma.evidence import DISC, FUNDUS, OCT, VESSELS
from ophtha_daemon.models.glaucoma.grader import Grader
from ophtha_daemon.models.glaucoma.layout import SHARED
from ophtha_daemon.models.glaucoma.network import Encoders
from ophtha_daemon.models.glaucoma.views import (
    BOUNDS,
    GRID,
    PROFILE,
    REFERENCE_COLOUR,
    THUMBNAILS,
    PreprocessedImage,
)
from ophtha_daemon.models.imaging.disc import Disc, find_disc
from ophtha_daemon.models.imaging.field_of_view import WORKING_SIZE, FieldOfView, crop_square
from ophtha_daemon.models.imaging.oct import (
    COLUMNS,
    ROWS,
    build_brightness_table,
    compute_row_depths,
    find_layers,
    sample_slices,
)
from ophtha_daemon.models.imaging.vessels import GAMMA, SIGMAS, compute_local_mean
from ophtha_daemon.models.runtime.torch_runner import run_module
from ophtha_daemon.models.tasks import Json

Views = dict[str, np.ndarray]


@torch.no_grad()
def compute_probabilities(model: Grader, photographs: list[Pixels], volume: Pixels | None) -> np.ndarray:
    """Return the grade probabilities of one eye, computed on the model's device (autocast on a GPU)."""
    encoders, heads = model.modules.encoders.to(model.networks.device), model.modules.heads
    branches = [VESSELS] if model.disc_branch else list(heads)
    prepared, features = [], {}
    for photograph in photographs:
        field = _crop_field(photograph, model.recipe)
        prepared.append(
            _build_field_views(field, model.recipe, branches, None if model.disc_branch else find_disc(field))
        )
        if model.disc_branch:
            arrays = _measure_disc(model, field).arrays
            for branch in (FUNDUS, DISC):
                features.setdefault(branch, []).append(torch.from_numpy(arrays[branch].mean(0)))
    if volume is not None:
        prepared.append({OCT: build_volume_views(volume, model.recipe[OCT])})
    for branch in heads:
        if branch_views := [views for views in prepared if branch in views]:
            features[branch] = list(extract_features(encoders, branch, branch_views))
    evidence = {b: heads[b](torch.stack(rows))[0].mean(0).double().numpy() for b, rows in features.items()}
    return model.calibration.compute_probabilities(evidence)


def _measure_disc(model: Grader, field: FieldOfView) -> PreprocessedImage:
    encoders, size = model.modules.encoders, model.recipe[FUNDUS]["size"]
    encoder, branch = encoders.build_exportable(SHARED), model.modules.disc.build_branch()

    def encode_views(views: Pixels, square: Square) -> PreprocessedImage:
        pooled, grids = encoders.layout.split_rows(FUNDUS, run_module(encoder, views[:, 0]))
        grids = grids.reshape(len(views), GRID_SIZE, GRID_SIZE, -1)
        arrays = {FUNDUS: pooled, GRID: grids, THUMBNAILS: make_thumbnails(views)}
        return PreprocessedImage(arrays | {BOUNDS: square.to_source(field)})

    field_image = encode_views(
        np.moveaxis(_resize_image(field.pixels, size, size), -1, 0)[None, None], FULL_FIELD
    )
    square, _ = branch.locate_disc(field_image)
    return branch.measure_disc(field_image, encode_views(build_disc_views(field, square, size), square))


@torch.inference_mode()
def extract_features(encoders: Encoders, branch: str, images: list[Views]) -> torch.Tensor:
    encoder = encoders.get_encoder(branch)
    batch = torch.from_numpy(np.stack([views[branch] for views in images])).to(encoder.mean.device)
    with torch.autocast("cuda", enabled=batch.is_cuda):
        features = encoder(batch, branch == OCT).float().mean(1).cpu()
    if branch == FUNDUS and PROFILE in images[0]:
        return torch.hstack([features, torch.from_numpy(np.stack([views[PROFILE] for views in images]))])
    return features


def build_photograph_views(photograph: Pixels, recipe: Json, branches: list[str]) -> Views:
    field = _crop_field(photograph, recipe)
    return _build_field_views(field, recipe, branches, find_disc(field))


def _build_field_views(field: FieldOfView, recipe: Json, branches: list[str], disc: Disc | None) -> Views:
    """`disc` is None for a model with a disc branch, which takes only the vessel map from here."""
    table = recipe[FUNDUS]
    size = table["size"]
    as_right_eye = np.s_[:, :: -1 if disc and disc.x < 0.5 else 1]

    def crop_around(image: np.ndarray, x: float, y: float, width: float, size: int) -> Pixels:
        side_length = round(width * len(image))
        left, top = (round(centre * len(image) - side_length / 2) for centre in (x, y))
        return _resize_image(crop_square(image, left, top, side_length), size, size)[as_right_eye]

    views = {}
    if FUNDUS in branches:
        squares = [(0.5, 0.5, table["centre"]), *((disc.x, disc.y, width) for width in table["disc_widths"])]
        copies = [np.stack([crop_around(field.pixels, *region, size) for region in squares])]
        if table["twin"]:
            gain = REFERENCE_COLOUR / (field.pixels[field.mask].mean(axis=0) + 4)
            copies.append(np.clip(copies[0][:, :, ::-1] * gain, 0, 255).astype(np.uint8))
        views[FUNDUS] = np.ascontiguousarray(np.moveaxis(np.stack(copies), -1, 2))
    if VESSELS in branches:
        vessels = crop_around(
            _compute_vessel_map(field), 0.5, 0.5, recipe[VESSELS]["centre"], recipe[VESSELS]["size"]
        )
        views[VESSELS] = vessels[None, None, None].copy()
    if disc and table["profile"]:
        views[PROFILE] = polar_profile.compute_disc_profile(
            crop_around(field.pixels, disc.x, disc.y, 1 / 3, polar_profile.VIEW_SIZE)
        )
    return views


def build_volume_views(volume: Pixels, table: Json) -> Pixels:
    size, shape = table["size"], (table["views"], table["channels"], table["averaged"])
    scans = sample_slices(volume, int(np.prod(shape)))
    layers = find_layers(np.stack([_resize_image(scan, ROWS, COLUMNS) for scan in scans]))
    depths, flat = compute_row_depths(layers, size), []
    height = min(scans.shape[1], round(size / np.ptp(depths)))
    for scan, base in zip(scans, layers.base, strict=True):
        down = (transform.resize(base, (size,), mode="edge") + depths) * height - 0.5
        coordinates = np.stack(np.broadcast_arrays(down, np.arange(size, dtype=np.float32)))
        level = transform.warp(
            _resize_image(scan, height, size), coordinates, order=1, mode="edge", preserve_range=True
        )
        flat.append(level.round().astype(np.uint8))
    slabs = build_brightness_table(np.mean(flat, axis=(0, 2)))[np.stack(flat)]
    views = slabs.reshape(*shape, size, size).mean(axis=2, dtype=np.float32).astype(np.uint8)
    return np.stack([views, views[..., ::-1]]) if table["twin"] else views[None]


def _crop_field(photograph: Pixels, recipe: Json) -> FieldOfView:
    size = max(WORKING_SIZE, round(recipe[FUNDUS]["size"] / recipe[FUNDUS]["centre"]))
    foreground_mask = photograph[..., 0] > 20
    rows, columns = (np.flatnonzero(foreground_mask.any(axis=axis)) for axis in (1, 0))
    side_length = max(len(rows), len(columns))
    left, top = (int(indices[0] + indices[-1] + 1 - side_length) // 2 for indices in (columns, rows))
    offsets = (np.arange(size) + 0.5) / size - 0.5
    mask = np.hypot(offsets[:, None], offsets) < 0.495
    pixels = _resize_image(crop_square(photograph, left, top, side_length), size, size) * mask[..., None]
    return FieldOfView(pixels, mask, side_length, (left, top))


def _compute_vessel_map(field: FieldOfView) -> Pixels:
    green = _resize_image(field.pixels[..., 1], 512, 512).astype(np.float32)
    offsets = (np.arange(512) + 0.5) / 512 - 0.5
    from_rim = 0.495 - np.hypot(offsets[:, None], offsets)
    relative = np.where(
        from_rim > 0.01, green / (compute_local_mean(green, from_rim > 0.01, 512 / 24) + 4), 1
    )
    return (filters.frangi(relative, SIGMAS, gamma=GAMMA) * (from_rim > 0.025) * 255).astype(np.uint8)


def _resize_image(image: Pixels, rows: int, columns: int) -> Pixels:
    return transform.resize(image, (rows, columns), preserve_range=True).round().astype(np.uint8)
