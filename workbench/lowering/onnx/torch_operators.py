"""ONNX operators in PyTorch. Each takes its inputs in order, and its attributes by ONNX's names, from opset 13 on.

An input that fixes a shape arrives as plain Python values, and STATIC_FROM says which those are. A function names
every attribute that it implements or that changes nothing, with ONNX's default. Only those of PLACING may take any.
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

# Where these take each value from has too many variants to list, and PyTorch's differ from ONNX's in odd corners.
# So each such node is tried against ONNX Runtime.
PLACING = ("AveragePool", "ConvTranspose", "GridSample", "MaxPool", "Pad", "Resize", "Slice")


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


def _conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    group: int = 1,
    strides: Any = None,
    dilations: Any = None,
    pads: Any = None,
    auto_pad: str = "NOTSET",
    kernel_shape: Any = None,
) -> Tensor:
    ones = [1] * (x.ndim - 2)
    spans = [(side - 1) * dilation + 1 for side, dilation in zip(weight.shape[2:], dilations or ones, strict=True)]
    x, padding = _evenly_padded(x, _margins(x, spans, strides or ones, pads, auto_pad), 0)
    return getattr(F, f"conv{len(ones)}d")(x, weight, bias, strides or ones, padding, dilations or ones, group)


def _conv_transpose(x: Tensor, weight: Tensor, bias: Tensor | None = None, *, group: int = 1, **window: Any) -> Tensor:
    margins = window.get("pads", [0, 0])[:2], window.get("output_padding", 0)
    return F.conv_transpose2d(x, weight, bias, window.get("strides", 1), *margins, group, window.get("dilations", 1))


def _pool(kind: str, x: Tensor, *, kernel_shape: list[int], ceil_mode: int = 0, **window: Any) -> Tensor:
    strides, counts_pads = window.get("strides", [1] * len(kernel_shape)), bool(window.get("count_include_pad"))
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
    target: dict[str, Any] = {"size": whole[2:]} if sizes else {"scale_factor": whole[2:]}
    if mode != "nearest":
        name = {"linear": "bilinear", "cubic": "bicubic"}[mode]
        return F.interpolate(x, **target, mode=name, align_corners=frame == "align_corners")
    factors = np.array(np.divide(whole, x.shape) if sizes else whole, np.float32)
    if frame != "asymmetric" or not np.any(factors % 1):
        return F.interpolate(x, **target)
    for axis in (2, 3):  # PyTorch multiplies by the inverse of the factor, which now and then rounds to a neighbour.
        length = whole[axis] if sizes else int(factors[axis] * x.shape[axis])
        x = x.index_select(axis, torch.tensor(np.arange(length, dtype=np.float32) / factors[axis]).long())
    return x


def _slice(x: Tensor, starts: list[int], ends: list[int], axes: Any = None, steps: Any = None) -> Tensor:
    for start, end, axis, step in zip(starts, ends, axes or range(x.ndim), steps or [1] * x.ndim, strict=False):
        kept = range(x.shape[axis])[max(start, -x.shape[axis]) : end : step]
        if step > 0:
            x = torch.ops.aten.slice(x, axis % x.ndim, kept.start, kept.stop, step)
        else:
            x = x.index_select(axis, torch.tensor(kept, dtype=torch.int64))
    return x


def _split(x: Tensor, split: Any = None, *, axis: int = 0, num_outputs: int) -> Sequence[Tensor]:
    return x.split(split or math.ceil(x.shape[axis] / num_outputs), axis)


def _gather(x: Tensor, indices: Tensor | int, *, axis: int = 0) -> Tensor:
    if isinstance(indices, int):
        return x.select(axis, indices)
    axis %= x.ndim
    flat = indices.flatten()
    rows = x.index_select(axis, torch.where(flat < 0, flat + x.shape[axis], flat).long())  # some count from the end
    return rows.reshape(*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :])


def _unsqueeze(x: Tensor, axes: list[int] | int) -> Tensor:
    rank = x.ndim + np.size(axes)
    return functools.reduce(torch.unsqueeze, sorted(axis % rank for axis in np.ravel(axes).tolist()), x)


def _reshape(x: Tensor, shape: list[int], *, allowzero: int = 0) -> Tensor:
    return x.reshape([side if side or allowzero else x.shape[axis] for axis, side in enumerate(shape)])


def _reduction(reduce: Callable[[Tensor, list[int]], Tensor]) -> Callable[..., Tensor]:
    """`reduce` keeps the axes. They are an attribute up to opset 17, and an input from then on."""

    def operator(x: Tensor, axes: Any = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0) -> Tensor:
        if not axes and noop_with_empty_axes == 1:
            return x
        result = reduce(x, axes := axes or list(range(x.ndim)))
        return result if keepdims == 1 else result.squeeze(axes)

    return operator


def _gemm(
    a: Tensor, b: Tensor, c: Any = None, *, alpha: float = 1, beta: float = 1, transA: int = 0, transB: int = 0
) -> Tensor:
    product = alpha * ((a.T if transA else a) @ (b.T if transB else b))
    return product if c is None else product + beta * c


def _grid_sample(x: Tensor, grid: Tensor, *, mode: str = "linear", padding_mode: str = "zeros", **how: int) -> Tensor:
    name = {"linear": "bilinear", "cubic": "bicubic"}.get(mode, mode)
    return F.grid_sample(x, grid, name, padding_mode, bool(how.get("align_corners")))


def _layer_norm(x: Tensor, gain: Tensor, bias: Any = None, *, axis: int = -1, epsilon: float = 1e-5) -> Tensor:
    return F.layer_norm(x, x.shape[axis:], gain, bias, epsilon)


def _clip(x: Tensor, low: Any = None, high: Any = None) -> Tensor:
    limits = [each if each is None else np.ravel(each)[0].item() for each in (low, high)]
    return x if limits == [None, None] else x.clamp(*limits)


_SAME_NAME = "Abs Add Ceil Cos Erf Exp Floor Greater IsNaN Less Log MatMul Mul Neg Reciprocal Relu Round Sigmoid"
_SAME_NAME += " Sign Sin Sqrt Sub Tanh Where"
OPERATORS: dict[str, Callable[..., Any]] = {name: getattr(torch, name.lower()) for name in _SAME_NAME.split()} | {
    "And": torch.logical_and,
    "ArgMax": lambda x, axis=0, keepdims=1: x.argmax(axis, keepdims == 1),
    "AveragePool": functools.partial(_pool, "avg"),
    "BatchNormalization": lambda x, gain, bias, mean, variance, epsilon=1e-5, momentum=0.9: F.batch_norm(
        x, mean, variance, gain, bias, eps=epsilon
    ),
    "Cast": lambda x, to: x.to(torch.from_numpy(np.zeros(0, onnx.helper.tensor_dtype_to_np_dtype(to))).dtype),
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
    "GatherND": lambda x, indices: x[indices.unbind(-1)],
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
    "Max": lambda *operands: functools.reduce(torch.maximum, operands),
    "MaxPool": functools.partial(_pool, "max"),
    "Min": lambda *operands: functools.reduce(torch.minimum, operands),
    "Mod": lambda a, b, fmod=0: (torch.fmod if fmod else torch.remainder)(a, b),
    "Not": torch.logical_not,
    "Or": torch.logical_or,
    "PRelu": lambda x, slope: x.relu() + slope * x.clamp(max=0),
    "Pad": _pad,
    "Pow": lambda x, exponent: torch.pow(x, exponent).to(x.dtype),
    "Range": torch.arange,
    "ReduceMax": _reduction(lambda x, axes: x.amax(axes, True)),
    "ReduceMean": _reduction(lambda x, axes: x.mean(axes, True)),
    "ReduceMin": _reduction(lambda x, axes: x.amin(axes, True)),
    "ReduceProd": _reduction(lambda x, axes: functools.reduce(lambda part, axis: part.prod(axis, True), axes, x)),
    "ReduceSum": _reduction(lambda x, axes: x.sum(axes, True)),
    "Reshape": _reshape,
    "Resize": _resize,
    "ScatterND": lambda x, indices, updates: x.index_put(indices.unbind(-1), updates),
    "Shape": lambda x, start=0, end=None: torch.tensor(x.shape[start:end], dtype=torch.int64),
    "Slice": _slice,
    "Softmax": lambda x, axis=-1: x.softmax(axis),
    "Softplus": F.softplus,
    "Split": _split,
    "Squeeze": lambda x, axes=None: x.squeeze(axes) if axes else x.squeeze(),
    "Sum": lambda *operands: functools.reduce(torch.add, operands),
    "Tile": lambda x, repeats: x.repeat(repeats),
    "TopK": lambda x, k, axis=-1, largest=1, sorted=1: tuple(x.topk(int(np.ravel(k)[0]), axis, largest == 1)),
    "Transpose": lambda x, perm=None: x.permute(perm or list(reversed(range(x.ndim)))),
    "Unsqueeze": _unsqueeze,
    "Xor": torch.logical_xor,
}
# The first input that must be a constant. All later ones must be too.
_AFTER_THE_FIRST = "Clip Expand Pad Reshape Resize Slice Split Squeeze Tile TopK Unsqueeze"
STATIC_FROM = {name: 1 for name in OPERATORS if name in _AFTER_THE_FIRST.split() or name.startswith("Reduce")}
STATIC_FROM |= {"ConstantOfShape": 0, "Range": 0}
# These take a second input that is one constant number as a number, for which PyTorch has faster forms.
NUMBER_SECOND = ("Gather", "Pow")
