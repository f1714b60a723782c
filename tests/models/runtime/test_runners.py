import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn

from ophtha_daemon.models.backends import InferenceBackend
from ophtha_daemon.models.runtime import int8, openvino_runner
from ophtha_daemon.models.runtime.network_specs import Network
from ophtha_daemon.models.runtime.networks import Networks
from tests.conftest import find_system_tool

SHAPE = (3, 16, 16)


class Mixed(nn.Module):
    """Each kind of layer that int8 treats differently, with channels of very unequal range."""

    def __init__(self):
        super().__init__()
        self.convolutions = nn.Sequential(
            nn.Conv2d(3, 64, 3),
            *(nn.Conv2d(64, 64, 1) for _ in range(4)),  # These stay in float32.
            nn.Conv2d(64, 64, 3, padding=1),  # Its input is signed.
            nn.ReLU(),
            nn.Conv2d(64, 65, 3, stride=2, padding=1, bias=False),
        )
        self.gains = nn.Buffer(torch.logspace(-1, 1, 65))
        self.linear = nn.Linear(65, 64)
        self.linear.weight.data /= self.gains
        self.linear.weight.data[:32].abs_()  # Neighbours of one sign are what saturates.

    def forward(self, items):
        tokens = self.convolutions(items / 64 - 1).flatten(2).transpose(1, 2)
        return self.linear(tokens * self.gains).flatten(1)


def make_items(count, seed=0):
    return list(np.random.default_rng(seed).integers(0, 256, (count, *SHAPE), np.uint8))


def build_networks():
    torch.manual_seed(0)
    return Networks({"mixed": Network.from_module(Mixed(), SHAPE)}, "cpu")


def run_networks(networks, inputs):
    return np.array(list(networks.run_network("mixed", iter(inputs))))


def record_ranges(networks, inputs):
    with networks.record_ranges() as arrays:
        run_networks(networks, inputs)
    return arrays


def compute_relative_error(actual, exact):
    return np.linalg.norm(actual - exact) / np.linalg.norm(exact)


@pytest.fixture(scope="module")
def int8_setup(tmp_path_factory):
    networks, cache = build_networks(), tmp_path_factory.mktemp("compiled")
    arrays = record_ranges(networks, make_items(16, seed=1))
    networks.set_backend(InferenceBackend.OPENVINO_INT8, arrays, cache)
    return networks, arrays, cache


def test_each_backend_gives_the_rows_of_the_module_in_order(int8_setup, tmp_path):
    inputs, networks = make_items(70), build_networks()
    torch.manual_seed(0)
    exact = Mixed()(torch.tensor(np.array(inputs))).detach().numpy()
    assert compute_relative_error(run_networks(networks, inputs), exact) < 1e-5
    networks.set_backend(InferenceBackend.OPENVINO_FLOAT32, {}, tmp_path)
    assert compute_relative_error(run_networks(networks, inputs), exact) < 1e-5
    assert 1e-3 < compute_relative_error(run_networks(int8_setup[0], inputs), exact) < 0.03
    assert len(int8_setup[1]) == 3
    assert run_networks(networks, []).size == run_networks(build_networks(), []).size == 0


def test_an_int8_row_is_independent_of_other_items_and_threads(int8_setup):
    networks, inputs = int8_setup[0], make_items(20)
    individual = np.concatenate([run_networks(networks, [item]) for item in inputs])
    with ThreadPoolExecutor(3) as pool:
        for together in pool.map(lambda _: run_networks(networks, inputs[::-1]), range(3)):
            assert np.array_equal(together[::-1], individual)


def test_read_ahead_is_bounded(int8_setup):
    for networks in (build_networks(), int8_setup[0]):
        endless = iter(make_items(1) * 1000)
        next(networks.run_network("mixed", endless))
        assert len(list(endless)) >= 1000 - 128


def test_int8_sums_cannot_saturate_16_bits():
    weights = torch.rand(8, 65, 3, 3) - torch.linspace(0, 1, 8).view(-1, 1, 1, 1)
    levels, unit = int8._compute_weight_grid(weights)
    assert 255 * (levels[:, :-1:2] + levels[:, 1::2]).abs().max() < 2**15
    assert ((levels * unit - weights).abs() <= 0.501 * unit).all()


