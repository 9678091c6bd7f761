"""How an operator computes in int8."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from workbench.lowering.rounding import mean_error, round_kernels

LARGEST_BIAS = 2**30  # which leaves room for the products in an int32


class Grid(NamedTuple):
    """The 256 values of an int8 tensor: `scale * (code - zero_point)`."""

    scale: float
    zero_point: int

    @classmethod
    def over(cls, low: float, high: float) -> "Grid":
        scale = (max(high, 0) - min(low, 0)) / 255
        return cls(scale, round(-128 - min(low, 0) / scale))

    @property
    def limits(self) -> tuple[float, float]:
        return self.scale * (-128 - self.zero_point), self.scale * (127 - self.zero_point)

    def round(self, x: Tensor) -> Tensor:
        return ((x / self.scale).round() * self.scale).clamp(*self.limits)


class Step(NamedTuple):
    """The grids of one operator. A layer with none is dynamic: float in and out, and XNNPACK finds the ranges."""

    operands: Sequence[Grid] = ()  # in the order of the node's inputs
    result: Grid | None = None
    mean: Tensor | None = None  # of each input channel of a layer
    float_input: bool = False  # only the layer's weights are int8


def round_weights(
    weight: Tensor, bias: Tensor, grid: Grid | None, mean: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    """int8 weights, a scale for each output channel, and a bias that cancels the mean error of that rounding."""
    rows = weight.flatten(1)
    scales = (rows.abs().amax(1) / 127).clamp(min=2**-24)
    if grid:
        scales = scales.maximum(bias.abs() / (grid.scale * LARGEST_BIAS))
    exact = rows / scales[:, None]
    codes = torch.from_numpy(round_kernels(exact.reshape(weight.shape).numpy(), 127)).flatten(1)
    if mean is not None:
        errors = exact.sub_(codes).reshape(weight.shape)
        bias = bias + torch.from_numpy(mean_error(errors.numpy(), mean.numpy())) * scales
    return codes.to(torch.int8).reshape(weight.shape), scales, bias
