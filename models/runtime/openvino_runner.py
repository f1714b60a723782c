"""CPU inference through OpenVINO. No other module may import OpenVINO, and a cache hit imports no torch."""

import hashlib
import logging
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

import cv2
import numpy as np
from numpy.linalg import norm
from numpy.typing import NDArray

from ophtha_daemon import __version__
from ophtha_daemon.models.array_cache import compute_digest
from ophtha_daemon.models.backends import InferenceBackend
from ophtha_daemon.models.bundle import Arrays, compute_array_digest
from ophtha_daemon.models.cases import Pixels
from ophtha_daemon.models.files import open_atomic
from ophtha_daemon.models.runtime.network_specs import AuxiliaryNetwork, Network, build_test_pattern
from ophtha_daemon.models.runtime.threads import get_inference_thread_count

if TYPE_CHECKING:
    from torch import nn

# OpenVINO sends telemetry on import, unless importing this package fails.
sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
import openvino  # noqa: E402

log = logging.getLogger(__name__)

AUXILIARY_PREFIX = "auxiliary"

_THREADS_PER_STREAM = 4
_MAX_FLOAT32_ERROR = 1e-3

_get_core = cache(openvino.Core)
_preloaded: dict[Path, Future[openvino.CompiledModel | None]] = {}


class OpenVinoRunner:
    """Runs one item per request, so that an output is independent of the other items.

    Layers that have `ranges` run in int8. The name of `cache_directory` begins with the backend.
    """

    def __init__(self, network: Network, ranges: Arrays, cache_directory: Path) -> None:
        options = _build_options(cache_directory)
        self._stream_count = options["NUM_STREAMS"]

        def compile_network() -> openvino.CompiledModel:
            from ophtha_daemon.models.runtime.int8 import quantize_module

            module = quantize_module(network.load_module(), ranges)
            is_exact = cache_directory.name.startswith(InferenceBackend.OPENVINO_FLOAT32)
            return _compile_module(module, [build_test_pattern(network.shape)[None]], options, is_exact)

        key = [network.compute_digest(), network.shape, compute_array_digest(ranges)]
        self._compiled = _load_compiled(cache_directory, key, compile_network)

    def run_items(self, items: Iterable[Pixels]) -> Iterator[NDArray[np.float32]]:
        running: deque[openvino.InferRequest] = deque()
        try:
            for item in items:
                if len(running) < 3 * self._stream_count:
                    request = self._compiled.create_infer_request()
                else:
                    yield _wait_for_output(running[0])
                    request = running.popleft()
                request.start_async(item[None])
                running.append(request)
            yield from map(_wait_for_output, running)
        finally:
            for request in running:
                request.wait()


def compile_auxiliary(network: AuxiliaryNetwork, cache_directory: Path) -> Callable[..., NDArray[np.float32]]:
    """Return a thread-safe function from the input arrays of `network` to its output."""
    options = _build_options(cache_directory)

    def compile_network() -> openvino.CompiledModel:
        rng = np.random.default_rng(0)
        examples = [rng.random(shape, np.float32) for shape in network.input_shapes]
        return _compile_module(network.load_module(), examples, options, is_exact=True)

    compiled = _load_compiled(cache_directory, [network.compute_digest()], compile_network)
    return lambda *inputs: _run_compiled(compiled, [np.asarray(array, np.float32) for array in inputs])


def supports_bfloat16() -> bool:
    """Return whether the processor has bfloat16 instructions (AVX512-BF16 or AMX)."""
    return "BF16" in _get_core().get_property("CPU", "OPTIMIZATION_CAPABILITIES")


@contextmanager
def preload_compiled(cache_root: Path) -> Iterator[None]:
    """Import the networks under `cache_root` in a thread, for runners that are created within the block."""
    paths = [path for path in sorted(cache_root.glob(f"*/{_compute_cpu_digest()}/*")) if not path.suffix]
    with ThreadPoolExecutor(1) as pool:
        _preloaded.update({path: pool.submit(_import_compiled, path) for path in paths})
        try:
            yield
        finally:
            for path in paths:
                _preloaded.pop(path, None)


