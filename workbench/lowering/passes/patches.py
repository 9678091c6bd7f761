"""Convolution as a linear layer on patches, for CPUs on which XNNPACK's own convolution is slow."""

import math
from collections.abc import Collection, Sequence

from torch import fx

from workbench.lowering.passes.affine import weights
from workbench.lowering.passes.graph import Graph, arguments, aten, pair, shape

MIN_CHANNELS = 16  # With fewer, overlapping patches are copied in pieces too short to pay.


def suits_patches(graph: Graph, node: fx.Node) -> bool:
    if node.target is not aten.conv2d.default or not weights(graph, node) or len(shape(node)) != 4:
        return False
    _, weight, _, stride, _, dilation, groups = arguments(node)
    (_, channels, *kernel), stride = shape(weight), pair(stride)
    already_a_product = [*kernel, *stride] == [1, 1, 1, 1]
    too_short = (kernel[0] > stride[0] or kernel[1] > stride[1]) and channels < MIN_CHANNELS
    return groups == 1 and pair(dilation) == [1, 1] and not (already_a_product or too_short)


def multiply_patches(graph: Graph, layers: Collection[fx.Node]) -> int:
    """The same multiplications in XNNPACK's matrix kernel, for a copy of each patch."""
    fired = 0
    for node in graph.find(aten.conv2d.default):
        if node not in layers or not suits_patches(graph, node) or not (found := weights(graph, node)):
            continue
        (source, _, _, stride, padding, *_), (weight, bias) = arguments(node), found
        batch, _, *counts = shape(node)
        kernel, stride = weight.shape[2:], pair(stride)
        patches = graph.permute(windows(graph, source, kernel, stride, pair(padding), counts), [0, 1, 3, 2, 4, 5])
        matrix = weight.permute(0, 2, 3, 1).flatten(1)
        pixels = graph.call(aten.linear.default, graph.reshape(patches, [batch, *counts, -1]), matrix, bias)
        graph.replace(node, graph.permute(pixels, [0, 3, 1, 2]))
        fired += 1
    return fired


def windows(
    graph: Graph,
    image: fx.Node,
    kernel: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    counts: Sequence[int],
) -> fx.Node:
    """The windows of an NCHW image, as (batch, row, row in the window, column, column in the window, channel).

    XNNPACK slices only with a step of one. So each axis is cut into blocks of one stride, and a window joins a few.
    """
    batch, channels, *sides = shape(image)
    blocks = [count + math.ceil(size / step) - 1 for count, size, step in zip(counts, kernel, stride, strict=True)]
    lengths = [count * step for count, step in zip(blocks, stride, strict=True)]
    bottom, right = (max(0, length - side - pad) for length, side, pad in zip(lengths, sides, padding, strict=True))
    x = graph.permute(image, [0, 2, 3, 1])
    if any(margins := [0, 0, padding[1], right, padding[0], bottom]):
        x = graph.call(aten.constant_pad_nd.default, x, margins, 0.0)
    x = graph.narrow(graph.narrow(x, 1, 0, lengths[0]), 2, 0, lengths[1])
    x = graph.reshape(x, [batch, blocks[0], stride[0], blocks[1], stride[1], channels])
    for axis, count, size, step in zip((1, 3), counts, kernel, stride, strict=True):
        parts = [graph.narrow(x, axis + 1, 0, min(step, size - start)) for start in range(0, size, step)]
        x = graph.cat([graph.narrow(part, axis, block, count) for block, part in enumerate(parts)], axis + 1)
    return x
