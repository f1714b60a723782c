"""The installed torch and OpenVINO must compile the default recipes' networks at their real sizes."""

import numpy as np
import pytest
import torch

from ophtha_daemon.models.backends import InferenceBackend
from ophtha_daemon.models.findings import Task
from ophtha_daemon.models.glaucoma.network import Encoders
from ophtha_daemon.models.keratitis.image_network import ImageNetwork
from ophtha_daemon.models.recipes import load_recipe
from ophtha_daemon.models.runtime.backbones import build_empty_backbone
from ophtha_daemon.models.runtime.device import list_compiled_backends
from ophtha_daemon.models.runtime.network_specs import Network
from ophtha_daemon.models.runtime.networks import Networks

MAX_RELATIVE_ERROR = {
    InferenceBackend.OPENVINO_INT8: 0.1,
    InferenceBackend.OPENVINO_BFLOAT16: 0.05,
    InferenceBackend.OPENVINO_FLOAT32: 1e-4,
}


def build_networks(task):
    torch.manual_seed(0)
    recipe = load_recipe(task, "default")
    if task is Task.FK:
        network = Network.from_module(ImageNetwork(recipe, build_empty_backbone), (224, 224))
        return Networks({"frames": network}, "cpu"), "frames", network.shape
    encoders = Encoders(recipe, recipe["branches"], build_empty_backbone)
    for name, parameter in encoders.named_parameters():
        if name.endswith("gamma"):  # LayerScale starts near zero, which would hide every block.
            torch.nn.init.constant_(parameter, 0.2)
    return encoders.as_networks("cpu"), "shared", encoders.get_encoder("fundus").shape


@pytest.mark.parametrize("task", Task)
def test_every_cpu_backend_compiles_the_default_architecture(task, tmp_path):
    networks, name, shape = build_networks(task)
    items = list(np.random.default_rng(0).integers(0, 256, (4, *shape), np.uint8))
    with networks.record_ranges() as ranges:
        expected, *_ = networks.run_network(name, items)
    assert len(ranges) > 40
    for backend in list_compiled_backends("cpu"):
        networks.set_backend(backend, ranges if backend is InferenceBackend.OPENVINO_INT8 else {}, tmp_path)
        (actual,) = networks.run_network(name, items[:1])
        assert np.linalg.norm(actual - expected) < MAX_RELATIVE_ERROR[backend] * np.linalg.norm(expected)
