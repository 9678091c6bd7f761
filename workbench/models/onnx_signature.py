"""The inputs, outputs, weights and precision of an ONNX file."""

from pathlib import Path
from typing import Any

import onnx

from workbench.models.onnx_threshold import score_threshold
from workbench.models.signature import Signature
from workbench.schema.artifact import TensorSpec
from workbench.schema.precision import FULL
from workbench.system.errors import UnusableModelError

NARROW_FLOATS = {onnx.TensorProto.BFLOAT16: "bf16", onnx.TensorProto.FLOAT16: "fp16"}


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

    weight_files = set()
    for tensor in filter(onnx.external_data_helper.uses_external_data, constants.values()):
        stored = onnx.external_data_helper.ExternalDataInfo(tensor)
        file = path.parent / stored.location
        if Path(stored.location).is_absolute() or ".." in Path(stored.location).parts:
            raise UnusableModelError(f"{path} keeps weights outside its own folder, in {stored.location}.")
        if not file.is_file() or file.stat().st_size < (stored.offset or 0) + (stored.length or 0):
            raise UnusableModelError(f"{path} keeps its weights in {file}, which is missing or truncated.")
        weight_files.add(stored.location)

    weight_types = {tensor.data_type for tensor in constants.values() if len(tensor.dims) > 1}
    quantised = any(word in node.op_type for node in graph.node for word in ("uantize", "Integer", "QLinear"))
    narrow = next((name for kind, name in NARROW_FLOATS.items() if kind in weight_types), FULL)
    signature = Signature(
        inputs=[spec(value) for value in graph.input if value.name not in constants],
        outputs=[spec(value) for value in graph.output],
        precision="int8" if quantised else narrow,
        metadata={entry.key: entry.value for entry in model.metadata_props},
        weight_files=sorted(weight_files),
        min_score=score_threshold(graph, constants, path.parent),
    )
    return [signature]


def _tensor(value: onnx.AttributeProto) -> onnx.TensorProto:
    if value.name == "value_float":
        return onnx.helper.make_tensor("", onnx.TensorProto.FLOAT, [], [value.f])
    return value.t
