"""A PyTorch module as one float32 ONNX file."""

import warnings
from pathlib import Path
from typing import Any

import torch

OPSET = 17


def export(module: torch.nn.Module, example: torch.Tensor, path: Path) -> dict[str, Any]:
    """Write `module` for inputs shaped like `example`, and return notes for the manifest."""
    with warnings.catch_warnings(), torch.no_grad():
        warnings.simplefilter("ignore")
        torch.onnx.export(module, (example,), path, input_names=["input"], opset_version=OPSET, dynamo=False)
    return {"exporter": "torchscript", "opset": OPSET}
