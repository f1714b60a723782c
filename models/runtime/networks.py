"""A model's networks, and the selection of their inference backend.

torch takes seconds to import, so it is imported only to run eagerly or to compile a network.
"""

import logging
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from numpy.linalg import norm
from numpy.typing import NDArray

from ophtha_daemon.models import backends
from ophtha_daemon.models.backends import BackendVerification, InferenceBackend
from ophtha_daemon.models.bundle import BACKEND_PREFIX, COMPILED, Arrays, Bundle, select_by_prefix
from ophtha_daemon.models.cases import Pixels
from ophtha_daemon.models.runtime.device import list_compiled_backends
from ophtha_daemon.models.runtime.network_specs import AuxiliaryNetwork, Network, build_test_pattern

log = logging.getLogger(__name__)

Row = NDArray[np.float32]

_MIN_WEIGHT_COUNT = 2_000_000
_RANGES, _PATTERN_OUTPUTS = "ranges/", "answers"
_ROUNDING_FACTOR, _MIN_TOLERANCE = 3, 1e-3


class Runner(Protocol):
    def run_items(self, items: Iterable[Pixels]) -> Iterator[Row]: ...


class Recorder:
    """A runner that retains the items and output rows of the runner that it wraps."""

    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        self.items: list[Pixels] = []
        self.rows: list[Row] = []

    def run_items(self, items: Iterable[Pixels]) -> Iterator[Row]:
        items = list(items)
        rows = list(self._runner.run_items(items))
        self.items += items
        self.rows += rows
        return iter(rows)


