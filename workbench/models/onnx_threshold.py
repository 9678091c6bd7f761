"""The score below which an ONNX graph drops its detections."""

import math
from collections.abc import Callable, Mapping
from pathlib import Path

import onnx

from workbench.models.onnx_weights import embed_weights

# Operators that give some of their first input's values, and those that also mask or join detections.
PICKERS = {"Cast", "Flatten", "Gather", "Identity", "Reshape", "Slice", "Split", "Squeeze", "Transpose", "Unsqueeze"}
CARRIERS = PICKERS | {"Compress", "Concat", "Expand", "GatherElements", "GatherND", "Mul", "Pad", "ScatterND"}
CARRIERS |= {"TopK", "Where"}
ABOVE, BELOW = ("Greater", "GreaterOrEqual"), ("Less", "LessOrEqual")


def score_threshold(graph: onnx.GraphProto, constants: Mapping[str, onnx.TensorProto], path: Path) -> float | None:
    """That of an NMS node, or a fraction that values must pass on their way to an output. None if there is neither."""
    producers = {name: node for node in graph.node for name in node.output}

    def sources(passes: Callable[[onnx.NodeProto], bool]) -> set[str]:
        found = {value.name for value in graph.output}
        for node in reversed(graph.node):
            if passes(node) and not found.isdisjoint(node.output):
                found.update(node.input)
        return found

    def fraction(name: str) -> float | None:
        while name not in constants and name in producers and producers[name].op_type in ("Cast", "Identity"):
            name = producers[name].input[0]
        if name not in constants or not constants[name].data_type or math.prod(constants[name].dims) != 1:
            return None
        embed_weights(constants[name], path)
        value = round(float(onnx.numpy_helper.to_array(constants[name]).item()), 4)
        return value if 0 < value < 1 else None

    # Masks and anchors are compared with constants too, but their values do not come out.
    returned, used = sources(lambda node: node.op_type in CARRIERS), sources(lambda node: True)

    def comes_out(name: str) -> bool:
        while name not in returned and name in producers and producers[name].op_type in PICKERS:
            name = producers[name].input[0]
        return name in returned and name in producers and name not in constants

    negated = {
        node.input[0]
        for node in graph.node
        if node.op_type == "Not" or (node.op_type == "Where" and node.input[2] not in constants)
    }
    limits = []
    for node in (node for node in graph.node if not used.isdisjoint(node.output)):
        if node.op_type == "NonMaxSuppression":
            limits += node.input[4:]
        elif node.op_type in ABOVE + BELOW:
            high, low = node.input if node.op_type in ABOVE else reversed(node.input)
            if comes_out(high):
                limits.append(low)
            elif comes_out(low) and node.output[0] in negated:
                limits.append(high)
    return max(filter(None, map(fraction, limits)), default=None)
