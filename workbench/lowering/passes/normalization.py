"""Layer norm in the operators that XNNPACK runs."""

import math

from workbench.lowering.passes.graph import Graph, arguments, aten, is_float, shape


def expand_layer_norm(graph: Graph) -> int:
    """ExecuTorch's own kernel uses one thread and splits the delegate. Spelt out, the gain and bias can also fold."""
    fired = 0
    for node in graph.find(aten.layer_norm.default):
        source, features, gain, bias, epsilon, _ = arguments(node)
        if not is_float(node):
            continue
        rows = graph.reshape(source, [*shape(node)[: -len(features)], math.prod(features)])
        centred = graph.call(aten.sub.Tensor, rows, graph.call(aten.mean.dim, rows, [-1], True))
        variance = graph.call(aten.mean.dim, graph.call(aten.square.default, centred), [-1], True)
        scale = graph.call(aten.rsqrt.default, graph.call(aten.add.Tensor, variance, epsilon))
        result = graph.reshape(graph.call(aten.mul.Tensor, centred, scale), shape(node))
        for operator, operand in ((aten.mul.Tensor, gain), (aten.add.Tensor, bias)):
            result = result if operand is None else graph.call(operator, result, operand)
        graph.replace(node, result)
        fired += 1
    return fired
