"""Attention in the operators that XNNPACK runs."""

import math

import torch
from torch import Tensor, fx

from workbench.lowering.passes.affine import rescaled
from workbench.lowering.passes.graph import Graph, arguments, aten, is_float, rewriting, shape

CACHED_SCORES = 2**20  # Heads are taken in groups whose scores stay in the cache between the three steps.


@rewriting(aten.scaled_dot_product_attention.default)
def plain_attention(graph: Graph, node: fx.Node) -> fx.Node | None:
    """Attention becomes bmm, softmax, bmm, without the default guard against fully masked rows."""
    query, key, value, mask, dropout, causal, scale, _ = arguments(node)
    *batch, _, depth = shape(query)
    if dropout or causal or not is_float(node) or not batch == shape(key)[:-2] == shape(value)[:-2]:
        return None
    bias = torch.zeros(()) if mask is None else _additive(graph.value(mask))
    if bias is None:
        return None
    factor = torch.tensor(depth**-0.5 if scale is None else scale)
    query = rescaled(graph, query, factor, torch.zeros(())) or graph.call(aten.mul.Tensor, query, factor)
    return graph.reshape(_attend(graph, query, key, value, bias), shape(node))


def _additive(mask: Tensor | None) -> Tensor | None:
    """A constant mask as a term of the scores, unless it hides a whole row."""
    if mask is not None and mask.dtype == torch.bool:
        mask = torch.where(mask, 0.0, -math.inf)
    return None if mask is None or mask.isneginf().all(-1).any() else mask


def _attend(graph: Graph, query: fx.Node, key: fx.Node, value: fx.Node, bias: Tensor) -> fx.Node:
    *batch, rows, _ = shape(query)
    count, columns = math.prod(batch), shape(key)[-2]
    query, key, value = (graph.reshape(each, [count, *shape(each)[-2:]]) for each in (query, key, value))
    bias = bias.reshape([1] * (len(batch) + 2 - bias.ndim) + list(bias.shape))
    if math.prod(bias.shape[:-2]) > 1:
        bias = bias.expand(*batch, -1, -1)
    bias = bias.reshape(-1, *bias.shape[-2:])
    step = max(1, CACHED_SCORES // (rows * columns))
    parts = []
    for start in range(0, count, step):
        queries, keys, values = (graph.narrow(each, 0, start, min(step, count - start)) for each in (query, key, value))
        scores = graph.call(aten.bmm.default, queries, graph.permute(keys, [0, 2, 1]))
        if bias.any():
            scores = graph.call(aten.add.Tensor, scores, bias if len(bias) == 1 else bias[start : start + step])
        parts.append(graph.call(aten.bmm.default, graph.call(aten.softmax.int, scores, -1), values))
    return graph.cat(parts, 0)
