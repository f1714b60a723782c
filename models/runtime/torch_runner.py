"""Inference in torch: eager float32 on any device, or CUDA graphs in float16."""

import math
import threading
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from ophtha_daemon.models.cases import Pixels
from ophtha_daemon.models.runtime.memory import run_adaptive_batches
from ophtha_daemon.models.runtime.network_specs import Network

Rows = NDArray[np.float32]

# Small batches stay in a CPU's cache.
_BATCH_PIXELS = {"cpu": 4 * 224**2, "cuda": 64 * 224**2}
_MAX_BATCH_SIZE = 64
_WARM_UP_COUNT = 3


@torch.inference_mode()
def run_module(module: nn.Module, *inputs: NDArray[Any]) -> Rows:
    """Run `module` in float32 on the device that holds its weights."""
    device = next(module.parameters()).device
    return module(*(torch.tensor(array, device=device).float() for array in inputs)).cpu().numpy()


class _PendingBatch(NamedTuple):
    """A batch whose GPU work may be incomplete."""

    items: Sequence[Pixels]
    rows: Tensor
    done: torch.cuda.Event | None


class EagerRunner:
    def __init__(self, network: Network, device: str) -> None:
        self._shape, self._device = network.shape, torch.device(device)
        self._module = network.load_module().to(device).eval()
        if self._device.type == "cuda":
            torch.backends.cudnn.allow_tf32 = False  # Convolutions would keep only ten bits of float32.
        pixels = _BATCH_PIXELS.get(self._device.type, _BATCH_PIXELS["cpu"])
        self._batch_size = min(max(pixels // math.prod(self._shape[-2:]), 1), _MAX_BATCH_SIZE)

    def run_items(self, items: Iterable[Pixels]) -> Iterator[Rows]:
        """Queue the next batch before waiting for the outputs of the current one."""
        remaining, pending = iter(items), deque[_PendingBatch]()
        while batch := list(islice(remaining, self._batch_size)):
            pending += run_adaptive_batches(self._start_batch, batch, len(batch))
            while len(pending) > 1:
                yield from self._finish_batch(pending.popleft())
        for last in pending:
            yield from self._finish_batch(last)

    @torch.inference_mode()
    def _start_batch(self, items: Sequence[Pixels]) -> _PendingBatch:
        on_gpu = self._device.type == "cuda"
        batch = torch.empty(len(items), *self._shape, dtype=torch.uint8, pin_memory=on_gpu)
        np.stack(items, out=batch.numpy())
        if not on_gpu:
            return _PendingBatch(items, self._run_batch(batch), None)
        with torch.cuda.device(self._device):
            return _PendingBatch(items, self._run_batch(batch), torch.cuda.current_stream().record_event())

    def _run_batch(self, batch: Tensor) -> Tensor:
        """Map a host tensor to a host tensor. From a GPU, the copy into pinned memory is asynchronous."""
        on_gpu = self._device.type == "cuda"
        return self._module(batch.to(self._device, non_blocking=on_gpu)).to("cpu", non_blocking=on_gpu)

    def _finish_batch(self, pending: _PendingBatch) -> Rows:
        if pending.done:
            pending.done.synchronize()
        return pending.rows.numpy().copy()  # Features must not retain pinned memory.


class _Graph(NamedTuple):
    graph: torch.cuda.CUDAGraph
    inputs: Tensor
    outputs: Tensor


class CudaGraphRunner(EagerRunner):
    """Replays recorded kernels, so that launching them takes no time from the threads that decode.

    A graph has a fixed batch size and memory. Sizes are recorded, smallest first, while they fit.
    """

    def __init__(self, network: Network, device: str) -> None:
        super().__init__(network, device)
        self._float32_runner = EagerRunner(network, device)
        self._lock = threading.Lock()
        self._graphs: list[_Graph] = []
        with torch.cuda.device(device):
            for size in sorted({min(size, self._batch_size) for size in (1, 4, 16, _MAX_BATCH_SIZE)}):
                try:
                    self._graphs.append(self._record_graph(size))
                except torch.OutOfMemoryError:
                    if not self._graphs:
                        raise
                    break
            torch.cuda.empty_cache()
        self._batch_size = len(self._graphs[-1].inputs)

    @torch.inference_mode()
    def _record_graph(self, size: int) -> _Graph:
        inputs = torch.zeros(size, *self._shape, dtype=torch.uint8, device=self._device)
        graph, side_stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
        side_stream.wait_stream(torch.cuda.current_stream())
        # Autocast's cached weights would be freed while the graph still reads them. A capture that fails
        # leaves its stream current, so the stream is also entered here.
        with torch.autocast("cuda", torch.float16, cache_enabled=False), torch.cuda.stream(side_stream):
            for _ in range(_WARM_UP_COUNT):
                self._module(inputs)
            with torch.cuda.graph(graph, stream=side_stream, capture_error_mode="thread_local"):
                outputs = self._module(inputs).float()
        return _Graph(graph, inputs, outputs)

    def _run_batch(self, batch: Tensor) -> Tensor:
        graph, inputs, outputs = next(entry for entry in self._graphs if len(entry.inputs) >= len(batch))
        with self._lock:  # Keeps each thread's three operations adjacent in the stream.
            inputs[: len(batch)].copy_(batch, non_blocking=True)
            graph.replay()
            return outputs[: len(batch)].to("cpu", non_blocking=True)

    def _finish_batch(self, pending: _PendingBatch) -> Rows:
        rows = super()._finish_batch(pending)
        for overflowed in np.flatnonzero(~np.isfinite(rows).all(axis=1)).tolist():
            (rows[overflowed],) = self._float32_runner.run_items([pending.items[overflowed]])
        return rows
