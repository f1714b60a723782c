"""Which encoder takes each branch's views, and how its output row is laid out."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ophtha_daemon.models.glaucoma.disc_crops import GRID_SIZE
from ophtha_daemon.models.glaucoma.evidence import DISC, OCT
from ophtha_daemon.models.glaucoma.views import count_channels
from ophtha_daemon.models.tasks import Json

SHARED = "shared"


@dataclass(frozen=True)
class EncoderLayout:
    """A frozen backbone is one shared encoder, whose row is ring features, band features, then the grid."""

    recipe: Json
    branches: Sequence[str]
    grid_width: int
    """The channels of a grid cell; 0 without a disc branch."""

    @property
    def is_shared(self) -> bool:
        return bool(self.recipe["backbone"]["frozen"])

    @property
    def shapes(self) -> dict[str, tuple[int, int, int]]:
        """The shape of one view, by encoder name. The first branch sets a shared encoder's."""
        shapes: dict[str, tuple[int, int, int]] = {}
        for branch in (branch for branch in self.branches if branch != DISC):
            size = self.recipe[branch]["size"]
            channels = 3 if self.is_shared else count_channels(branch, self.recipe)
            shapes.setdefault(self.get_encoder_name(branch), (channels, size, size))
        return shapes

    def get_encoder_name(self, branch: str) -> str:
        return SHARED if self.is_shared else branch

    def split_rows(self, branch: str, rows: NDArray[np.float32]) -> tuple[NDArray[np.float32], ...]:
        """Return the pooled features of `branch` and the flattened grid, for each view."""
        pooled, grids = np.hsplit(rows, [rows.shape[1] - GRID_SIZE**2 * self.grid_width])
        return np.hsplit(pooled, 2)[branch == OCT] if self.is_shared else pooled, grids
