"""Array names in bundles, which derive from `nn.Module` attributes and dataclass fields."""

import hashlib
from collections import defaultdict

import numpy as np
import pytest
import torch
from torch import nn

from ophtha_daemon.models import tasks
from ophtha_daemon.models.findings import Task
from ophtha_daemon.models.glaucoma.network import Encoders, build_heads
from ophtha_daemon.models.imaging.out_of_distribution import OutOfDistributionDetector
from ophtha_daemon.models.keratitis.detector import Detector
from ophtha_daemon.models.keratitis.image_network import ImageNetwork
from ophtha_daemon.models.keratitis.sequence_network import SequenceNetwork
from ophtha_daemon.models.keratitis.weight_names import combine_stages
from ophtha_daemon.models.runtime.backbones import build_empty_backbone
from tests.formats.snapshot import assert_snapshot, read_example

RECIPES = read_example("recipes")


def build_glaucoma_networks(recipe):
    encoders = Encoders(recipe, recipe["branches"], build_empty_backbone)
    heads = nn.ModuleDict(build_heads(encoders.widths, 1, 3, recipe))
    return nn.ModuleDict({"encoders": encoders, "heads": heads}), encoders.as_networks("meta")


def build_keratitis_networks(recipe):
    image_network = ImageNetwork(recipe, build_empty_backbone)
    sequence_network = SequenceNetwork(recipe["sequence"], image_network.head.width)
    detector = Detector(image_network, sequence_network, None, {}, 7)
    return combine_stages(image_network, sequence_network), detector.networks


def summarise_backbones(lines):
    """Replace the lines of every timm backbone with their count and digest."""
    suffixes_by_prefix = defaultdict(list)
    for line in lines:
        prefix, separator, suffix = line.partition("backbone.")
        if separator:
            suffixes_by_prefix[prefix].append(suffix)
        else:
            yield line
    for prefix, suffixes in suffixes_by_prefix.items():
        digest = hashlib.sha256("\n".join(sorted(suffixes)).encode()).hexdigest()[:12]
        yield f"{prefix}backbone.* count={len(suffixes)} sha256={digest}"


@pytest.mark.parametrize("name", RECIPES)
def test_weight_keys_and_int8_layer_names_of_released_recipe(name):
    build_networks = build_keratitis_networks if name.startswith("fk") else build_glaucoma_networks
    with torch.device("meta"):
        module, networks = build_networks(RECIPES[name])
    lines = [f"{key} {list(tensor.shape)}" for key, tensor in module.state_dict().items()]
    lines += [
        f"int8 {network_name}/ranges/{layer_name}"
        for network_name, network in networks._networks.items()
        for layer_name, layer in network.load_module().named_modules()
        if isinstance(layer, nn.Linear | nn.Conv2d)
    ]
    assert_snapshot(f"weights-{name}", summarise_backbones(lines))


@pytest.mark.parametrize("task", ["glaucoma", "fk"])
def test_released_bundle_loads_and_names_its_backend_arrays(release, task):
    model = tasks.get_trainer(Task(task)).load_model(release.open_bundle(task), "cpu")
    assert_snapshot(f"backend-arrays-{task}", model.networks.compute_pattern_outputs())


def test_out_of_distribution_arrays_round_trip():
    expected = {"prefix.mean": [1.0], "prefix.directions": [2.0], "prefix.spreads": [3.0]}
    detector = OutOfDistributionDetector.from_arrays(
        {key: np.array(value) for key, value in expected.items()}, "prefix."
    )
    assert [detector.mean, detector.directions, detector.spreads] == list(expected.values())
    assert {key: detector.to_arrays("prefix.")[key].tolist() for key in expected} == expected
