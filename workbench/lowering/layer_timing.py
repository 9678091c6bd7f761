"""Which form each of a model's layers should take on this CPU, found by timing the layer in each.

No form wins everywhere. Winograd's needs many channels, patches pay where XNNPACK's own convolution is slow, and
without VNNI the integer kernels win on narrow layers and lose on wide ones.
"""

import contextlib
import math
import statistics
import time
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import torch
from executorch.extension.pybindings import portable_lib
from torch import fx

from workbench.device.system.quiet import cores_to_myself
from workbench.lowering.convolution_forms import DIRECT, INTEGERS, ON_PATCHES, WEIGHTS_ONLY, WINOGRAD, WINOGRAD_FROM
from workbench.lowering.passes.affine import weights
from workbench.lowering.passes.copies import remove_copies
from workbench.lowering.passes.graph import Graph, arguments, aten, pair, shape
from workbench.lowering.passes.patches import multiply_patches, suits_patches
from workbench.lowering.passes.winograd import suits_winograd, winograd
from workbench.lowering.xnnpack import execution, regions
from workbench.lowering.xnnpack.operators import is_linear, is_supported
from workbench.lowering.xnnpack.quantization import Grid, Step

ROUNDS = 15
MARGIN = 0.95  # A later form makes a larger file, so it has to win by more than noise.
INTEGER_MARGIN = 0.85  # Leaving int8 also costs the conversions around the layer.
SIZE_PRICE = 0.05  # of an int8 model's time, which a form must also save for adding the float model's size to the file
BYTES_PER_WEIGHT = {INTEGERS: 1, WEIGHTS_ONLY: 1, DIRECT: 4, ON_PATCHES: 4, WINOGRAD: 16}
MIN_SHARE = 0.004  # of the model's multiplications, in all layers of one shape. Less is not worth timing.
MIN_MULTIPLICATIONS = 2**22  # in one layer. Smaller ones drown in the time of the call.
ANY_GRID = Grid(0.1, 0)


class Layer(NamedTuple):
    """All that decides the time of a convolution or, with a weight of two axes, of a linear layer."""

    source: tuple[int, ...]
    weight: tuple[int, ...]
    stride: tuple[int, ...] = (1, 1)
    padding: tuple[int, ...] = (0, 0)
    dilation: tuple[int, ...] = (1, 1)
    groups: int = 1

    @classmethod
    def of(cls, node: fx.Node) -> "Layer":
        source, weight, _, *options = arguments(node)
        extents: list[Any] = [tuple(pair(extent)) for extent in options[:3]]
        return cls(tuple(shape(source)), tuple(shape(weight)), *extents, *options[3:])

    def form_by_rule(self, rule: str) -> str:
        graph, node = self.alone()
        if suits_winograd(graph, node) and min(self.weight[:2]) >= WINOGRAD_FROM[rule]:
            return WINOGRAD
        return ON_PATCHES if rule == ON_PATCHES and suits_patches(graph, node) else DIRECT

    def alone(self) -> tuple[Graph, fx.Node]:
        """A graph that blows one pixel up to the layer's input, and keeps one of its output.

        So the layer's own tensors lie in the delegate, in its own type and channels last, as they do in a model.
        """
        graph, channel = Graph(), 1 if len(self.weight) == 4 else len(self.source) - 1
        size = [side for axis, side in enumerate(self.source) if axis != channel]
        pixel = graph.placeholder([1] * len(size) + [self.source[channel]])
        widths = [0, 0, *(width for side in reversed(size) for width in (0, side - 1))]
        source = graph.call(aten.constant_pad_nd.default, pixel, widths, 0.0)
        parameters = [torch.full(self.weight, 0.01), torch.ones(self.weight[0])]
        if len(self.weight) == 4:
            source = graph.permute(source, [0, 3, 1, 2])
            node = graph.call(aten.conv2d.default, source, *parameters, *map(list, self[2:5]), self.groups)
        else:
            node = graph.call(aten.linear.default, source, *parameters)
        kept = node
        for axis in set(range(len(self.source))) - {channel}:
            kept = graph.narrow(kept, axis, 0, 1)
        graph.fx.output([kept])
        return graph, node


Trial = tuple[Layer, str]


def layers_of(graph: Graph) -> list[fx.Node]:
    return [node for node in graph.find() if weights(graph, node) and is_supported(graph, node)]


