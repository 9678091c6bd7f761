"""A module that the user built in Python, read back from the pickle that `Model` left in the cache."""

from pathlib import Path
from typing import Any

import torch

from workbench.models.loading import TensorsOut
from workbench.models.source import Source


def load(source: Source, weights: Path, size: tuple[int, int] | None) -> tuple[torch.nn.Module, dict[str, Any]]:
    module, fields = torch.load(weights, map_location="cpu", weights_only=False)
    return TensorsOut(module), fields