class Networks:
    """A backend's `arrays` hold all that it needs beside the weights, under keys `NETWORK/...`."""

    def __init__(
        self,
        networks: Mapping[str, Network],
        device: str,
        auxiliary_networks: Mapping[str, AuxiliaryNetwork] | None = None,
    ) -> None:
        self._networks, self.device = dict(networks), device
        self._runners: Mapping[str, Runner]
        """Empty for the eager runners, which are built on first use."""
        self._auxiliary_networks = dict(auxiliary_networks or {})
        self._auxiliary_runners: Mapping[str, Callable[..., Row]] = {}
        self._float32_runners: Mapping[str, Runner] | None = None
        self._cache, self._lock = Path(), threading.Lock()
        self.skipped_backends: dict[str, str] = {}
        """The reason that `select_backend` did not select each backend that is faster than `backend`."""
        self.reset_to_eager()

    def run_network(self, name: str, items: Iterable[Pixels], *, is_exact: bool = False) -> Iterator[Row]:
        """Yield one row per item, in order. Thread-safe; reads ahead a bounded number of `items`.

        With `is_exact`, float32 replaces int8 and bfloat16. A GPU's float16 is precise enough.
        """
        is_coarse = self.device == "cpu" and self.backend in backends.LOW_PRECISION_BACKENDS
        runners = self._load_float32_runners() if is_exact and is_coarse else self._runners
        return (runners or self._eager_runners)[name].run_items(items)

    def run_auxiliary(self, name: str, *inputs: NDArray[Any]) -> Row:
        """`inputs` have the auxiliary network's `input_shapes`."""
        if runner := self._auxiliary_runners.get(name):
            return runner(*inputs)
        from ophtha_daemon.models.runtime.torch_runner import run_module

        return run_module(self._auxiliary_networks[name].load_module(), *inputs)

    @property
    def are_worth_converting(self) -> bool:
        return sum(network.weight_count for network in self._networks.values()) >= _MIN_WEIGHT_COUNT

    def compute_fingerprint(self) -> list[str]:
        return [network.compute_digest() for network in self._networks.values()]

    def select_backend(self, bundle: Bundle) -> None:
        """Select the fastest backend that is verified for `bundle` and reproduces its recorded outputs."""
        verifications, arrays = bundle.load_verifications()
        latest = {verification.backend: verification for verification in verifications}
        for backend in list_compiled_backends(self.device) if self.are_worth_converting else ():
            backend_arrays = select_by_prefix(f"{BACKEND_PREFIX}{backend}/", arrays)
            reason = self._try_backend(backend, latest.get(backend), backend_arrays, bundle)
            if not reason:
                return
            self.skipped_backends[backend] = reason
            self.reset_to_eager()
        self._runners = self._eager_runners  # Weights that do not fit their network fail here, at load.

    def _try_backend(
        self, backend: InferenceBackend, result: BackendVerification | None, arrays: Arrays, bundle: Bundle
    ) -> str:
        """Switch to `backend`. Return the reason that it must not serve, or an empty string."""
        is_low_precision = backend in backends.LOW_PRECISION_BACKENDS
        if result and result.is_rejection:
            return result.rejection_reason
        if is_low_precision and (not result or result.rejection_reason):
            return backends.NOT_VERIFIED + (f": {result.rejection_reason}" if result else "")
        try:
            self.set_backend(backend, arrays, bundle.directory / COMPILED)
            # Conversion itself compares a float32 network with eager torch.
            if not is_low_precision or self._matches_pattern_outputs(arrays):
                self._compile_auxiliary_networks()
                return ""
            reason = "its output for the test pattern differs on this machine"
        except Exception as error:  # No failure of a compiled backend may keep float32 from serving.
            reason = f"it fails on this machine ({backends.format_backend_error(error)})"
        log.warning("%s does not run as %s: %s", bundle.manifest.name, backend, reason)
        return reason

    def reset_to_eager(self) -> None:
        self._runners = {}
        self.backend = str(InferenceBackend.FLOAT32)

    def select_float32_backend(self, cache: Path) -> None:
        """Switch to the fastest backend that computes in float32."""
        self._cache = cache
        self._runners = self._load_float32_runners()
        self.backend = str(InferenceBackend.OPENVINO_FLOAT32 if self._runners else InferenceBackend.FLOAT32)

    @contextmanager
    def run_in_float32(self) -> Iterator[None]:
        """Use float32 within the block, in every thread."""
        previous = self._runners, self.backend
        if self.backend in backends.LOW_PRECISION_BACKENDS:
            self.select_float32_backend(self._cache)
        try:
            yield
        finally:
            self._runners, self.backend = previous

    def set_backend(self, backend: InferenceBackend, arrays: Arrays, cache: Path) -> None:
        """Switch to `backend`, verified or not. Compiled networks are stored under `cache`."""
        self._runners, self.backend, self._cache = (
            self._build_runners(backend, arrays, cache),
            str(backend),
            cache,
        )

    def _load_float32_runners(self) -> Mapping[str, Runner]:
        with self._lock:
            if self._float32_runners is None:
                self._float32_runners = {}
                if self.device == "cpu" and self.are_worth_converting:
                    try:
                        self._float32_runners = self._build_runners(
                            InferenceBackend.OPENVINO_FLOAT32, {}, self._cache
                        )
                    except Exception as error:  # Not every backbone converts.
                        log.warning("float32 runs in eager torch: %s", backends.format_backend_error(error))
            return self._float32_runners

    def _build_runners(self, backend: InferenceBackend, arrays: Arrays, cache: Path) -> Mapping[str, Runner]:
        runners: dict[str, Runner] = {}
        for name, network in self._networks.items():
            if backend is InferenceBackend.CUDA_FLOAT16:
                from ophtha_daemon.models.runtime.torch_runner import CudaGraphRunner

                runners[name] = CudaGraphRunner(network, self.device)
                continue
            from ophtha_daemon.models.runtime.openvino_runner import OpenVinoRunner

            ranges = select_by_prefix(f"{name}/{_RANGES}", arrays)
            runners[name] = OpenVinoRunner(network, ranges, cache / f"{backend}-{name}")
        return runners

    def _compile_auxiliary_networks(self) -> None:
        if self.device == "cpu":
            from ophtha_daemon.models.runtime.openvino_runner import AUXILIARY_PREFIX, compile_auxiliary

            self._auxiliary_runners = {
                name: compile_auxiliary(network, self._cache / f"{AUXILIARY_PREFIX}-{name}")
                for name, network in self._auxiliary_networks.items()
            }

    @cached_property
    def _eager_runners(self) -> Mapping[str, Runner]:
        from ophtha_daemon.models.runtime.torch_runner import EagerRunner

        return {name: EagerRunner(network, self.device) for name, network in self._networks.items()}

    @contextmanager
    def record_ranges(self) -> Iterator[Arrays]:
        """Yield a dictionary that receives, on exit, the int8 ranges of the items run within the block."""
        from ophtha_daemon.models.runtime.int8 import RangeObserver

        arrays: Arrays = {}
        self.reset_to_eager()
        self._runners = observers = {
            name: RangeObserver(n.load_module()) for name, n in self._networks.items()
        }
        try:
            yield arrays
        finally:
            self.reset_to_eager()
        for name, observer in observers.items():
            arrays |= {f"{name}/{_RANGES}{layer}": rows for layer, rows in observer.compute_ranges().items()}

    @contextmanager
    def record_outputs(self) -> Iterator[Mapping[str, Recorder]]:
        """Yield, by network name, a record of what `run_network` receives and returns within the block."""
        runners = self._runners or self._eager_runners
        self._runners = recorders = {name: Recorder(runner) for name, runner in runners.items()}
        try:
            yield recorders
        finally:
            self._runners = runners

    def compute_pattern_outputs(self) -> Arrays:
        """Return each network's outputs for the test pattern and a perturbed copy, to compare at load."""
        outputs = {}
        for name, network in self._networks.items():
            pattern = build_test_pattern(network.shape)
            rows = self.run_network(name, [pattern, pattern + (pattern % 8 == 0)])
            outputs[f"{name}/{_PATTERN_OUTPUTS}"] = np.array(list(rows))
        return outputs

    def _matches_pattern_outputs(self, arrays: Arrays) -> bool:
        """Rounding differs between processors about as much as between the pattern and its perturbation."""
        for name, network in self._networks.items():
            expected, perturbed = arrays[f"{name}/{_PATTERN_OUTPUTS}"]
            (actual,) = self.run_network(name, [build_test_pattern(network.shape)])
            tolerance = _ROUNDING_FACTOR * norm(perturbed - expected) + _MIN_TOLERANCE * norm(expected)
            if not norm(actual - expected) <= tolerance:
                return False
        return True
