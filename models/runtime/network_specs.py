"""Descriptions of networks, from which a cached compilation is found without importing torch."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

import numpy as np

from ophtha_daemon.models.cases import Pixels

if TYPE_CHECKING:
    from torch import nn


@dataclass(frozen=True)
class Network:
    """Maps a batch of 8-bit items to a row of floats for each."""

    load_module: Callable[[], "nn.Module"]
    """Returns the same module on every call. `torch.export` must accept it."""
    compute_digest: Callable[[], str]
    """Identifies the architecture and the weights."""
    shape: tuple[int, ...]
    """The shape of one item, ending in rows and columns."""
    weight_count: int

    @classmethod
    def from_module(cls, module: "nn.Module", shape: tuple[int, ...]) -> Self:
        from ophtha_daemon.models.runtime.backbones import compute_weights_digest

        weight_count = sum(weights.numel() for weights in module.parameters())
        return cls(lambda: module, lambda: compute_weights_digest(module) + repr(module), shape, weight_count)


@dataclass(frozen=True)
class AuxiliaryNetwork:
    """A small network that follows an image network, and runs in float32 on every backend."""

    load_module: Callable[[], "nn.Module"]
    compute_digest: Callable[[], str]
    input_shapes: tuple[tuple[int, ...], ...]


def build_test_pattern(shape: tuple[int, ...]) -> Pixels:
    """Return noisy waves. Bundles store outputs for them, so they must not change (hence `RandomState`)."""
    rows, columns = np.indices(shape[-2:])
    waves = 96 + 32 * np.sin(rows / 9 + 2 * np.sin(columns / 23))
    noise = np.random.RandomState(0).randint(-16, 17, shape, dtype=np.int16)
    return (waves.round() + noise).astype(np.uint8)
