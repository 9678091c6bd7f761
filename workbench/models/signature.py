"""What an exported file says about itself. It is read in a child process, where a damaged file cannot hurt."""

from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel

from workbench.schema.artifact import TensorSpec
from workbench.system.errors import UnusableModelError


class Signature(BaseModel):
    inputs: list[TensorSpec]
    outputs: list[TensorSpec]
    precision: Literal["fp32", "fp16", "int8"]
    method: str | None = None
    metadata: dict[str, str] = {}
    weight_files: list[str] = []
    delegates: list[str] | None = None
    arena_bytes: int | None = None
    min_score: float | None = None  # of an NMS inside the graph
    refusal: str | None = None

    def __str__(self) -> str:
        return f"inputs [{'; '.join(map(str, self.inputs))}] and outputs [{'; '.join(map(str, self.outputs))}]"


def read_signatures(path: Path) -> list[Signature]:
    """One for an ONNX file, and one for each method of a `.pte` that takes inputs."""
    try:
        return [_onnx(path)] if path.suffix.lower() == ".onnx" else _pte(path)
    except UnusableModelError:
        raise
    except Exception as error:
        raise UnusableModelError(
            f"{path} is truncated, or is no {path.suffix} file ({type(error).__name__})."
        ) from error


def _onnx(path: Path) -> Signature:
    import onnx

    model = onnx.load(path, format="protobuf", load_external_data=False)
    graph = model.graph
    if not graph.output or not model.opset_import:
        raise ValueError("no graph")
    constants = {tensor.name: tensor for tensor in graph.initializer}
    constants |= {node.output[0]: node.attribute[0].t for node in graph.node if node.op_type == "Constant"}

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
    thresholds = [
        float(onnx.numpy_helper.to_array(constants[node.input[4]], str(path.parent)).max())
        for node in graph.node
        if node.op_type == "NonMaxSuppression" and len(node.input) > 4 and node.input[4] in constants
    ]
    return Signature(
        inputs=[spec(value) for value in graph.input if value.name not in constants],
        outputs=[spec(value) for value in graph.output],
        precision="int8" if quantised else "fp16" if onnx.TensorProto.FLOAT16 in weight_types else "fp32",
        metadata={entry.key: entry.value for entry in model.metadata_props},
        weight_files=sorted(weight_files),
        min_score=max(thresholds, default=None),
    )


def _pte(path: Path) -> list[Signature]:
    from workbench.models.pte_signature import read_methods

    return read_methods(path)