def _build_options(cache_directory: Path) -> dict[str, Any]:
    name = cache_directory.name
    thread_count = 1 if name.startswith(AUXILIARY_PREFIX) else get_inference_thread_count()
    return {
        # Some processors would otherwise default to bfloat16.
        "INFERENCE_PRECISION_HINT": "bf16" if name.startswith(InferenceBackend.OPENVINO_BFLOAT16) else "f32",
        "INFERENCE_NUM_THREADS": thread_count,
        "NUM_STREAMS": min(thread_count, max(2, thread_count // _THREADS_PER_STREAM)),
        "ENABLE_CPU_PINNING": False,  # Decoding and the other roles share these cores.
    }


def _wait_for_output(request: openvino.InferRequest) -> NDArray[np.float32]:
    request.wait()
    return request.get_output_tensor().data[0].copy()


def _run_compiled(compiled: openvino.CompiledModel, inputs: Sequence[NDArray[Any]]) -> NDArray[np.float32]:
    return compiled.create_infer_request().infer(list(inputs))[0]


def _compile_module(
    module: "nn.Module", examples: Sequence[NDArray[Any]], options: dict[str, Any], is_exact: bool
) -> openvino.CompiledModel:
    """With `is_exact`, raise `ArithmeticError` unless the result reproduces eager torch on `examples`."""
    import torch

    tensors = tuple(map(torch.from_numpy, examples))
    exported = torch.export.export(module.eval(), tensors)
    converted = openvino.convert_model(exported, input=[tensor.shape for tensor in tensors])
    compiled = _get_core().compile_model(converted, "CPU", options)
    if is_exact:
        with torch.inference_mode():
            expected = module(*tensors).numpy()
        if not norm(_run_compiled(compiled, examples) - expected) <= _MAX_FLOAT32_ERROR * norm(expected):
            raise ArithmeticError("the compiled network's output differs from that of eager torch")
    return compiled


def _load_compiled(
    directory: Path,
    key: Sequence[object],
    compile_network: Callable[[], openvino.CompiledModel],
) -> openvino.CompiledModel:
    path = directory / _compute_cpu_digest() / compute_digest([__version__, openvino.__version__, key])
    preloaded = _preloaded.pop(path, None)
    if (cached := preloaded.result() if preloaded else _import_compiled(path)) is not None:
        return cached
    compiled = compile_network()
    _write_compiled(compiled.export_model().getvalue(), path)
    return compiled


def _import_compiled(path: Path) -> openvino.CompiledModel | None:
    cached = _read_compiled(path)
    return _get_core().import_model(cached, "CPU", _build_options(path.parents[1])) if cached else None


def _compute_cpu_digest() -> str:
    """A compiled network is specific to a CPU model, and different machines may share a home."""
    names = ("FULL_DEVICE_NAME", "OPTIMIZATION_CAPABILITIES")
    return compute_digest(
        [[_get_core().get_property("CPU", name) for name in names], cv2.getCPUFeaturesLine()]
    )


def _write_compiled(compiled: bytes, path: Path) -> None:
    """Write the checksum and `compiled` to `path`, and delete networks compiled for other cache keys."""
    try:
        with open_atomic(path) as file:
            file.writelines([hashlib.sha256(compiled).digest(), compiled])
        for other in path.parent.iterdir():
            if other != path and not other.suffix:  # Another worker may be writing a ".part".
                other.unlink(missing_ok=True)
    except OSError as error:
        log.warning("a compiled network could not be cached (%s)", error.strerror)


def _read_compiled(path: Path) -> bytes | None:
    try:
        with path.open("rb", buffering=0) as file:
            checksum, compiled = file.read(hashlib.sha256().digest_size), file.read()
    except OSError:
        return None
    return compiled if hashlib.sha256(compiled).digest() == checksum else None
