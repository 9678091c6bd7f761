"""3x3 convolution by Winograd's minimal filtering (Lavin and Gray, 2016), as matrix products."""

import math, os

import torch
from torch import Tensor, fx

from workbench.export.passes.affine import weights
from workbench.export.passes.graph import Graph, arguments, aten, pair, shape

# For each side of an output tile: the transforms of the input, of the filter and of the output.
TRANSFORMS = {
    2: (
        [[1, 0, -1, 0], [0, 1, 1, 0], [0, -1, 1, 0], [0, 1, 0, -1]],
        [[1, 0, 0], [1 / 2, 1 / 2, 1 / 2], [1 / 2, -1 / 2, 1 / 2], [0, 0, 1]],
        [[1, 1, 1, 0], [0, 1, -1, -1]],
    ),
    4: (
        [[4,0,-5,0,1,0],[0,-4,-4,1,1,0],[0,4,-4,-1,1,0],[0,-2,-1,2,1,0],[0,2,-1,-2,1,0],[0,4,0,-5,0,1]],
        [[1/4,0,0],[-1/6,-1/6,-1/6],[-1/6,1/6,-1/6],[1/24,1/12,1/6],[1/24,-1/12,1/6],[0,0,1]],
        [[1,1,1,1,1,0],[0,1,-1,2,-2,0],[0,1,1,4,4,0],[0,1,-1,8,-8,1]],
    ),
}
MODE=[4,0]

def winograd(graph: Graph, min_channels: float) -> int:
    fired = 0
    for node in graph.find(aten.conv2d.default):
        source, _, _, stride, padding, dilation, groups = arguments(node)
        if not (found := weights(graph, node)) or len(shape(node)) != 4:
            continue
        weight, bias = found
        plain = pair(stride) == pair(padding) == pair(dilation) == [1, 1] and groups == 1
        if plain and weight.shape[2:] == (3, 3) and min(weight.shape[:2]) >= min_channels:
            graph.replace(node, _convolve(graph, source, weight, bias, MODE[0]))
            fired += 1
    return fired


def _convolve(graph: Graph, source: fx.Node, weight: Tensor, bias: Tensor, tile: int) -> fx.Node:
    batch, channels, height, width = shape(source)
    rows, columns, span = math.ceil(height / tile), math.ceil(width / tile), tile + 2
    of_input, of_filter, of_output = (torch.tensor(matrix, dtype=torch.float32) for matrix in TRANSFORMS[tile])
    x = graph.permute(source, [0, 2, 3, 1])
    if MODE[1]:
        def band(n, e):
            m = torch.zeros(span, n, n*tile+2)
            for i in range(n): m[:, i, i*tile:i*tile+span] = of_input
            return m.reshape(1, span*n, -1)[..., 1:e+1]
        x = graph.call(aten.matmul.default, band(rows, height), graph.reshape(x, [batch, height, -1]))
        x = graph.call(aten.matmul.default, band(columns, width), graph.reshape(x, [-1, width, channels]))
        x = graph.permute(graph.reshape(x, [batch, span, rows, span, columns, channels]), [1,3,0,2,4,5])
    else:
        margins = [0, 0, 1, (columns + 1) * tile - width - 1, 1, (rows + 1) * tile - height - 1]
        x = graph.call(aten.constant_pad_nd.default, x, margins, 0.0)
        x = graph.reshape(x, [batch, rows + 1, tile, columns + 1, tile, channels])
        for axis, count in ((1, rows), (3, columns)):
            overlap = graph.narrow(graph.narrow(x, axis + 1, 0, 2), axis, 1, count)
            x = graph.cat([graph.narrow(x, axis, 0, count), overlap], axis + 1)
        x = graph.reshape(graph.permute(x, [2, 4, 0, 1, 3, 5]), [1, span**2, -1])
        x = graph.call(aten.matmul.default, torch.kron(of_input, of_input)[None], x)
    filters = (torch.kron(of_filter, of_filter) @ weight.permute(2, 3, 1, 0).reshape(9, -1)).unflatten(1, (channels, -1))
    x = graph.call(aten.matmul.default, graph.reshape(x, [span**2, -1, channels]), filters)
    x = graph.call(aten.matmul.default, torch.kron(of_output, of_output)[None], graph.reshape(x, [1, span**2, -1]))
    x = graph.permute(graph.reshape(x, [tile, tile, batch, rows, columns, -1]), [2, 3, 0, 4, 1, 5])
    x = graph.reshape(x, [batch, rows * tile, columns * tile, -1])
    x = graph.narrow(graph.narrow(x, 1, 0, height), 2, 0, width)
    return graph.permute(graph.call(aten.add.Tensor, x, bias) if bias.any() else x, [0, 3, 1, 2])
