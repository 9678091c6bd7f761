"""Float ONNX files: reading one, and writing one from a PyTorch module."""

from pathlib import Path

import onnx

from workbench.device.detector import Arrays
from workbench.lowering.onnx.graph_tools import plain_float
from workbench.models.onnx_signature import embed_weights, tensors_of


def load_float(path: Path, example: Arrays) -> onnx.ModelProto:
    model = onnx.load(path, format="protobuf", load_external_data=False)
    for tensor in tensors_of(model.graph):
        embed_weights(tensor, path)
    return plain_float(model, example)
