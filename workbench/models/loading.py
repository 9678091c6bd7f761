"""Build the PyTorch module of a source. Imports torch, so only child processes import this."""

import importlib
from pathlib import Path
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from workbench.device.schema.manifest import Manifest, manifest_from
from workbench.models.source import Source


class TensorsOut(torch.nn.Module):
    """Gives whatever a module returns as a flat tuple of tensors, or only the named entries of it."""

    def __init__(self, model: torch.nn.Module, names: tuple[str, ...] = ()) -> None:
        super().__init__()
        self.model, self.names = model, names

    def forward(self, image: torch.Tensor) -> tuple[torch.Tensor, ...]:
        outputs: Any = self.model(image)
        return tuple(outputs[name] for name in self.names) or tuple(filter(torch.is_tensor, tree_leaves(outputs)))


def perturb(module: torch.nn.Module) -> None:
    """Fresh weights hold zeros, which hide export faults and which an optimiser could fold away."""
    generator = torch.Generator().manual_seed(0)
    with torch.no_grad():
        for parameter in module.parameters():
            parameter.add_(torch.randn(parameter.shape, generator=generator), alpha=0.02)


def load_module(source: Source, weights: Path | None, size: tuple[int, int] | None) -> tuple[torch.nn.Module, Manifest]:
    loader = importlib.import_module(f"workbench.models.{source.loader}")
    torch.manual_seed(0)
    module, fields = loader.load(source, weights, size)
    fields = {"trained": True} | fields | source.labels
    manifest = manifest_from(fields | {"trained": fields["trained"] and source.trained}, source.name)
    return module.eval().requires_grad_(False), manifest
