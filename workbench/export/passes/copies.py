"""ExecuTorch copies for every view, and each copy that XNNPACK cannot take splits the delegate."""

import operator
from typing import Any

import torch
from torch import fx

from workbench.export.passes.graph import Graph, arguments, aten, is_float, shape

# Each of these returns its input's values whenever it returns its input's shape and type.
IDENTITIES = {
    aten.alias.default,
    aten.clone.default,
    aten.detach.default,
    aten.expand.default,
    aten.repeat.default,
    aten.reshape.default,
    aten.slice.Tensor,
    aten._to_copy.default,
}
SPLITS = {aten.split.Tensor, aten.split_with_sizes.default, aten.chunk.default}
ARITHMETIC = {aten.add.Tensor, aten.sub.Tensor, aten.mul.Tensor, aten.div.Tensor}


def remove_copies(graph: Graph) -> int:
    """Drop copies that change nothing, merge chains of views, and restate the others in XNNPACK's operators."""
    fired = 0
    while True:
        before = fired
        for node in graph.find():
            if (simpler := _without_copy(graph, node) or _delegable(graph, node)) is not None:
                graph.replace(node, simpler)
                fired += 1
        if fired == before:
            return fired


def _without_copy(graph: Graph, node: fx.Node) -> fx.Node | None:
    if node.target not in {*IDENTITIES, aten.permute.default}:
        return None
    source, *rest = arguments(node)
    if node.target is aten.permute.default:
        if source.target is aten.permute.default:
            inner, first = arguments(source)
            return graph.permute(inner, [first[dim] for dim in rest[0]])
        moved = [dim for dim in rest[0] if shape(source)[dim] != 1]
        return graph.reshape(source, shape(node)) if moved == sorted(moved) else None
    if shape(source) == shape(node) and source.meta["val"].dtype == node.meta["val"].dtype:
        # as_strided reads memory, so the copy before it is what fixes its meaning.
        return None if any("as_strided" in str(user.target) for user in node.users) else source
    if node.target is source.target is aten.reshape.default:
        return graph.reshape(arguments(source)[0], shape(node))
    return None


def _delegable(graph: Graph, node: fx.Node) -> fx.Node | None:
    if not is_float(node):
        return None
    args: Any = node.args
    if node.target is aten.select.int:
        source, dim, index = arguments(node)
        return graph.reshape(graph.narrow(source, dim, index % shape(source)[dim], 1), shape(node))
    if node.target is operator.getitem and args[0].target in SPLITS and 0 not in shape(node):
        source, _, dim = arguments(args[0])
        start = sum(part.shape[dim] for part in args[0].meta["val"][: args[1]])
        return graph.narrow(source, dim, start, shape(node)[dim])
    if node.target in ARITHMETIC and is_float(args[0]) and type(args[1]) is int:
        # An integer operand would be cast at run time, outside the delegate.
        return graph.call(node.target, args[0], torch.tensor(float(args[1])), *args[2:], **node.kwargs)
    return None
