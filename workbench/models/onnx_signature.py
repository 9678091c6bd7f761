"""The inputs, outputs, weights and precision of an ONNX file."""

import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import onnx

from workbench.device.schema.artifact import TensorSpec
from workbench.device.schema.precision import FULL
from workbench.models.onnx_threshold import score_threshold
from workbench.models.onnx_weights import tensors_of, weight_file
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
        min_score=score_threshold(graph, constants, path),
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
