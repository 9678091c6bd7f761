"""A PyTorch module as an ExecuTorch program. `lower` is public under this path."""

from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

import numpy as np
import torch
from executorch.extension.pybindings import portable_lib

from workbench.export.int8.quantize import Inputs, Job
from workbench.export.recipe import Recipe
from workbench.lowering.program import PASSES, Int8Lowering, lower

__all__ = ["PASSES", "PteQuantizer", "lower", "write"]


def write(recipe: Recipe, methods: dict[str, Any], path: Path) -> dict[str, Any]:
    lowered = lower(methods, recipe.name, convolution=recipe.convolution or "direct", threads=recipe.threads)  # type: ignore[arg-type]
    path.write_bytes(lowered.buffer)
    return lowered.notes


class PteQuantizer:
    def __init__(self, job: Job, samples: list[Inputs]) -> None:
        portable_lib._unsafe_reset_threadpool(job.threads)
        self._path, recipe = job.path, job.recipe
        [(_, self._example)] = job.model.values()
        images = [self._tensors(sample)[job.manifest.image_input] for sample in samples]
        self._lowering = Int8Lowering(job.model, images, (), recipe.convolution or "direct", recipe.threads)
        self.layers = self._lowering.layers

    def runner(self, float_layers: Collection[str]) -> Callable[[Inputs], list[np.ndarray]]:
        run = self._lowering.runner(float_layers)
        return lambda inputs: run(*self._tensors(inputs))

    def write(self, float_layers: Collection[str]) -> dict[str, Any]:
        lowered = self._lowering.lower(float_layers)
        self._path.write_bytes(lowered.buffer)
        return lowered.notes

    def _tensors(self, inputs: Inputs) -> list[torch.Tensor]:
        return [torch.tensor(array, dtype=like.dtype) for array, like in zip(inputs, self._example, strict=True)]
