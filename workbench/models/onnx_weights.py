"""The weights that an ONNX file keeps in other files."""

from collections.abc import Iterator
from pathlib import Path

import onnx
from onnx.external_data_helper import ExternalDataInfo, uses_external_data

from workbench.device.system.errors import UnusableModelError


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
