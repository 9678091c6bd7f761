"""Eager PyTorch's file: the pickled module."""

from pathlib import Path
from typing import Any

import cloudpickle
import torch

from workbench.export.recipe import Recipe


def write(recipe: Recipe, methods: dict[str, Any], path: Path) -> dict[str, Any]:
    [(module, (example,))] = methods.values()
    torch.save((module, tuple(example.shape)), path, pickle_module=cloudpickle)
    return {}
