"""Eager PyTorch's file: the pickled module."""

from pathlib import Path
from typing import Any

import cloudpickle
import numpy as np
import torch

from workbench.export.recipe import Recipe


def write(recipe: Recipe, methods: dict[str, Any], calibration: list[np.ndarray], path: Path) -> dict[str, Any]:
    [(module, (example,))] = methods.values()
    torch.save((module, tuple(example.shape)), path, pickle_module=cloudpickle)
    return {}
