"""Saliency maps for the fundus branch.

The head gives each view's contribution to the log-odds of disease, relative to the mean training eye. A
class-activation map (gradient times activation) then localises that contribution within the view.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Protocol

import cv2
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ophtha_daemon.models.cases import ImageInput
from ophtha_daemon.models.findings import Modality
from ophtha_daemon.models.glaucoma.calibration import Calibration
from ophtha_daemon.models.glaucoma.disc_branch import DiscBranch
from ophtha_daemon.models.glaucoma.disc_crops import FULL_FIELD, Square, build_disc_views
from ophtha_daemon.models.glaucoma.evidence import FUNDUS
from ophtha_daemon.models.glaucoma.heads import Compressor, Head
from ophtha_daemon.models.glaucoma.network import Encoder, GraderModules
from ophtha_daemon.models.glaucoma.views import BOUNDS, PROFILE, PreprocessedImage, build_field_view
from ophtha_daemon.models.imaging.disc import Disc
from ophtha_daemon.models.imaging.field_of_view import FieldOfView
from ophtha_daemon.models.tasks import Json

Plane = NDArray[np.float32]

_SIZE = 256
_DISC_SIGMA = 0.045
"""The polar profile's contribution is a Gaussian on the disc. Its sigma, as a fraction of the field."""
_FADE_IN_RANGE = (0.5, 0.8)
"""The probabilities of glaucoma between which the map's gain rises from 0 to 1."""


class SaliencyModel(Protocol):
    """The members of `Grader` that a saliency map needs."""

    recipe: Json
    calibration: Calibration
    disc_branch: DiscBranch | None

    @property
    def modules(self) -> GraderModules: ...

    def encode_images(self, images: Sequence[ImageInput]) -> Iterator[PreprocessedImage]: ...

    def preprocess_image(self, image: ImageInput) -> PreprocessedImage: ...


def compute_saliency(grader: SaliencyModel, image: ImageInput) -> Plane | None:
    """Return a map from 0 to 1 over the photograph, or None if the fundus branch cannot use `image`.

    Every map has a maximum, so the map is zero unless this photograph's risk exceeds 0.5.
    """
    if image.modality is not Modality.FUNDUS:
        return None
    (encoded,) = grader.encode_images([image]) if grader.disc_branch else (grader.preprocess_image(image),)
    if encoded.rejection_reason or FUNDUS not in encoded.arrays:
        return None
    assert isinstance(encoded.preview, tuple)
    (field, disc), config, arrays = encoded.preview, grader.recipe[FUNDUS], encoded.arrays
    squares = [
        Square(0.5, 0.5, config["centre"]),
        *(Square(disc.x, disc.y, w) for w in config["disc_widths"]),
    ]
    if grader.disc_branch:
        squares = [FULL_FIELD, Square(disc.x, disc.y, float(arrays[BOUNDS][2]) / field.diameter)]
        field_view = build_field_view(field, config["size"])
        disc_views = build_disc_views(field, squares[1], config["size"])
        arrays = {FUNDUS: np.concatenate([field_view.repeat(2, axis=0), disc_views], axis=1)}
    evidence, contributions, maps = _compute_attributions(grader, arrays)
    if disc.x < 0.5 and not grader.disc_branch:  # The views of a left eye were mirrored.
        maps = maps[..., ::-1]
    risk = 1 - grader.calibration.compute_probabilities({FUNDUS: evidence})[0]
    heat = _map_to_field(contributions, maps, disc, squares) * field.resize_to(_SIZE).mask
    heat *= np.interp(risk, _FADE_IN_RANGE, (0, 1)) / max(heat.max(), 1e-12)
    return _map_to_photograph(heat, field, image.load().shape[:2])


