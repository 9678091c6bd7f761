"""The inputs, outputs, weights, precision and score threshold of an ONNX file."""

import math
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

import onnx
from onnx.external_data_helper import ExternalDataInfo, uses_external_data

from workbench.device.schema.artifact import TensorSpec
from workbench.device.schema.format import FULL
from workbench.device.system.errors import UnusableModelError
from workbench.models.signature import Signature

NARROWEST_FIRST = ("int2", "int4", "fp4", "fp8", "int8", "bf16", "fp16")
# ONNX's names for types. int8 shows by its operators, because tables of indices are stored in 8 bits too.
WEIGHT_TYPES = {
    "int2": "INT2",
    "int4": "INT4",
    "fp4": "FLOAT4",
    "fp8": "FLOAT8",
    "bf16": "BFLOAT16",
    "fp16": r"\bFLOAT16",
}
# Operators that give some of their first input's values, and those that also mask or join detections.
PICKERS = {"Cast", "Flatten", "Gather", "Identity", "Reshape", "Slice", "Split", "Squeeze", "Transpose", "Unsqueeze"}
CARRIERS = PICKERS | {"Compress", "Concat", "Expand", "GatherElements", "GatherND", "Mul", "Pad", "ScatterND"}
CARRIERS |= {"TopK", "Where"}
ABOVE, BELOW = ("Greater", "GreaterOrEqual"), ("Less", "LessOrEqual")


def read(path: Path) -> list[Signature]:
    model = onnx.load(path, format="protobuf", load_external_data=False)
    graph = model.graph
    if not graph.output or not model.opset_import:
        raise ValueError("no graph")
    constants = {tensor.name: tensor for tensor in graph.initializer}
    constants |= {node.output[0]: _tensor(node.attribute[0]) for node in graph.node if node.op_type == "Constant"}

    def spec(value: Any) -> TensorSpec:
        tensor = value.type.tensor_type
        shape = tuple(side.dim_value if side.dim_value > 0 else None for side in tensor.shape.dim)
        return TensorSpec(
            name=value.name, shape=shape, dtype=onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type).name
        )

    weight_files = {name for tensor in tensors_of(graph) if (name := weight_file(tensor, path))}
    nodes = list(_nodes(graph))
    signature = Signature(
        inputs=[spec(value) for value in graph.input if value.name not in constants],
        outputs=[spec(value) for value in graph.output],
        precision=_precision(nodes, constants.values()),
        metadata={entry.key: entry.value for entry in model.metadata_props},
        weight_files=sorted(weight_files),
        min_score=_score_threshold(graph, constants, path),
        has_nms=any(node.op_type == "NonMaxSuppression" for node in nodes),
    )
    return [signature]


def _nodes(graph: onnx.GraphProto) -> Iterator[onnx.NodeProto]:
    """With those of its branches and loops."""
    for node in graph.node:
        yield node
        for attribute in node.attribute:
            yield from _nodes(attribute.g)


def _precision(nodes: list[onnx.NodeProto], constants: Collection[onnx.TensorProto]) -> str:
    """The narrowest that its weights or its operators have."""
    kinds = " ".join({onnx.TensorProto.DataType.Name(tensor.data_type) for tensor in constants if len(tensor.dims) > 1})
    found = {name for name, pattern in WEIGHT_TYPES.items() if re.search(pattern, kinds)}
    for node in nodes:
        if node.op_type in ("MatMulNBits", "MatMulBnb4", "MatMulFpQ4"):  # whose weights are packed into bytes
            bits = next((attribute.i for attribute in node.attribute if attribute.name == "bits"), 4)
            found.add("int8" if bits > 4 else "int4" if bits > 2 else "int2")
        elif re.search("uantize|Integer|^Q[A-Z]", node.op_type):
            found.add("int8")
    return next((name for name in NARROWEST_FIRST if name in found), FULL)


def _tensor(value: onnx.AttributeProto) -> onnx.TensorProto:
    if value.name == "value_float":
        return onnx.helper.make_tensor("", onnx.TensorProto.FLOAT, [], [value.f])
    return value.t


def _score_threshold(graph: onnx.GraphProto, constants: Mapping[str, onnx.TensorProto], path: Path) -> float | None:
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


def tensors_of(graph: onnx.GraphProto) -> Iterator[onnx.TensorProto]:
    """Its weights and constants, with those of its branches and loops."""
    yield from graph.initializer
    for attribute in (attribute for node in graph.node for attribute in node.attribute):
        yield from [attribute.t] if attribute.HasField("t") else tensors_of(attribute.g)


def weight_file(tensor: onnx.TensorProto, model: Path) -> str | None:
    """Its name from the model's folder, once it is known to be there."""
    if not uses_external_data(tensor):
        return None
    stored = ExternalDataInfo(tensor)
    file = model.parent / stored.location
    if Path(stored.location).is_absolute() or ".." in Path(stored.location).parts:
        raise UnusableModelError(f"{model} keeps weights outside its own folder, in {stored.location}.")
    if not file.is_file() or file.stat().st_size < (stored.offset or 0) + (stored.length or 0):
        raise UnusableModelError(f"{model} keeps its weights in {file}, which is missing or truncated.")
    return stored.location


def embed_weights(tensor: onnx.TensorProto, model: Path) -> None:
    """ONNX's own loader refuses a file behind a link, which is how the hub's cache holds every file."""
    if name := weight_file(tensor, model):
        stored = ExternalDataInfo(tensor)
        with (model.parent / name).open("rb") as file:
            file.seek(stored.offset or 0)
            tensor.raw_data = file.read(stored.length or -1)
        tensor.ClearField("external_data")
        tensor.ClearField("data_location")