def measured_forms(graph: Graph, int8: bool, threads: int) -> dict[fx.Node, str]:
    """A form for each layer. One that is too small to time takes the form that is usual in this model."""
    nodes, work = layers_of(graph), Counter[Layer]()
    each_work = {node: math.prod(shape(node)) * math.prod(Layer.of(node).weight[1:]) for node in nodes}
    for node in nodes:
        work[Layer.of(node)] += each_work[node]
    candidates = {
        Layer.of(node): forms
        for node in nodes
        if each_work[node] >= MIN_MULTIPLICATIONS and work[Layer.of(node)] >= MIN_SHARE * work.total()
        if len(forms := _candidates(graph, node, int8)) > 1
    }
    seconds = time_forms([(layer, form) for layer, forms in candidates.items() for form in forms], threads)
    if int8:
        seconds = _with_price_of_size(seconds, Counter(map(Layer.of, nodes)))
    chosen = {layer: fastest({form: seconds[layer, form] for form in forms}) for layer, forms in candidates.items()}
    in_integers = sum(work[layer] for layer, form in chosen.items() if form == INTEGERS)
    mostly_integers = int8 and 2 * in_integers >= sum(work[layer] for layer in chosen)

    def usual(node: fx.Node) -> str:
        return INTEGERS if mostly_integers else WEIGHTS_ONLY if int8 and is_linear(node) else DIRECT

    return {node: chosen.get(Layer.of(node)) or usual(node) for node in nodes}


def _with_price_of_size(seconds: Mapping[Trial, float], counts: Counter[Layer]) -> dict[Trial, float]:
    """Otherwise a few wide layers in Winograd's form, for 1% of the time, make an int8 file as large as a float one."""
    whole_time = sum(count * seconds.get((layer, INTEGERS), 0) for layer, count in counts.items())
    float_size = BYTES_PER_WEIGHT[DIRECT] * sum(count * math.prod(layer.weight) for layer, count in counts.items())
    return {
        (layer, form): spent + SIZE_PRICE * whole_time * BYTES_PER_WEIGHT[form] * math.prod(layer.weight) / float_size
        for (layer, form), spent in seconds.items()
    }


def _candidates(graph: Graph, node: fx.Node, int8: bool) -> list[str]:
    """In the order of their files' sizes."""
    forms = {INTEGERS: int8, WEIGHTS_ONLY: int8 and is_linear(node), DIRECT: True}
    forms |= {ON_PATCHES: suits_patches(graph, node), WINOGRAD: suits_winograd(graph, node)}
    return [form for form, possible in forms.items() if possible]


def fastest(seconds: Mapping[str, float]) -> str:
    best, *others = seconds
    for form in others:
        if seconds[form] < (INTEGER_MARGIN if best == INTEGERS else MARGIN) * seconds[best]:
            best = form
    return best


def time_forms(trials: Collection[Trial], threads: int) -> dict[Trial, float]:
    """Median seconds. All take turns, so that each finds its weights out of the cache, as it would in a model."""
    before, samples = portable_lib._threadpool_get_thread_count(), defaultdict(list)
    portable_lib._unsafe_reset_threadpool(threads)
    loaded = {trial: _loaded(*trial) for trial in trials}
    with cores_to_myself() if loaded else contextlib.nullcontext():
        for _ in range(ROUNDS):
            for trial, region in loaded.items():
                started = time.perf_counter()
                region.method._method.execute()
                samples[trial].append(time.perf_counter() - started)
    loaded.clear()  # They hold the pool that is about to go.
    portable_lib._unsafe_reset_threadpool(before)
    return {trial: statistics.median(seconds) for trial, seconds in samples.items()}


def _loaded(layer: Layer, form: str) -> Any:
    graph, node = layer.alone()
    steps = {}
    if form == WINOGRAD:
        winograd(graph, [node])
    elif form == ON_PATCHES:
        multiply_patches(graph, [node])
    elif form == INTEGERS and len(layer.weight) == 4:
        steps = {each: Step([ANY_GRID], ANY_GRID) for each in graph.find()}
    elif form != DIRECT:
        steps = {node: Step(float_input=form == WEIGHTS_ONLY)}
    remove_copies(graph)
    pixel = torch.zeros(shape(next(iter(graph.fx.nodes))))
    delegates = regions.extract(graph, steps)
    module = execution.as_module(graph, delegates)
    module(pixel)  # which leaves the inputs in place
    return module.region_0