@torch.enable_grad()
def _compute_attributions(
    grader: SaliencyModel, arrays: dict[str, NDArray[Any]]
) -> tuple[NDArray[np.float64], Plane, Plane]:
    """Return the evidence, the contributions of the views and the profile, and a map per view."""
    encoder, head = grader.modules.encoders.get_encoder(FUNDUS), grader.modules.heads[FUNDUS]
    assert isinstance(head, Head)
    views = torch.from_numpy(arrays[FUNDUS])
    with _record_last_layer(encoder) as outputs:
        features = encoder(views.to(encoder.mean.device)).mean(0).cpu()
    if PROFILE in arrays:
        features = torch.cat([features, torch.from_numpy(arrays[PROFILE])])
    evidence = head(features[None]).flatten()
    log_odds = (evidence[1:].sum() + 1e-20).log() - (evidence[0] + 1e-20).log()
    slope, gradient = torch.autograd.grad(log_odds, [features, outputs[0]])

    count = views.shape[1]
    if isinstance(head.compressor, Compressor):
        added = slope * (features.detach() - head.compressor.mean)
    else:  # A fine-tuned model stores no mean, so all positive contributions count.
        added = (slope * features.detach()).relu()
    parts = added.tensor_split([encoder.width * (n + 1) for n in range(count)])
    contributions = torch.stack([part.sum() for part in parts]).relu()
    cells, weights = (_as_grid(tensor.detach().cpu(), encoder) for tensor in (outputs[0], gradient))
    maps = (weights * (cells - cells.mean((2, 3), keepdim=True))).sum(1).unflatten(0, (-1, count))
    first = int(grader.disc_branch is not None)  # The second copy is mirrored, except a disc model's field.
    maps[1:, first:] = maps[1:, first:].flip(-1)
    return evidence.detach().double().numpy(), contributions.numpy(), maps.mean(0).numpy()


@contextmanager
def _record_last_layer(encoder: Encoder) -> Iterator[list[Tensor]]:
    """Record the last layer's activations. In earlier transformer layers, gradients localise wrongly."""
    outputs: list[Tensor] = []

    def record_output(_: Any, __: Any, output: Tensor) -> Tensor:
        outputs.append(output.detach().requires_grad_())
        return outputs[-1].clone()  # The next layer may modify its input in place.

    module = encoder.backbone.get_submodule(encoder.backbone.feature_info[-1]["module"])
    with module.register_forward_hook(record_output):
        yield outputs


def _as_grid(values: Tensor, encoder: Encoder) -> Tensor:
    """Convert the backbone's layout to images x channels x rows x columns."""
    if values.ndim == 3:
        patches = values[:, getattr(encoder.backbone, "num_prefix_tokens", 0) :]
        return patches.mT.unflatten(2, (round(patches.shape[1] ** 0.5), -1))
    return values.movedim(3, 1) if getattr(encoder.backbone, "output_fmt", "") == "NHWC" else values


def _map_to_field(contributions: Plane, maps: Plane, disc: Disc, squares: list[Square]) -> Plane:
    """Distribute each contribution over the square that its view covers."""
    layers = []
    for view_map, square in zip(maps, squares, strict=True):
        view_map = np.maximum(cv2.GaussianBlur(np.ascontiguousarray(view_map), (0, 0), len(view_map) / 16), 0)
        # Upsampling first keeps a cell from extending beyond the square.
        view_map = cv2.resize(view_map, (_SIZE, _SIZE), interpolation=cv2.INTER_CUBIC)
        left, top = ((centre - square.width / 2) * _SIZE for centre in (square.x, square.y))
        layers.append(_draw_square(view_map, left, top, square.width * _SIZE, (_SIZE, _SIZE)))
    down, across = (np.ogrid[:_SIZE, :_SIZE][axis] / _SIZE - at for axis, at in enumerate((disc.y, disc.x)))
    layers.append(np.exp(-(down**2 + across**2) / (2 * _DISC_SIGMA**2)).astype(np.float32))
    pairs = zip(contributions, layers, strict=True)
    return np.sum([weight * layer / max(layer.sum(), 1e-30) for weight, layer in pairs], axis=0)


def _map_to_photograph(heat: Plane, field: FieldOfView, shape: tuple[int, ...]) -> Plane:
    scale = _SIZE / field.diameter
    left, top = (edge * scale for edge in field.corner)
    return _draw_square(heat, left, top, _SIZE, (round(shape[0] * scale), round(shape[1] * scale))).clip(0, 1)


def _draw_square(square: NDArray[Any], left: float, top: float, size: float, shape: tuple[int, int]) -> Plane:
    """Draw `square`, scaled to `size` pixels, on a zero array of `shape`."""
    step = size / len(square)
    moved = np.array([[step, 0, left + (step - 1) / 2], [0, step, top + (step - 1) / 2]])
    return np.maximum(cv2.warpAffine(square, moved, shape[::-1], flags=cv2.INTER_CUBIC), 0)
