"""Operators that an ONNX exporter, or a model's author, has spelt out. Whole again, they get their fast forms."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx

from workbench.lowering import calibration
from workbench.lowering.passes.affine import is_linear, weights
from workbench.lowering.passes.graph import Graph, arguments, aten, is_float, rewriting, shape

MIN_SCORES = 2**20  # Attention with fewer stays in the cache as it is spelt.
MOST_BINS = 32  # XNNPACK's softmax makes three calls for each row, which longer rows repay.
SEEN, SAFE = 35, 70  # the largest score in calibration, and that whose exponential is far from the ends of float32


@rewriting(aten.mul.Tensor, aten.matmul.default)
def recognise_idioms(graph: Graph, node: fx.Node) -> fx.Node | None:
    recognise = _gelu if node.target is aten.mul.Tensor else _attention
    return recognise(graph, node) if is_float(node) else None


def _gelu(graph: Graph, node: fx.Node) -> fx.Node | None:
    """0.5 * x * (1 + erf(x / √2)), with its factors in any order."""
    factor, terms = _factors(graph, node, depth=2)
    for source, bracket in (terms, terms[::-1]) if len(terms) == 2 and _is_about(factor, 0.5) else ():
        if bracket.target is not aten.add.Tensor:
            continue
        for erf, one in (bracket.args, bracket.args[::-1]):
            if getattr(erf, "target", None) is aten.erf.default and _is_about(_number(graph, one), 1):
                slope, inner = _factors(graph, erf.args[0], depth=1)
                if inner == [source] and _is_about(slope, 0.5**0.5) and shape(source) == shape(node):
                    return graph.call(aten.gelu.default, source)
    return None


def _attention(graph: Graph, node: fx.Node) -> fx.Node | None:
    """softmax(query @ key * scale) @ value."""
    weights, value = arguments(node)
    if weights.target is not aten.softmax.int or len(weights.users) > 1 or math.prod(shape(weights)) < MIN_SCORES:
        return None
    scale, (scores, *others) = _factors(graph, arguments(weights)[0], depth=1)
    rank = len(shape(weights))
    if others or scores.target is not aten.matmul.default or arguments(weights)[1] % rank != rank - 1 or rank < 3:
        return None
    operands = []
    for operand in arguments(scores):
        factor, terms = _factors(graph, operand, depth=1)
        plain = len(terms) == 1 and shape(terms[0]) == shape(operand)
        operands.append(terms[0] if plain else operand)
        scale *= factor if plain else 1
    query, key = operands
    if not shape(query)[:-2] == shape(key)[:-2] == shape(value)[:-2] == shape(weights)[:-2]:
        return None
    key = graph.permute(key, [*range(rank - 2), rank - 1, rank - 2])
    return graph.call(aten.scaled_dot_product_attention.default, query, key, value, scale=scale)


def _factors(graph: Graph, node: Any, depth: int) -> tuple[float, list[Any]]:
    """A product as one number, and its other factors."""
    if (number := _number(graph, node)) is not None:
        return number, []
    if depth and node.target is aten.div.Tensor and (divisor := _number(graph, node.args[1])):
        factor, terms = _factors(graph, node.args[0], depth - 1)
        return factor / divisor, terms
    if depth and node.target is aten.mul.Tensor:
        (left, first), (right, second) = (_factors(graph, each, depth - 1) for each in node.args)
        return left * right, first + second
    return 1, [node]


def _number(graph: Graph, operand: Any) -> float | None:
    if isinstance(operand, int | float):
        return operand
    return float(value) if (value := graph.value(operand)) is not None and value.numel() == 1 else None


def _is_about(number: float | None, expected: float) -> bool:
    return number is not None and math.isclose(number, expected, rel_tol=1e-3)  # as fp16 holds it


@rewriting(aten.conv2d.default, aten.linear.default)
def average_bins(graph: Graph, layer: fx.Node, samples: Sequence[Sequence[Tensor]]) -> fx.Node | None:
    """The layer sums exponentials, and only its few results are divided. Calibration must show that none overflows."""
    softmax, _, _, *options = arguments(layer)
    if softmax.target is not aten.softmax.int or not (is_linear(layer) and (found := weights(graph, layer))):
        return None
    (scores, dim, _), (weight, bias) = arguments(softmax), found
    (outputs, bins), channel = weight.shape[:2], 1 - weight.ndim
    is_small = outputs < bins <= MOST_BINS
    if dim not in (channel, len(shape(scores)) + channel) or len(softmax.users) > 1 or not is_small:
        return None
    seen = calibration.measure(graph, [scores], samples[:2]).get(scores)
    if seen and seen.highs.maximum(-seen.lows).max() < SEEN:
        powers = graph.call(aten.exp.default, graph.call(aten.clamp.default, scores, -SAFE, SAFE))
        rows = torch.cat([weight + bias.view_as(weight[:, :1]), torch.ones_like(weight[:1])])
        sums = graph.call(layer.target, powers, rows, None, *options)
        parts = graph.narrow(sums, channel, 0, outputs), graph.narrow(sums, channel, outputs, 1)
        return graph.call(aten.div.Tensor, *parts)
    return None
