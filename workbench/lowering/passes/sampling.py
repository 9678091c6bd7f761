"""Gathers that copy whole rows, where ExecuTorch's kernels would find each element on its own."""

import math

import torch
from torch import fx

from workbench.lowering.passes.graph import Graph, arguments, aten, is_float, rewriting, shape

BILINEAR = ZERO_PADDING = 0
EXACT_FLOAT_INTEGERS = 2**24


@rewriting(aten.grid_sampler.default, aten.grid_sampler_2d.default, aten.gather.default)
def gather_rows(graph: Graph, node: fx.Node) -> fx.Node | None:
    """Bilinear `grid_sample`, and `gather` by a repeated index, become `index_select`."""
    if node.target is aten.gather.default:
        return _gather(graph, node)
    image, grid, mode, padding, align_corners = arguments(node)
    if (mode, padding) != (BILINEAR, ZERO_PADDING) or len(shape(node)) != 4 or not is_float(node):
        return None
    batch, channels, height, width = shape(image)
    # With one zero before the image and two after it, the four neighbours of any clamped point are in the table.
    stride, area = width + 3, (width + 3) * (height + 3)
    if batch * area > EXACT_FLOAT_INTEGERS:
        return None
    padded = graph.call(aten.constant_pad_nd.default, graph.permute(image, [0, 2, 3, 1]), [0, 0, 1, 2, 1, 2], 0.0)
    wholes, fractions = [], []
    for axis, extent in enumerate((width, height)):
        point = graph.reshape(graph.narrow(grid, 3, axis, 1), [batch, -1])
        point = graph.call(aten.mul.Tensor, point, (extent - align_corners) / 2)
        point = graph.call(aten.clamp.default, graph.call(aten.add.Tensor, point, (extent + 1) / 2), 0, extent + 1)
        wholes.append(graph.call(aten.floor.default, point))
        fractions.append(graph.reshape(graph.call(aten.sub.Tensor, point, wholes[-1]), [-1, 1]))
    corner = graph.call(aten.add.Tensor, wholes[0], graph.call(aten.mul.Tensor, wholes[1], float(stride)))
    table, neighbours = graph.reshape(padded, [-1, channels]), []
    for offset in (0, 1, stride, stride + 1):
        index = graph.call(aten.add.Tensor, corner, torch.arange(batch).float()[:, None] * area + offset)
        index = graph.call(aten._to_copy.default, graph.reshape(index, [-1]), dtype=torch.int64)
        index = graph.call(aten.clamp.default, index, 0, batch * area - 1)  # NaN casts to any integer
        neighbours.append(graph.call(aten.index_select.default, table, 0, index))

    def blend(start: fx.Node, end: fx.Node, fraction: fx.Node) -> fx.Node:
        step = graph.call(aten.mul.Tensor, graph.call(aten.sub.Tensor, end, start), fraction)
        return graph.call(aten.add.Tensor, start, step)

    top, bottom = (blend(neighbours[left], neighbours[left + 1], fractions[0]) for left in (0, 2))
    return graph.permute(graph.reshape(blend(top, bottom, fractions[1]), [*shape(grid)[:3], channels]), [0, 3, 1, 2])


def _gather(graph: Graph, node: fx.Node) -> fx.Node | None:
    source, dim, index, _ = arguments(node)
    if index.target not in (aten.expand.default, aten.repeat.default):
        return None
    index, count, size = index.args[0], shape(node)[dim], shape(source)
    size[dim] = count
    aligned = [1] * (len(size) - len(shape(index))) + shape(index)
    if size != shape(node) or not math.prod(aligned) == aligned[dim] == count:
        return None
    return graph.call(aten.index_select.default, source, dim % len(size), graph.reshape(index, [count]))
