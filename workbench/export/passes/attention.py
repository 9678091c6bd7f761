"""Attention in the operators that XNNPACK runs."""

import math

import torch
from torch import Tensor, fx

from workbench.export.passes.affine import rescaled
from workbench.export.passes.graph import Graph, arguments, aten, is_float, shape


def plain_attention(graph: Graph) -> int:
    """Attention becomes bmm, softmax, bmm, without the default guard against fully masked rows."""
    fired = 0
    for node in graph.find(aten.scaled_dot_product_attention.default):
        query, key, value, mask, dropout, causal, scale, _ = arguments(node)
        *batch, rows, depth = shape(query)
        if dropout or causal or not is_float(node) or not batch == shape(key)[:-2] == shape(value)[:-2]:
            continue
        bias = torch.zeros(()) if mask is None else _additive(graph.value(mask))
        if bias is None:
            continue
        factor = torch.tensor(depth**-0.5 if scale is None else scale)
        query = rescaled(graph, query, factor, torch.zeros(())) or graph.call(aten.mul.Tensor, query, factor)
        key = graph.permute(key, [*range(len(batch)), len(batch) + 1, len(batch)])
        scores = graph.call(aten.bmm.default, _stacked(graph, query), _stacked(graph, key))
        if bias.any():
            scores = _stacked(graph, graph.call(aten.add.Tensor, graph.reshape(scores, [*batch, rows, -1]), bias))
        mixed = graph.call(aten.bmm.default, graph.call(aten.softmax.int, scores, -1), _stacked(graph, value))
        graph.replace(node, graph.reshape(mixed, shape(node)))
        fired += 1
    return fired


def _additive(mask: Tensor | None) -> Tensor | None:
    """A constant mask as a term of the scores, unless it hides a whole row."""
    if mask is not None and mask.dtype == torch.bool:
        mask = torch.where(mask, 0.0, -math.inf)
    return None if mask is None or mask.isneginf().all(-1).any() else mask


def _stacked(graph: Graph, matrices: fx.Node) -> fx.Node:
    *batch, rows, columns = shape(matrices)
    return graph.reshape(matrices, [math.prod(batch), rows, columns])
