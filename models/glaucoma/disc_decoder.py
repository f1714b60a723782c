"""A small network from a frozen backbone's feature grid to disc and cup masks."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from ophtha_daemon.models.glaucoma.disc_branch import DiscBranch
from ophtha_daemon.models.glaucoma.disc_crops import GRID_SIZE, MAP_SIZE
from ophtha_daemon.models.runtime.torch_runner import run_module

_WIDTH, _DETAIL_WIDTH = 48, 8
_DROPOUT = 0.2


class MaskDecoder(nn.Module):
    """The grid gives the regions, and a thumbnail of the same view sharpens their edges."""

    mean: Tensor
    std: Tensor

    def __init__(self, channel_count: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(channel_count))
        self.register_buffer("std", torch.ones(channel_count))
        self.projection = nn.Linear(channel_count, _WIDTH)
        self.context = nn.Sequential(
            nn.GELU(),
            nn.Conv2d(_WIDTH, _WIDTH, 3, padding=1),
            nn.GELU(),
            nn.Conv2d(_WIDTH, _WIDTH, 3, padding=2, dilation=2),
        )
        factor = MAP_SIZE // GRID_SIZE
        self.upsampling = nn.Sequential(
            nn.GELU(), nn.Conv2d(_WIDTH, 4 * factor**2, 3, padding=1), nn.PixelShuffle(factor)
        )
        self.detail = nn.Sequential(
            nn.Conv2d(4 + 3, _DETAIL_WIDTH, 3, padding=1),
            nn.GELU(),
            nn.Conv2d(_DETAIL_WIDTH, 2, 3, padding=1),
        )

    def fit_scale(self, grids: Tensor) -> None:
        std, mean = torch.std_mean(grids.float(), (0, 1, 2))
        self.mean.copy_(mean)
        self.std.copy_(std + 0.01 * std.mean() + 1e-8)

    def forward(self, grids: Tensor, thumbnails: Tensor) -> Tensor:
        """Map views x rows x columns x channels, and their thumbnails, to disc and cup logits."""
        gain = functional.dropout(self.std.expand(len(grids), 1, 1, -1) ** -1, _DROPOUT, self.training)
        hidden = self.projection((grids - self.mean) * gain).permute(0, 3, 1, 2)
        maps = self.upsampling(hidden + self.context(hidden))
        return maps[:, :2] + self.detail(torch.cat([maps, (thumbnails - 110.0) / 40], 1))


class DiscDecoders(nn.Module):
    def __init__(self, channel_count: int) -> None:
        super().__init__()
        self.locator, self.segmenter = MaskDecoder(channel_count), MaskDecoder(channel_count)

    def build_branch(self) -> DiscBranch:
        return DiscBranch(lambda name, *inputs: run_module(self.get_submodule(name), *inputs))
