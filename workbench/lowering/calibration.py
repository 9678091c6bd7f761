"""What a graph's tensors hold on sample inputs."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx
from torch.nn import functional as F

from workbench.lowering.passes.graph import Graph, aten
from workbench.lowering.xnnpack.operators import LAYERS

DRAWS = 2**16  # values kept of each tensor, over all samples


class Statistics(NamedTuple):
    lows: Tensor  # (sample, channel)
    highs: Tensor
    values: Tensor  # (row drawn at random, channel)
    mean: Tensor | None  # of each input channel, for a layer


def fitted(samples: Sequence[Tensor], example: Tensor) -> list[Tensor]:
    """The samples that are shaped like `example`, and images of another size resized to it."""
    return [
        sample if sample.shape == example.shape else F.interpolate(sample, example.shape[2:], mode="bilinear")
        for sample in samples
        if sample.shape == example.shape
        or (sample.ndim == example.ndim == 4 and sample.shape[:2] == example.shape[:2] and sample.is_floating_point())
    ]


def measure(graph: Graph, nodes: Collection[fx.Node], samples: Sequence[Sequence[Tensor]]) -> dict[fx.Node, Statistics]:
    seen: dict[fx.Node, list[tuple[Tensor, ...]]] = defaultdict(list)
    means = defaultdict(list)
    generator = torch.Generator().manual_seed(0)

    class Recorder(fx.Interpreter):
        def run_node(self, node: fx.Node) -> Any:
            x = super().run_node(node)
            if node.target is aten.conv2d.default and x.ndim == 4:  # which is faster, and the layers after it keep it
                x = x.contiguous(memory_format=torch.channels_last)
            if node in nodes:
                rows = torch.atleast_2d(x.movedim(1, -1) if x.ndim == 4 else x).flatten(0, -2)
                drawn = torch.randint(len(rows), [DRAWS // len(samples) // rows.shape[1] + 1], generator=generator)
                seen[node].append((rows.amin(0)[None], rows.amax(0)[None], rows[drawn]))
                if node.target in LAYERS:
                    source = self.env[node.all_input_nodes[0]][None]
                    channel = source.ndim - (1 if node.target is aten.linear.default else 3)
                    means[node].append(source.mean([axis for axis in range(source.ndim) if axis != channel]))
            return x

        def fetch_attr(self, target: str) -> Any:
            return graph.attributes[target]

    for inputs in samples:
        Recorder(torch.nn.Module(), graph=graph.fx).run(*inputs)
    statistics = {}
    for node, records in seen.items():
        lows, highs, values = map(torch.cat, zip(*records, strict=True))
        statistics[node] = Statistics(lows, highs, values, torch.stack(means[node]).mean(0) if node in means else None)
    return statistics
