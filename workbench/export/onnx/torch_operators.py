"""ONNX operators in PyTorch. Each takes its inputs in order, and its attributes by ONNX's names, from opset 13 on.

An input that fixes a shape arrives as plain Python values, and STATIC_FROM says which those are.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx
import torch
from torch import Tensor
from torch.nn import functional as F


class UnsupportedError(Exception):
    """A form of an operator that has no counterpart here."""


def _dtype(to: int) -> torch.dtype:
    return torch.from_numpy(np.zeros(0, onnx.helper.tensor_dtype_to_np_dtype(to))).dtype


def _margins(
    x: Tensor, spans: Sequence[int], strides: Sequence[int], pads: Sequence[int] | None, auto_pad: str
) -> list[int]:
    """Before each spatial axis, and then after each."""
    if not auto_pad.startswith("SAME"):
        return list(pads or [0] * 2 * len(spans))
    sides = zip(x.shape[2:], spans, strides, strict=True)
    totals = [max(0, (math.ceil(side / stride) - 1) * stride + span - side) for side, span, stride in sides]
    less, more = [total // 2 for total in totals], [total - total // 2 for total in totals]
    return less + more if auto_pad == "SAME_UPPER" else more + less


def _pad(x: Tensor, pads: Sequence[int], value: Any = None, axes: Any = None, mode: str = "constant") -> Tensor:
    axes = [axis % x.ndim for axis in axes or range(x.ndim)]
    widths = dict(zip(axes, zip(pads[: len(axes)], pads[len(axes) :], strict=True), strict=True))
    first = min((axis for axis in axes if any(widths[axis])), default=x.ndim)
    last_first = [width for axis in reversed(range(first, x.ndim)) for width in widths.get(axis, (0, 0))]
    if mode == "constant":
        return F.pad(x, last_first, value=np.ravel(value or 0)[0].item()) if last_first else x
    return F.pad(x, last_first, {"edge": "replicate", "wrap": "circular"}.get(mode, mode))


def _evenly_padded(x: Tensor, margins: list[int], filling: float) -> tuple[Tensor, list[int]]:
    """PyTorch's layers pad both sides alike, so anything else is done before them."""
    before, after = margins[: len(margins) // 2], margins[len(margins) // 2 :]
    return (x, before) if before == after else (_pad(x, margins, filling, range(2, x.ndim)), [0] * len(before))


def _conv(x: Tensor, weight: Tensor, bias: Tensor | None = None, *, group: int = 1, **window: Any) -> Tensor:
    ones = [1] * (x.ndim - 2)
    strides, dilations = window.get("strides", ones), window.get("dilations", ones)
    spans = [(side - 1) * dilation + 1 for side, dilation in zip(weight.shape[2:], dilations, strict=True)]
    x, padding = _evenly_padded(x, _margins(x, spans, strides, window.get("pads"), window.get("auto_pad", "")), 0)
    return getattr(F, f"conv{len(ones)}d")(x, weight, bias, strides, padding, dilations, group)


def _conv_transpose(x: Tensor, weight: Tensor, bias: Tensor | None = None, *, group: int = 1, **window: Any) -> Tensor:
    pads = window.get("pads", [0] * 4)
    if x.ndim != 4 or pads[:2] != pads[2:] or "output_shape" in window or window.get("auto_pad", "").startswith("SAME"):
        raise UnsupportedError("uneven padding")
    options = [window.get("strides", 1), pads[:2], window.get("output_padding", 0), group, window.get("dilations", 1)]
    return F.conv_transpose2d(x, weight, bias, *options)


def _pool(kind: str, x: Tensor, *, kernel_shape: list[int], ceil_mode: int = 0, **window: Any) -> Tensor:
    strides, counts_pads = window.get("strides", [1] * len(kernel_shape)), bool(window.get("count_include_pad"))
    if set(window.get("dilations", [1])) != {1}:
        raise UnsupportedError("dilations")
    margins = _margins(x, kernel_shape, strides, window.get("pads"), window.get("auto_pad", ""))
    padded, padding = _evenly_padded(x, margins, torch.finfo(x.dtype).min if kind == "max" else 0)
    pool = functools.partial(getattr(F, f"{kind}_pool{len(kernel_shape)}d"), ceil_mode=bool(ceil_mode))
    if kind == "max":
        return pool(padded, kernel_shape, strides, padding)
    mean = pool(padded, kernel_shape, strides, padding, count_include_pad=counts_pads)
    if padded is x or counts_pads:
        return mean
    return mean / pool(_evenly_padded(torch.ones_like(x), margins, 0)[0], kernel_shape, strides)


def _resize(x: Tensor, roi: Any = None, scales: Any = None, sizes: Any = None, **how: Any) -> Tensor:
    mode, frame = how.get("mode", "nearest"), how.get("coordinate_transformation_mode", "half_pixel")
    given = dict(zip((axis % x.ndim for axis in how.get("axes", range(x.ndim))), sizes or scales, strict=True))
    whole = [given.get(axis, x.shape[axis] if sizes else 1) for axis in range(x.ndim)]
    if x.ndim != 4 or whole[:2] != (list(x.shape[:2]) if sizes else [1, 1]) or how.get("antialias"):
        raise UnsupportedError("antialiasing, or other axes than height and width")
    target: dict[str, Any] = {"size": whole[2:]} if sizes else {"scale_factor": whole[2:]}
    if mode == "nearest":
        factors = [new / old for new, old in zip(whole[2:], x.shape[2:], strict=True)] if sizes else whole[2:]
        floors = (frame, how.get("nearest_mode")) == ("asymmetric", "floor")
        centred = "half_pixel" in frame and how.get("nearest_mode", "round").startswith("round")
        if floors or (centred and all(factor % 1 == 0 for factor in factors)):
            return F.interpolate(x, **target)
    elif frame in ("half_pixel", "pytorch_half_pixel", "align_corners"):
        name = {"linear": "bilinear", "cubic": "bicubic"}[mode]
        return F.interpolate(x, **target, mode=name, align_corners=frame == "align_corners")
    raise UnsupportedError(f"{mode} and {frame}")


def _slice(x: Tensor, starts: list[int], ends: list[int], axes: Any = None, steps: Any = None) -> Tensor:
    for start, end, axis, step in zip(starts, ends, axes or range(x.ndim), steps or [1] * x.ndim, strict=False):
        kept = range(x.shape[axis])[start:end:step]
        if step > 0:
            x = torch.ops.aten.slice(x, axis % x.ndim, kept.start, kept.stop, step)
        else:
            x = x.index_select(axis, torch.tensor(kept, dtype=torch.int64))
    return x


def _split(x: Tensor, split: Any = None, *, axis: int = 0, num_outputs: int) -> Sequence[Tensor]:
    return x.split(split or math.ceil(x.shape[axis] / num_outputs), axis)


def _from_the_start(indices: Tensor, length: int) -> Tensor:
    """ONNX lets an index count from the end."""
    return torch.where(indices < 0, indices + length, indices).long()


def _gather(x: Tensor, indices: Tensor | int, *, axis: int = 0) -> Tensor:
    if isinstance(indices, int):
        return x.select(axis, indices)
    axis %= x.ndim
    rows = x.index_select(axis, _from_the_start(indices.flatten(), x.shape[axis]))
    return rows.reshape(*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :])


