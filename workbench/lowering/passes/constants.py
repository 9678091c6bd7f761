"""Compute at export time whatever does not depend on the input's values."""

import operator
from typing import Any

import torch
from torch import Tensor, fx

from workbench.lowering.passes.graph import Graph, aten, shape

SHAPE_READERS = {
    aten.zeros_like.default,
    aten.ones_like.default,
    aten.full_like.default,
    aten.new_zeros.default,
    aten.new_ones.default,
    aten.new_full.default,
}


def fold_constants(graph: Graph) -> int:
    """Masks, position embeddings, anchors and slices of weights become constants."""
    fired = 0
    for node in graph.find():
        index = None
        call: Any = node
        if node.target is operator.getitem:
            call, index = node.args
        if not isinstance(node.meta["val"], Tensor) or not _is_repeatable(call):
            continue
        values = {source: graph.value(source) for source in call.all_input_nodes}
        if call.target in SHAPE_READERS:
            source = call.all_input_nodes[0]
            values[source] = torch.empty(shape(source), dtype=source.meta["val"].dtype)
        if any(value is None for value in values.values()):
            continue
        args, kwargs = fx.node.map_arg((call.args, call.kwargs), values.__getitem__)
        result = call.target(*args, **kwargs)
        graph.replace(node, graph.constant(result if index is None else result[index]))
        fired += 1
    return fired


def _is_repeatable(node: fx.Node) -> bool:
    target = node.target
    if not isinstance(target, torch._ops.OpOverload) or target.namespace != "aten":
        return False
    return torch.Tag.nondeterministic_seeded not in target.tags
