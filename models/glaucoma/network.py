"""The image encoder and the head of each branch, built from a recipe."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from inspect import signature
from itertools import product
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from ophtha_daemon.models.bundle import Arrays
from ophtha_daemon.models.glaucoma import polar_profile
from ophtha_daemon.models.glaucoma.disc_crops import GRID_SIZE
from ophtha_daemon.models.glaucoma.disc_decoder import DiscDecoders
from ophtha_daemon.models.glaucoma.disc_geometry import SHAPE_FEATURE_COUNT
from ophtha_daemon.models.glaucoma.evidence import DISC, FUNDUS
from ophtha_daemon.models.glaucoma.heads import Head
from ophtha_daemon.models.glaucoma.layout import EncoderLayout
from ophtha_daemon.models.glaucoma.views import count_views
from ophtha_daemon.models.runtime.backbones import build_empty_backbone
from ophtha_daemon.models.runtime.network_specs import Network
from ophtha_daemon.models.runtime.networks import Networks
from ophtha_daemon.models.tasks import Json

_DEPTHS = (0.5, 0.75, 1.0)
_GRID_DEPTH_COUNT = 2
"""The last layer has too little of the position for outlines."""


class Encoder(nn.Module):
    """Maps 8-bit views (... x views x channels x rows x columns) to one feature row per stack of views."""

    mean: Tensor
    std: Tensor

    def __init__(self, backbone: Any, channels: int, size: int, is_frozen: bool) -> None:
        super().__init__()
        self.backbone, self.shape = backbone.eval(), (channels, size, size)
        for name in ("mean", "std"):
            values = torch.tensor(backbone.pretrained_cfg[name]) * 255
            values = values if len(values) == channels else values.mean().repeat(channels)
            self.register_buffer(name, values[:, None, None])
        self.depths: list[int] = []
        self.grid_width = 0
        self.width: int = getattr(backbone, "head_hidden_size", None) or backbone.num_features
        # A frozen backbone's last layer suits natural images; earlier ones retain texture and position.
        if is_frozen and hasattr(backbone, "forward_intermediates"):
            layers = len(backbone.feature_info)
            self.depths = sorted({math.ceil(layers * fraction) - 1 for fraction in _DEPTHS})
            with torch.inference_mode():
                self.width = self(torch.zeros(1, channels, size, size)).shape[-1]
            depths = self.depths[:_GRID_DEPTH_COUNT]
            self.grid_width = sum(backbone.feature_info[depth]["num_chs"] for depth in depths)

    def forward(self, views: Tensor, is_layered: bool = False) -> Tensor:
        return self.compute_descriptors(views.flatten(0, -4), [is_layered]).reshape(*views.shape[:-4], -1)

    def compute_descriptors(self, images: Tensor, zonings: Sequence[bool], has_grid: bool = False) -> Tensor:
        """Return one row per image: the features for each `is_layered` value in `zonings`, then the grid."""
        images = (images - self.mean) / self.std  # A grey view becomes RGB here, by broadcasting.
        if not self.depths:
            return self.backbone(images).repeat(1, len(zonings))
        options = {"indices": self.depths, "norm": True, "intermediates_only": True}
        if "return_prefix_tokens" in signature(self.backbone.forward_intermediates).parameters:
            options["return_prefix_tokens"] = True
        layers = self.backbone.forward_intermediates(images, **options)
        parts = []
        for is_layered, layer in product(zonings, layers):
            grid, tokens = layer if isinstance(layer, tuple) else (layer, None)
            if tokens is not None:
                parts.append(tokens[:, 0])
            zones = _build_zone_weights(grid, is_layered).flatten(1)
            parts.append((zones @ grid.flatten(2).transpose(1, 2)).flatten(1))
        if has_grid:
            grids = [layer[0] if isinstance(layer, tuple) else layer for layer in layers[:_GRID_DEPTH_COUNT]]
            cells = torch.cat([functional.interpolate(grid, GRID_SIZE, mode="bilinear") for grid in grids], 1)
            # Scaled to the norm of one pooled vector, so that it does not dominate a comparison of backends.
            parts.append(cells.permute(0, 2, 3, 1).flatten(1) / GRID_SIZE)
        return torch.cat(parts, 1)


class _ExportableEncoder(nn.Module):
    """An encoder with fixed `zonings`, since an exported network takes only tensors."""

    def __init__(self, encoder: Encoder, zonings: Sequence[bool], has_grid: bool) -> None:
        super().__init__()
        self.encoder, self.zonings, self.has_grid = encoder, zonings, has_grid

    def forward(self, images: Tensor) -> Tensor:
        return self.encoder.compute_descriptors(images, self.zonings, self.has_grid)


def _build_zone_weights(grid: Tensor, is_layered: bool) -> Tensor:
    """Return averaging weights for three zones: concentric rings or, if `is_layered`, horizontal bands."""
    down, across = ((torch.arange(length, device=grid.device) + 0.5) / length for length in grid.shape[-2:])
    rows = down[:, None]
    position = rows.expand(grid.shape[-2:]) if is_layered else 2 * torch.hypot(rows - 0.5, across - 0.5)
    zones = ((3 * position).floor() == torch.arange(3, device=grid.device)[:, None, None]).to(grid.dtype)
    return zones / zones.sum((1, 2), keepdim=True).clamp(min=1)


class Encoders(nn.ModuleDict):
    """One encoder per branch, or one shared encoder if the backbone is frozen."""

    def __init__(
        self, recipe: Json, branches: Sequence[str], make_backbone: Callable[..., nn.Module]
    ) -> None:
        super().__init__()
        self.layout = EncoderLayout(recipe, branches, grid_width=0)
        for name, (channels, size, _) in self.layout.shapes.items():
            backbone = make_backbone(recipe["backbone"], in_chans=channels, img_size=size)
            self[name] = Encoder(backbone, channels, size, self.layout.is_shared)
        self.widths = {b: self.get_encoder(b).width * count_views(b, recipe) for b in branches if b != DISC}
        if DISC in branches:  # Its view of the disc replaces the recipe's `disc_widths` and `profile`.
            self.widths |= {FUNDUS: 2 * self.get_encoder(FUNDUS).width, DISC: SHAPE_FEATURE_COUNT}
            self.layout = replace(self.layout, grid_width=self.get_encoder(FUNDUS).grid_width)
        elif FUNDUS in branches and recipe[FUNDUS]["profile"]:
            self.widths[FUNDUS] += polar_profile.WIDTH
        self.eval()

    def get_encoder(self, branch: str) -> Encoder:
        encoder = self[self.layout.get_encoder_name(branch)]
        assert isinstance(encoder, Encoder)
        return encoder

    def build_exportable(self, name: str) -> nn.Module:
        """Return the encoder `name` as a module whose rows `layout` describes."""
        zonings = [False, True] if self.layout.is_shared else [False]
        return _ExportableEncoder(self.get_encoder(name), zonings, DISC in self.widths)

    def as_networks(self, device: str) -> Networks:
        shapes = self.layout.shapes.items()
        networks = {name: Network.from_module(self.build_exportable(name), shape) for name, shape in shapes}
        return Networks(networks, device)


class GraderModules(nn.Module):
    """All networks of a trained model. The attribute names are the prefixes of a bundle's weights."""

    def __init__(self, recipe: Json, branches: Sequence[str], grade_count: int) -> None:
        super().__init__()
        self.encoders = Encoders(recipe, branches, build_empty_backbone)
        self.heads = nn.ModuleDict(build_heads(self.encoders.widths, 1, grade_count, recipe))
        self.disc = DiscDecoders(self.encoders.layout.grid_width) if DISC in branches else None
        self.eval()

    def assign_weights(self, weights: Arrays) -> None:
        """The modules share the memory of `weights`."""
        tensors = {name: torch.from_numpy(weights[name]) for name in self.state_dict()}
        self.load_state_dict(tensors, assign=True)


def build_heads(widths: dict[str, int], member_count: int, grade_count: int, recipe: Json) -> dict[str, Head]:
    return {branch: Head(member_count, width, grade_count, recipe) for branch, width in widths.items()}
