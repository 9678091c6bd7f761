"""Rounding to int8, for any runtime."""

from typing import Any, NamedTuple

import numpy as np

LARGEST_BIAS = 2**30  # in steps of a layer's sums, which leaves room for the products in an int32


class Grid(NamedTuple):
    """The 256 values of an int8 tensor: `scale * (code - zero_point)`."""

    scale: float
    zero_point: int

    @classmethod
    def over(cls, low: float, high: float) -> "Grid":
        scale = (max(high, 0) - min(low, 0)) / 255 or 1e-6
        return cls(scale, round(-min(low, 0) / scale) - 128)

    @property
    def limits(self) -> tuple[float, float]:
        return self.scale * (-128 - self.zero_point), self.scale * (127 - self.zero_point)

    def round(self, x: Any) -> Any:
        return ((x / self.scale).round() * self.scale).clip(*self.limits)


def round_kernels(exact: np.ndarray, largest: int) -> np.ndarray:
    """Round so that each kernel's errors sum to under a half. Neighbouring pixels are alike, so such errors cancel.

    `exact` is (output, input, ...), in steps of the grid.
    """
    kernels = exact.reshape(-1, exact[0, 0].size)
    codes = np.rint(kernels)
    if kernels.shape[1] > 1:
        errors = kernels - codes
        excess = np.rint(errors.sum(1, keepdims=True))
        order = np.argsort(-errors * np.sign(excess), 1, kind="stable")  # first, the cheapest to round the other way
        codes[np.arange(len(codes))[:, None], order] += (np.arange(kernels.shape[1]) < abs(excess)) * np.sign(excess)
    return codes.clip(-largest, largest).reshape(exact.shape)


def mean_error(errors: np.ndarray, mean_input: np.ndarray) -> np.ndarray:
    """What the errors of its weights add to each output channel on average, which the bias can take up."""
    groups = mean_input.reshape(-1, errors.shape[1], 1)
    return (errors.reshape(len(groups), -1, errors.shape[1], errors[0, 0].size).sum(3) @ groups).ravel()
