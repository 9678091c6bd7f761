"""int8 linear layers and convolutions, through torchao's PT2E flow.

Weights have a scale for each output channel. XNNPACK finds the range of each input as it runs, and everything between
the layers stays in float.
"""

from collections import Counter
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.utils._pytree import tree_leaves
from torchao.quantization.pt2e import PerChannelMinMaxObserver, PlaceholderObserver
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e
from torchao.quantization.pt2e.quantizer import QuantizationAnnotation, QuantizationSpec, Quantizer

from workbench.lowering.passes.affine import weights
from workbench.lowering.passes.graph import Graph, arguments, aten, pair, shape
from workbench.lowering.xnnpack.operators import LAYERS, is_supported
from workbench.system.errors import InputError

HEAD_DEPTH = 3  # The usual box head has three layers.
MIN_CHANNELS = 16  # Fewer do not average out rounding, and gain little time.


def quantize(graph: Graph, example: tuple[Tensor, ...], calibration: Sequence[Tensor]) -> Counter[str]:
    """Give the layers of `graph` int8 weights, and count those quantised and those left in float.

    The samples that are shaped like `example` measure the mean error of each layer, which its bias then cancels.
    """
    _pointwise_as_linear(graph)
    layers = [node for node in graph.find(*LAYERS) if weights(graph, node) and is_supported(graph, node)]
    wide = [node for node in layers if min(shape(arguments(node)[1])[:2]) >= MIN_CHANNELS]
    heads = _heads(graph)
    # A model that is all head is quantised whole: a file called int8 must not be plain float.
    chosen = {node.name for node in [node for node in wide if node not in heads] or wide or layers}
    if not chosen:
        raise InputError("This model has no convolution or linear layer to quantise. Use fp32.")

    module = prepare_pt2e(graph.module(), _Layers(chosen))
    samples = [(sample, *example[1:]) for sample in calibration if sample.shape == example[0].shape]
    for inputs in samples or [example]:
        module(*inputs)
    means = {n.name: module.get_submodule(n.args[0].target).mean() for n in module.graph.nodes if n.name in chosen}
    module = convert_pt2e(module)

    rounded = {node.name: node.args[1] for node in module.graph.nodes if node.name in chosen}
    for node in graph.find(*LAYERS):
        if node.name in chosen and (found := weights(graph, node)):
            weight, bias = found
            dequantize = rounded[node.name]
            operands = fx.node.map_arg(dequantize.args, lambda constant: getattr(module, str(constant.target)))
            if samples:
                bias = bias + _response(weight - dequantize.target(*operands), means[node.name])
            source, _, _, *options = arguments(node)
            graph.replace(
                node, graph.call(node.target, source, graph.call(dequantize.target, *operands), bias, *options)
            )
    return Counter(int8_layers=len(chosen), float_layers=len(layers) - len(chosen), calibration_images=len(samples))


def _pointwise_as_linear(graph: Graph) -> None:
    """A linear layer gets a range for each pixel, where a convolution has one for the whole image."""
    for node in graph.find(aten.conv2d.default):
        source, _, _, stride, padding, _, groups = arguments(node)
        if not (found := weights(graph, node)) or len(shape(node)) != 4:
            continue
        weight, bias = found
        if weight.shape[2:] == (1, 1) and pair(stride) == [1, 1] and pair(padding) == [0, 0] and groups == 1:
            pixels = graph.call(aten.linear.default, graph.permute(source, [0, 2, 3, 1]), weight.flatten(1), bias)
            graph.replace(node, graph.permute(pixels, [0, 3, 1, 2]))


def _heads(graph: Graph) -> set[fx.Node]:
    """The last layers before an output, an index or a sampling position, back to the nearest normalisation."""
    allowance: Counter[fx.Node] = Counter()
    heads = set()
    for node in reversed(graph.fx.nodes):
        left = allowance[node]
        values = [leaf for leaf in tree_leaves(node.meta.get("val")) if isinstance(leaf, Tensor)]
        if node.op == "output" or any(not value.is_floating_point() for value in values):
            left = HEAD_DEPTH
        elif node.target is aten.grid_sampler.default:
            allowance[node.all_input_nodes[-1]] = HEAD_DEPTH
        if node.target is aten.layer_norm.default or any(n.target is aten.rsqrt.default for n in node.all_input_nodes):
            continue
        if left and node.target in LAYERS:
            heads.add(node)
            left -= 1
        for source in node.all_input_nodes:
            allowance[source] = max(allowance[source], left)
    return heads


def _response(weight: Tensor, mean: Tensor) -> Tensor:
    """What a layer with no bias gives for an input that equals `mean` everywhere."""
    groups = len(mean) // weight.shape[1]
    matrices = weight.reshape(groups, len(weight) // groups, weight.shape[1], -1).sum(-1)
    return (matrices @ mean.reshape(groups, -1, 1)).flatten()


class _MeanObserver(PlaceholderObserver):
    """Marks an input as quantised at run time, and records the mean of each of its channels."""

    def __init__(self, channel: int, **options: Any) -> None:
        super().__init__(**options)
        self.channel = channel
        self.means: list[Tensor] = []

    def forward(self, x: Tensor) -> Tensor:
        self.means.append(x.movedim(self.channel, -1).reshape(-1, x.shape[self.channel]).mean(0))
        return x

    def mean(self) -> Tensor:
        return torch.stack(self.means).mean(0)


class _Layers(Quantizer):
    def __init__(self, names: Collection[str]) -> None:
        super().__init__()
        self.names = names

    def annotate(self, model: fx.GraphModule) -> fx.GraphModule:
        observer = PerChannelMinMaxObserver.with_args(eps=2**-24)
        weight = QuantizationSpec(torch.int8, observer, -127, 127, torch.per_channel_symmetric, ch_axis=0)
        for node in model.graph.nodes:
            if node.name in self.names:
                observer = _MeanObserver.with_args(channel=-1 if node.target is aten.linear.default else 1)
                source = QuantizationSpec(torch.int8, observer, -128, 127, torch.per_tensor_affine, is_dynamic=True)
                node.meta["quantization_annotation"] = QuantizationAnnotation(
                    {node.args[0]: source, node.args[1]: weight}, allow_implicit_sharing=False, _annotated=True
                )
        return model

    def validate(self, model: fx.GraphModule) -> None:
        """Only layers that XNNPACK takes were chosen."""
