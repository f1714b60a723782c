"""The networks of a trained model, described from its weights and built in torch on first use."""

from collections.abc import Callable
from functools import cache, partial
from typing import TYPE_CHECKING

from ophtha_daemon.models.array_cache import compute_digest
from ophtha_daemon.models.bundle import Arrays, compute_prefix_digest, select_by_prefix
from ophtha_daemon.models.glaucoma.disc_branch import LOCATOR, SEGMENTER
from ophtha_daemon.models.glaucoma.disc_crops import GRID_SIZE, MAP_SIZE
from ophtha_daemon.models.glaucoma.evidence import DISC
from ophtha_daemon.models.glaucoma.layout import EncoderLayout
from ophtha_daemon.models.runtime.network_specs import AuxiliaryNetwork, Network
from ophtha_daemon.models.runtime.networks import Networks

if TYPE_CHECKING:
    from torch import nn

    from ophtha_daemon.models.glaucoma.network import GraderModules


def describe_networks(
    layout: EncoderLayout, weights: Arrays, load_modules: Callable[[], "GraderModules"], device: str
) -> Networks:
    """An auxiliary network's name is its prefix in `weights`, such as "heads.fundus" or "disc.locator"."""

    def compute_network_digest(path: str) -> str:
        return compute_digest([layout.recipe, layout.branches, compute_prefix_digest(f"{path}.", weights)])

    def load_encoder(name: str) -> "nn.Module":
        return load_modules().encoders.build_exportable(name)

    def describe_auxiliary(path: str, *input_shapes: tuple[int, ...]) -> AuxiliaryNetwork:
        compute_own_digest = partial(compute_network_digest, path)
        return AuxiliaryNetwork(lambda: load_modules().get_submodule(path), compute_own_digest, input_shapes)

    encoders = {
        name: Network(
            cache(partial(load_encoder, name)),
            cache(partial(compute_network_digest, f"encoders.{name}")),
            shape,
            sum(array.size for array in select_by_prefix(f"encoders.{name}.", weights).values()),
        )
        for name, shape in layout.shapes.items()
    }
    auxiliary = {}
    for path in (f"heads.{branch}" for branch in layout.branches):
        first_layer = weights[
            f"{path}.compressor.basis" if layout.is_shared else f"{path}.projector.0.weight"
        ]
        auxiliary[path] = describe_auxiliary(path, (1, first_layer.shape[-2]))
    for path in (f"{DISC}.{LOCATOR}", f"{DISC}.{SEGMENTER}") if layout.grid_width else ():
        grid_shape = (1, GRID_SIZE, GRID_SIZE, layout.grid_width)
        auxiliary[path] = describe_auxiliary(path, grid_shape, (1, 3, MAP_SIZE, MAP_SIZE))
    return Networks(encoders, device, auxiliary)
