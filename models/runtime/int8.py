"""Linear and convolutional layers in 8-bit integers, with the same arithmetic on every processor.

The rest of a network, attention and normalisation included, stays in float32.
"""

import copy
import threading
from collections.abc import Iterable, Iterator, Mapping
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional

from ophtha_daemon.models.cases import Pixels

Ranges = Mapping[str, NDArray[np.float32]]
"""For each layer, three rows with a column for each input channel: low, mean and high."""

_MIN_CHANNEL_COUNT = 64
_MIN_ITEM_COUNT = 4
_DEVIATIONS = 2
_FLOAT_LAYER_COUNT = 4
"""In the first block, the rounding errors of a smooth image are correlated, and later layers amplify that."""
_MIN_SPAN_FRACTION = 0.1


class RangeObserver:
    """Runs a network in float32 and records the range of each layer's input.

    It keeps only sums over all items, so a range holds no value of any one image.
    """

    def __init__(self, module: nn.Module) -> None:
        self._module = copy.deepcopy(module).eval()  # Networks may share a backbone, but not its ranges.
        self._sums: dict[str, Tensor] = {}
        self._lock = threading.Lock()
        for name, layer in self._module.named_modules():
            if _is_worth_quantising(layer):
                layer.register_forward_pre_hook(partial(self._record_input, name))

    def run_items(self, items: Iterable[Pixels]) -> Iterator[NDArray[np.float32]]:
        for item in items:
            with self._lock, torch.inference_mode():
                row = self._module(torch.from_numpy(np.stack([item])))[0]
            yield row.numpy()

    def compute_ranges(self) -> Ranges:
        """Omit a layer with fewer than `_MIN_ITEM_COUNT` inputs, so that it stays in float32."""
        ranges = {}
        for name, (count, total, squares) in list(self._sums.items())[_FLOAT_LAYER_COUNT:]:
            if count.min() < _MIN_ITEM_COUNT:
                continue
            mean = total / count
            deviation = (squares / count - mean**2).clamp(min=0).sqrt()
            outwards = _DEVIATIONS * torch.tensor([[-1], [0], [1]])
            ranges[name] = (mean + outwards * deviation).float().numpy()
        return ranges

    def _record_input(self, name: str, layer: nn.Module, arguments: tuple[Tensor]) -> None:
        (inputs,) = arguments
        values = (inputs.movedim(1, -1) if isinstance(layer, nn.Conv2d) else inputs).flatten(0, -2)
        low = values.amin(0)
        # After a ReLU the bound is exactly zero, which lets a convolution pad in integers.
        statistics = torch.stack([low.clamp(max=0), values.mean(0), values.amax(0).clamp(min=0)]).double()
        powers = torch.stack([torch.ones_like(statistics), statistics, statistics**2])
        self._sums[name] = self._sums.get(name, 0) + powers


def quantize_module(module: nn.Module, ranges: Ranges) -> nn.Module:
    """Return a copy with an `Int8Layer` for each key of `ranges`. It shares the float32 weights."""
    result = copy.deepcopy(module, {id(weights): weights for weights in module.parameters()})
    for name, rows in ranges.items():
        layer = result.get_submodule(name)
        assert isinstance(layer, nn.Linear | nn.Conv2d)
        result.set_submodule(name, Int8Layer(layer, torch.tensor(rows)))
    return result


class Int8Layer(nn.Module):
    """A linear layer becomes a 1 x 1 convolution, which OpenVINO runs twice as fast without VNNI."""

    @torch.no_grad()
    def __init__(self, layer: nn.Linear | nn.Conv2d, ranges: Tensor) -> None:
        super().__init__()
        self.is_linear = isinstance(layer, nn.Linear)
        weights = layer.weight[..., None, None] if self.is_linear else layer.weight
        low, mean, high = ranges
        step, zero = _compute_input_grid(low, mean, high, weights)
        levels, unit = _compute_weight_grid(weights * step[:, None, None])
        # The bias absorbs the inputs' zero points, and the mean error of rounding the weights.
        bias = weights.sum((2, 3)) @ mean - (levels * unit).sum((2, 3)) @ (mean / step + zero)
        self.bias = nn.Buffer(bias if layer.bias is None else bias + layer.bias)
        self.levels, self.unit = nn.Buffer(levels.to(torch.int8)), nn.Buffer(unit)
        along_channels = (-1,) if self.is_linear else (-1, 1, 1)
        self.gain, self.zero = nn.Buffer(1 / step.view(along_channels)), nn.Buffer(zero.view(along_channels))
        self.geometry = {key: getattr(layer, key, 1) for key in ("stride", "dilation")}
        self.padding = getattr(layer, "padding", (0, 0))
        self.pads_first = any(self.padding) and bool(zero.any())

    def forward(self, inputs: Tensor) -> Tensor:
        rows, columns = padding = self.padding
        if self.pads_first:
            inputs, padding = functional.pad(inputs, (columns, columns, rows, rows)), (0, 0)
        quantized = torch.fake_quantize_per_tensor_affine(inputs * self.gain + self.zero, 1.0, 0, 0, 255)
        weights = self.levels.float() * self.unit
        if not self.is_linear:
            return functional.conv2d(quantized, weights, self.bias, padding=padding, **self.geometry)
        image = quantized.reshape(1, 1, -1, len(self.gain)).permute(0, 3, 1, 2)
        outputs = functional.conv2d(image, weights, self.bias).permute(0, 2, 3, 1)
        return outputs.reshape(*inputs.shape[:-1], -1)


def _is_worth_quantising(layer: nn.Module) -> bool:
    """Subclasses have their own `forward`, and narrow layers, such as stems and heads, cost little."""
    if type(layer) is nn.Conv2d:
        is_standard = layer.groups == 1 and layer.padding_mode == "zeros" and isinstance(layer.padding, tuple)
        return is_standard and min(layer.in_channels, layer.out_channels) >= _MIN_CHANNEL_COUNT
    return type(layer) is nn.Linear and min(layer.in_features, layer.out_features) >= _MIN_CHANNEL_COUNT


def _compute_input_grid(low: Tensor, mean: Tensor, high: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """Return each input channel's quantization step and zero point.

    A transformer's channels differ greatly in range. As in SmoothQuant (Xiao et al., 2023), half of that
    spread moves into the weights. A narrow channel is padded, mostly on its longer side.
    """
    span = (high - low).clamp(min=_MIN_SPAN_FRACTION * float((high - low).mean()) + 1e-6)
    strength = weights.square().mean((0, 2, 3)).sqrt()
    balance = (span / strength.clamp(min=0.1 * float(strength.mean()) + 1e-12)).sqrt()
    padded_span = balance * (span / balance).max()
    below = torch.where(low < 0, (padded_span - span) * (mean - low) / span - low, 0)
    step = padded_span / 255
    return step, (below / step).round().clamp(0, 255)


def _compute_weight_grid(weights: Tensor) -> tuple[Tensor, Tensor]:
    """Return the integer weights, and each output channel's scale.

    Without VNNI, a processor adds the products of two neighbouring channels in 16 bits, and saturates.
    It cannot while no such pair of weights adds up to more than 128, since 255 x 128 fits.
    """
    even = functional.pad(weights, (0, 0, 0, 0, 0, weights.shape[1] % 2))
    pairs = even[:, ::2] + even[:, 1::2]
    largest = torch.cat([weights, pairs], dim=1).abs().amax((1, 2, 3), keepdim=True)
    unit = largest.clamp(min=1e-20) / 127
    return (weights / unit).round(), unit
