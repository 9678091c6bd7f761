"""A PyTorch module as an ExecuTorch program. `lower` is public under this path."""

from pathlib import Path
from typing import Any

import numpy as np
import torch

from workbench.export.recipe import Recipe
from workbench.lowering.program import PASSES, lower

__all__ = ["PASSES", "lower", "write"]


def write(recipe: Recipe, methods: dict[str, Any], calibration: list[np.ndarray], path: Path) -> dict[str, Any]:
    samples = list(map(torch.from_numpy, calibration)) or None
    lowered = lower(methods, recipe.name, convolution=recipe.convolution or "direct", calibration=samples)  # type: ignore[arg-type]
    path.write_bytes(lowered.buffer)
    return lowered.notes
