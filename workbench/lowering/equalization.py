"""Even out the channels of the tensors between convolutions, so that one grid serves them all.

ReLU, pooling and addition commute with a positive factor for each channel. So the convolutions that write a tensor can
divide by that factor and those that read it multiply, and the model computes the same (Nagel et al., 2019).
"""

import torch
from torch import Tensor, fx

from workbench.lowering.calibration import Statistics
from workbench.lowering.passes.affine import weights
from workbench.lowering.passes.graph import Graph, arguments, aten, reachable, shape

Factors = dict[tuple[str, int, int], Tensor]
COMMUTING = (aten.relu.default, aten.max_pool2d.default, aten.add.Tensor)
STRENGTH = 0.5  # The readers' weights grow as uneven as the tensor was, so they share the burden.
FLOOR = 0.01  # A channel that calibration saw idle may yet be used.


def equalize(graph: Graph, statistics: dict[fx.Node, Statistics], factors: Factors) -> None:
    """Rescale weights and statistics. Methods that are given the same `factors` keep equal weights."""
    fired, seen = 0, set[fx.Node]()
    convolutions = [node for node in graph.find(aten.conv2d.default) if weights(graph, node)]
    for node in convolutions:
        if node in seen:
            continue
        seen |= (tensors := reachable([node], _tied))
        writers = [each for each in tensors if each.target not in COMMUTING]
        readers = [user for each in tensors for user in each.users if user.target not in COMMUTING]
        if not all(each in convolutions and each in statistics for each in (*writers, *readers)):
            continue
        adds_number = any(each.target is aten.add.Tensor and not isinstance(each.args[1], fx.Node) for each in tensors)
        if adds_number or not all(each in statistics and shape(each)[1:-2] == shape(node)[1:2] for each in tensors):
            continue
        # The tensors whose negative values are needed.
        signed = [each for each in sorted(tensors) if any(user.target is not aten.relu.default for user in each.users)]
        kept = [statistics[each] for each in signed]
        peaks = _profile([each.highs.maximum(-each.lows).amax(0) for each in kept])
        factor = peaks**STRENGTH / _profile([_reliance(graph, each) for each in sorted(readers)]) ** (1 - STRENGTH)
        if not factor.isfinite().all():
            continue
        factor = factors.setdefault((node.meta["module"], fired, len(factor)), factor)
        for writer in writers:
            weight, bias = _parameters(graph, writer)
            _assign(graph, writer, weight / factor.view(-1, 1, 1, 1), bias / factor)
        for reader in readers:
            weight, bias = _parameters(graph, reader)
            grouped = _by_input(graph, reader)
            _assign(graph, reader, (grouped * factor.view(len(grouped), 1, -1, 1)).view_as(weight), bias)
            if (mean := statistics[reader].mean) is not None:
                statistics[reader] = statistics[reader]._replace(mean=mean / factor)
        for each in tensors:
            lows, highs, values, mean = statistics[each]
            statistics[each] = Statistics(lows / factor, highs / factor, values / factor, mean)
        fired += 1


def _tied(node: fx.Node) -> list[fx.Node]:
    """The neighbours that must share `node`'s factors."""
    sources = node.all_input_nodes if node.target in COMMUTING else []
    return sources + [user for user in node.users if user.target in COMMUTING]


def _reliance(graph: Graph, layer: fx.Node) -> Tensor:
    """How large the weights of each input channel are, next to their outputs' largest."""
    sizes = _by_input(graph, layer).abs()
    return (sizes / sizes.amax((2, 3), keepdim=True).clamp(min=1e-30)).square().mean((1, 3)).sqrt().flatten()


def _by_input(graph: Graph, layer: fx.Node) -> Tensor:
    """Weights as (group, output, input, place in the kernel)."""
    return _parameters(graph, layer)[0].flatten(2).unflatten(0, (arguments(layer)[-1], -1))


def _parameters(graph: Graph, layer: fx.Node) -> tuple[Tensor, Tensor]:
    found = weights(graph, layer)
    assert found
    return found


def _profile(sizes: list[Tensor]) -> Tensor:
    """Each channel's size next to the largest channel's, at most over `sizes`."""
    return torch.stack([each / each.max() for each in sizes]).amax(0).clamp(min=FLOOR)


def _assign(graph: Graph, layer: fx.Node, weight: Tensor, bias: Tensor) -> None:
    source, *old = arguments(layer)
    with graph.fx.inserting_before(layer):
        layer.args, layer.kwargs = (source, graph.constant(weight), graph.constant(bias), *old[2:]), {}
    for constant in filter(None, old[:2]):
        graph.discard(constant)