def _gather_nd(x: Tensor, indices: Tensor, *, batch_dims: int = 0) -> Tensor:
    if batch_dims:
        raise UnsupportedError("batch_dims")
    return x[indices.unbind(-1)]


def _scatter_nd(x: Tensor, indices: Tensor, updates: Tensor, *, reduction: str = "none") -> Tensor:
    if reduction != "none":
        raise UnsupportedError("a reduction")
    return x.index_put(indices.unbind(-1), updates)


def _unsqueeze(x: Tensor, axes: list[int] | int) -> Tensor:
    rank = x.ndim + np.size(axes)
    return functools.reduce(torch.unsqueeze, sorted(axis % rank for axis in np.ravel(axes).tolist()), x)


def _reshape(x: Tensor, shape: list[int], *, allowzero: int = 0) -> Tensor:
    return x.reshape([side if side or allowzero else x.shape[axis] for axis, side in enumerate(shape)])


def _reduction(reduce: Callable[[Tensor, list[int]], Tensor]) -> Callable[..., Tensor]:
    """`reduce` keeps the axes. They are an attribute up to opset 17, and an input from then on."""

    def operator(x: Tensor, axes: Any = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0) -> Tensor:
        if not axes and noop_with_empty_axes:
            return x
        result = reduce(x, axes := axes or list(range(x.ndim)))
        return result if keepdims else result.squeeze(axes)

    return operator


def _gemm(a: Tensor, b: Tensor, c: Tensor | None = None, *, alpha: float = 1, beta: float = 1, **turned: int) -> Tensor:
    product = alpha * ((a.T if turned.get("transA") else a) @ (b.T if turned.get("transB") else b))
    return product if c is None else product + beta * c


def _grid_sample(x: Tensor, grid: Tensor, *, mode: str = "linear", padding_mode: str = "zeros", **how: int) -> Tensor:
    name = {"linear": "bilinear", "cubic": "bicubic"}.get(mode, mode)
    return F.grid_sample(x, grid, name, padding_mode, bool(how.get("align_corners")))


def _layer_norm(x: Tensor, gain: Tensor, bias: Tensor | None = None, *, axis: int = -1, **how: Any) -> Tensor:
    return F.layer_norm(x, x.shape[axis:], gain, bias, how.get("epsilon", 1e-5))


def _clip(x: Tensor, low: Any = None, high: Any = None) -> Tensor:
    return (
        x
        if low is high is None
        else x.clamp(*(each if each is None else np.ravel(each)[0].item() for each in (low, high)))
    )


def _joining(operator: Callable[[Tensor, Tensor], Tensor]) -> Callable[..., Tensor]:
    return lambda *operands: functools.reduce(operator, operands)


