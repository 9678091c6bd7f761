"""A module that the user built in Python, read back from the pickle that `Model` left in the cache."""

from pathlib import Path
from typing import Any

import torch

from workbench.models.loading import TensorsOut
from workbench.models.source import Source

LISTED = ("boxes", "scores", "labels")


class Listed(torch.nn.Module):
    """Where a module answers as torchvision's detectors do, with a dict for each image, gives LISTED in that order."""

    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, image: torch.Tensor) -> Any:
        outputs = self.model(image)  # they only iterate over their list of images, so a batch serves as one
        found = outputs[0] if isinstance(outputs, list | tuple) and len(outputs) == 1 else outputs
        if isinstance(found, dict) and found.keys() >= set(LISTED):
            return [found[name] for name in LISTED]
        return outputs


def load(source: Source, weights: Path, size: tuple[int, int] | None) -> tuple[torch.nn.Module, dict[str, Any]]:
    module, fields = torch.load(weights, map_location="cpu", weights_only=False)
    by_name = fields["decoder"] == "boxes-scores-labels" and not fields["outputs"]
    return TensorsOut(Listed(module) if by_name else module), fields
