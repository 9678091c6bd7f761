"""An int8 ONNX file from a float32 one."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from onnxruntime.quantization import quantize_dynamic


def quantize(source: Path, target: Path, calibration: Sequence[np.ndarray]) -> dict[str, Any]:
    """Write an int8 version of `source`, and return notes for the manifest."""
    quantize_dynamic(source, target, op_types_to_quantize=["MatMul"], per_channel=True, reduce_range=True)
    return {"quantizer": "onnxruntime.quantization"}
