"""A mean over a softmax of a few bins, which is how many detectors give the sides of a box."""

from collections.abc import Sequence

import torch
from torch import Tensor, fx

from workbench.lowering import calibration
from workbench.lowering.passes.affine import is_linear, weights
from workbench.lowering.passes.graph import Graph, arguments, aten, rewriting, shape

MOST_BINS = 32  # XNNPACK's softmax makes three calls for each row, which longer rows repay.
SEEN, SAFE = 35, 70  # the largest score in calibration, and that whose exponential is far from the ends of float32


@rewriting(aten.conv2d.default, aten.linear.default)
def average_bins(graph: Graph, layer: fx.Node, samples: Sequence[Sequence[Tensor]]) -> fx.Node | None:
    """The layer sums exponentials, and only its few results are divided. Calibration must show that none overflows."""
    softmax, _, _, *options = arguments(layer)
    if softmax.target is not aten.softmax.int or not (is_linear(layer) and (found := weights(graph, layer))):
        return None
    (scores, dim, _), (weight, bias) = arguments(softmax), found
    (outputs, bins), channel = weight.shape[:2], 1 - weight.ndim
    is_small = outputs < bins <= MOST_BINS
    if dim not in (channel, len(shape(scores)) + channel) or len(softmax.users) > 1 or not is_small:
        return None
    seen = calibration.measure(graph, [scores], samples[:2]).get(scores)
    if seen and seen.highs.maximum(-seen.lows).max() < SEEN:
        powers = graph.call(aten.exp.default, graph.call(aten.clamp.default, scores, -SAFE, SAFE))
        rows = torch.cat([weight + bias.view_as(weight[:, :1]), torch.ones_like(weight[:1])])
        sums = graph.call(layer.target, powers, rows, None, *options)
        parts = graph.narrow(sums, channel, 0, outputs), graph.narrow(sums, channel, outputs, 1)
        return graph.call(aten.div.Tensor, *parts)
    return None