def test_ranges_hold_no_extreme_of_one_item_and_need_several():
    inputs = make_items(8)
    assert record_ranges(build_networks(), inputs[:3]) == {}
    pooled = record_ranges(build_networks(), inputs)
    for item in inputs:
        for layer, item_ranges in record_ranges(build_networks(), [item] * 4).items():
            assert np.mean((item_ranges == pooled[layer]) & (item_ranges != 0)) < 0.01


def test_a_conversion_is_cached_and_repeated_only_if_damaged_or_outdated(int8_setup, monkeypatch):
    networks, arrays, cache = int8_setup
    converted, convert = [], openvino_runner._compile_module
    monkeypatch.setattr(
        openvino_runner, "_compile_module", lambda *arguments: converted.append(1) or convert(*arguments)
    )
    later = build_networks()
    later.set_backend(InferenceBackend.OPENVINO_INT8, arrays, cache)
    assert not converted

    (cached,) = cache.glob("*/*/*")
    cached.write_bytes(cached.read_bytes()[:-1000] + bytes(1000))
    later.set_backend(InferenceBackend.OPENVINO_INT8, arrays, cache)
    assert len(converted) == 1
    assert np.array_equal(run_networks(later, make_items(2)), run_networks(networks, make_items(2)))

    later.set_backend(
        InferenceBackend.OPENVINO_INT8,
        {layer: 2 * layer_ranges for layer, layer_ranges in arrays.items()},
        cache,
    )
    assert len(converted) == 2
    assert len(list(cache.glob("*/*/*"))) == 1


def test_preloaded_networks_are_imported_once_and_then_released(int8_setup, monkeypatch):
    networks, arrays, cache = int8_setup
    build_networks().set_backend(InferenceBackend.OPENVINO_INT8, arrays, cache)
    paths, read_compiled = [], openvino_runner._read_compiled
    monkeypatch.setattr(
        openvino_runner, "_read_compiled", lambda path: paths.append(path) or read_compiled(path)
    )
    with openvino_runner.preload_compiled(cache):
        later = build_networks()
        later.set_backend(InferenceBackend.OPENVINO_INT8, arrays, cache)
    with openvino_runner.preload_compiled(cache):
        pass
    assert len(paths) == 2 and not openvino_runner._preloaded
    assert np.array_equal(run_networks(later, make_items(2)), run_networks(networks, make_items(2)))


def test_a_cache_that_cannot_be_written_only_costs_time(tmp_path):
    networks = build_networks()
    (tmp_path / "file").touch()
    networks.set_backend(InferenceBackend.OPENVINO_FLOAT32, {}, tmp_path / "file")
    assert (
        compute_relative_error(
            run_networks(networks, make_items(2)), run_networks(build_networks(), make_items(2))
        )
        < 1e-5
    )


def test_openvino_opens_no_connection_and_writes_nothing_in_the_users_home(tmp_path):
    """The hook and strace also stop whatever they see, so a failure sends nothing either."""
    script = f"""if True:
        import os, sys
        sys.addaudithook(lambda event, _: event in ("socket.connect", "socket.getaddrinfo") and os._exit(3))
        from pathlib import Path
        from tests.models.runtime.test_runners import *
        networks = build_networks()
        ranges = record_ranges(networks, make_items(4))
        networks.set_backend(InferenceBackend.OPENVINO_INT8, ranges, Path({str(tmp_path / "cache")!r}))
        assert run_networks(networks, make_items(1)).any()
    """
    (tmp_path / "user").mkdir()
    # The library keeps quiet by itself where it sees CI, which would make this test prove nothing.
    environment = {key: value for key, value in os.environ.items() if key in ("PATH", "OMP_NUM_THREADS")}
    calls = "connect,sendto,sendmsg,sendmmsg"
    strace = [
        find_system_tool("strace"),
        "-f",
        "--seccomp-bpf",
        "-o",
        tmp_path / "calls",
        "-e",
        f"trace={calls}",
    ]
    subprocess.run(
        [*strace, "-e", f"inject={calls}:error=ENETUNREACH", sys.executable, "-c", script],
        env=environment | {"HOME": str(tmp_path / "user")},
        check=True,
    )
    assert "AF_INET" not in (tmp_path / "calls").read_text()
    assert not list((tmp_path / "user").iterdir())