_SAME_NAME = "Abs Add Ceil Cos Erf Exp Floor Greater IsNaN Less Log MatMul Mul Neg Pow Reciprocal Relu Round Sigmoid"
_SAME_NAME += " Sign Sin Sqrt Sub Tanh Where"
OPERATORS: dict[str, Callable[..., Any]] = {name: getattr(torch, name.lower()) for name in _SAME_NAME.split()} | {
    "And": torch.logical_and,
    "ArgMax": lambda x, axis=0, keepdims=1, select_last_index=0: x.argmax(axis, bool(keepdims)),
    "AveragePool": functools.partial(_pool, "avg"),
    "BatchNormalization": lambda x, gain, bias, mean, variance, epsilon=1e-5, **_: F.batch_norm(
        x, mean, variance, gain, bias, eps=epsilon
    ),
    "Cast": lambda x, to, **_: x.to(_dtype(to)),
    "Clip": _clip,
    "Concat": lambda *parts, axis: torch.cat(parts, axis),
    "ConstantOfShape": lambda shape, value=None: (torch.zeros(1) if value is None else value)[0].expand(shape),
    "Conv": _conv,
    "ConvTranspose": _conv_transpose,
    "Div": lambda a, b: a / b if a.is_floating_point() else torch.div(a, b, rounding_mode="trunc"),
    "Einsum": lambda *operands, equation: torch.einsum(equation, *operands),
    "Elu": lambda x, alpha=1.0: F.elu(x, alpha),
    "Equal": torch.eq,
    "Expand": lambda x, shape: x.expand(torch.broadcast_shapes(x.shape, shape)),
    "Flatten": lambda x, axis=1: x.reshape(math.prod(x.shape[:axis]), -1),
    "Gather": _gather,
    "GatherElements": lambda x, indices, axis=0: x.gather(axis, indices.long()),
    "GatherND": _gather_nd,
    "Gelu": lambda x, approximate="none": F.gelu(x, approximate=approximate),
    "Gemm": _gemm,
    "GlobalAveragePool": lambda x: x.flatten(2).mean(2).reshape(*x.shape[:2], *[1] * (x.ndim - 2)),
    "GreaterOrEqual": torch.ge,
    "GridSample": _grid_sample,
    "HardSigmoid": lambda x, alpha=0.2, beta=0.5: (x * alpha + beta).clamp(0, 1),
    "HardSwish": F.hardswish,
    "Identity": lambda x: x,
    "InstanceNormalization": lambda x, gain, bias, epsilon=1e-5: F.group_norm(x, len(gain), gain, bias, epsilon),
    "LayerNormalization": _layer_norm,
    "LeakyRelu": lambda x, alpha=0.01: F.leaky_relu(x, alpha),
    "LessOrEqual": torch.le,
    "Max": _joining(torch.maximum),
    "MaxPool": functools.partial(_pool, "max"),
    "Min": _joining(torch.minimum),
    "Mod": lambda a, b, fmod=0: (torch.fmod if fmod else torch.remainder)(a, b),
    "Not": torch.logical_not,
    "Or": torch.logical_or,
    "PRelu": lambda x, slope: x.relu() + slope * x.clamp(max=0),
    "Pad": _pad,
    "Range": torch.arange,
    "ReduceMax": _reduction(lambda x, axes: x.amax(axes, True)),
    "ReduceMean": _reduction(lambda x, axes: x.mean(axes, True)),
    "ReduceMin": _reduction(lambda x, axes: x.amin(axes, True)),
    "ReduceProd": _reduction(lambda x, axes: functools.reduce(lambda part, axis: part.prod(axis, True), axes, x)),
    "ReduceSum": _reduction(lambda x, axes: x.sum(axes, True)),
    "Reshape": _reshape,
    "Resize": _resize,
    "ScatterND": _scatter_nd,
    "Shape": lambda x, start=0, end=None: torch.tensor(x.shape[start:end], dtype=torch.int64),
    "Slice": _slice,
    "Softmax": lambda x, axis=-1: x.softmax(axis),
    "Softplus": F.softplus,
    "Split": _split,
    "Squeeze": lambda x, axes=None: x.squeeze() if axes is None else x.squeeze(axes),
    "Sum": _joining(torch.add),
    "Tile": lambda x, repeats: x.repeat(repeats),
    "TopK": lambda x, k, axis=-1, largest=1, **_: tuple(x.topk(int(np.ravel(k)[0]), axis, bool(largest))),
    "Transpose": lambda x, perm=None: x.permute(perm or list(reversed(range(x.ndim)))),
    "Unsqueeze": _unsqueeze,
}
# The first input that must be a constant. All later ones must be too.
_AFTER_THE_FIRST = "Clip Expand Pad Reshape Resize Slice Split Squeeze Tile TopK Unsqueeze"
STATIC_FROM = {name: 1 for name in OPERATORS if name in _AFTER_THE_FIRST.split() or name.startswith("Reduce")}
STATIC_FROM |= {"ConstantOfShape": 0, "Range": 0}
# These take a second input that is one constant number as a number, for which PyTorch has faster forms.
NUMBER_SECOND = ("Gather", "Pow")
