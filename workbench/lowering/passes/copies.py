"""ExecuTorch copies for every view, and each copy that XNNPACK cannot take splits the delegate."""

from torch import fx

from workbench.lowering.passes.graph import Graph, arguments, aten, shape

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


def remove_copies(graph: Graph) -> int:
    """Drop copies that change nothing, and merge chains of views."""
    fired = 0
    while True:
        before = fired
        for node in graph.find():
            if simpler := _without_copy(graph, node):
                graph.replace(node, simpler)
                fired += 1
        if fired == before:
            return fired


def _without_copy(graph: Graph, node: fx.Node) -> fx.Node | None:
    if node.target is aten.masked_fill.Scalar:
        source, mask, _ = arguments(node)
        mask = graph.value(mask)
        return source if mask is not None and not mask.any() and shape(source) == shape(node) else None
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
