"""3x3 convolution by Winograd's minimal filtering F(4x4, 3x3) (Lavin and Gray, 2016), as matrix products."""

import math

import torch
from torch import Tensor, fx

from workbench.lowering.convolution_forms import WINOGRAD
from workbench.lowering.passes.affine import weights
from workbench.lowering.passes.graph import Graph, arguments, aten, pair, rewriting, shape
from workbench.lowering.passes.patches import windows

TILE, SPAN = 4, 6  # Each 4x4 tile of the output comes from a 6x6 patch of the input.
MIN_TILES = 16  # With fewer, reading four times the weights costs more than the products save.
INPUT = (
    (4, 0, -5, 0, 1, 0),
    (0, -4, -4, 1, 1, 0),
    (0, 4, -4, -1, 1, 0),
    (0, -2, -1, 2, 1, 0),
    (0, 2, -1, -2, 1, 0),
    (0, 4, 0, -5, 0, 1),
)
FILTER = (
    (1 / 4, 0, 0),
    (-1 / 6, -1 / 6, -1 / 6),
    (-1 / 6, 1 / 6, -1 / 6),
    (1 / 24, 1 / 12, 1 / 6),
    (1 / 24, -1 / 12, 1 / 6),
    (0, 0, 1),
)
OUTPUT = ((1, 1, 1, 1, 1, 0), (0, 1, -1, 2, -2, 0), (0, 1, 1, 4, 4, 0), (0, 1, -1, 8, -8, 1))


def suits_winograd(graph: Graph, node: fx.Node) -> bool:
    if node.target is not aten.conv2d.default or not weights(graph, node) or len(shape(node)) != 4:
        return False
    _, weight, _, stride, padding, dilation, groups = arguments(node)
    batch, _, height, width = shape(node)
    plain = shape(weight)[2:] == [3, 3] and pair(stride) == pair(padding) == pair(dilation) == [1, 1] and groups == 1
    return plain and batch * math.ceil(height / TILE) * math.ceil(width / TILE) >= MIN_TILES


@rewriting(aten.conv2d.default)
def winograd(graph: Graph, node: fx.Node) -> fx.Node | None:
    """A quarter of the multiplications, for more copies and four times the weights."""
    if node.meta.get("form") != WINOGRAD or not suits_winograd(graph, node) or not (found := weights(graph, node)):
        return None
    source, (weight, bias) = arguments(node)[0], found
    batch, _, height, width = shape(node)
    rows, columns = math.ceil(height / TILE), math.ceil(width / TILE)
    patches = windows(graph, source, (SPAN, SPAN), (TILE, TILE), (1, 1), (rows, columns))
    tiles = _convolve(graph, graph.reshape(graph.permute(patches, [2, 4, 0, 1, 3, 5]), [1, SPAN**2, -1]), weight)
    tiles = graph.permute(graph.reshape(tiles, [TILE, TILE, batch, rows, columns, -1]), [2, 3, 0, 4, 1, 5])
    image = graph.reshape(tiles, [batch, rows * TILE, columns * TILE, -1])
    image = graph.narrow(graph.narrow(image, 1, 0, height), 2, 0, width)
    image = graph.call(aten.add.Tensor, image, bias) if bias.any() else image
    return graph.permute(image, [0, 3, 1, 2])


def _convolve(graph: Graph, patches: fx.Node, weight: Tensor) -> fx.Node:
    """From (1, place in the patch, patch and channel) to (1, place in the tile, tile and channel)."""
    outputs, inputs, _, _ = weight.shape
    filters = (_on_both_axes(FILTER) @ weight.permute(2, 3, 1, 0).reshape(9, -1)).reshape(-1, inputs, outputs)
    x = graph.call(aten.bmm.default, _on_both_axes(INPUT), patches)
    x = graph.call(aten.bmm.default, graph.reshape(x, [SPAN**2, -1, inputs]), filters)
    return graph.call(aten.bmm.default, _on_both_axes(OUTPUT), graph.reshape(x, [1, SPAN**2, -1]))


def _on_both_axes(transform: tuple[tuple[float, ...], ...]) -> Tensor:
    matrix = torch.tensor(transform, dtype=torch.float32)
    return torch.kron(matrix, matrix)[None]
