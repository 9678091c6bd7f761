"""The lowering as the workbench calls it: with our errors, and our cores. `lower` is public under this path."""

from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

import torch
from executorch.extension.pybindings import portable_lib

from workbench.device.detector import Arrays
from workbench.device.system.hardware import usable_cores
from workbench.device.system.quiet import cores_to_myself
from workbench.export.build import our_errors
from workbench.export.int8.quantize import Job
from workbench.export.recipe import Recipe
from workbench.lowering import program
from workbench.lowering.layer_timing import Cores


@our_errors()
def lower(methods: program.Methods, recipe: str, *, threads: int | None = None, **options: Any) -> program.Lowered:
    """Takes the options of `workbench.lowering.program.lower`. With `convolution="auto"`, it times on `threads`."""
    return program.lower(methods, recipe, cores=_cores(threads), **options)


def write(recipe: Recipe, methods: program.Methods, path: Path) -> dict[str, Any]:
    lowered = lower(methods, recipe.name, convolution=recipe.convolution or "direct", threads=recipe.threads)
    path.write_bytes(lowered.buffer)
    return lowered.notes


def _cores(threads: int | None) -> Cores:
    return Cores(threads or usable_cores(), cores_to_myself)


class PteQuantizer:
    def __init__(self, job: Job, samples: list[Arrays]) -> None:
        portable_lib._unsafe_reset_threadpool(job.threads)
        self._path, convolution, cores = job.path, job.recipe.convolution or "direct", _cores(job.recipe.threads)
        [(_, self._example)] = job.model.values()
        images = [self._tensors(sample)[job.manifest.image_input] for sample in samples]
        self._lowering = program.Int8Lowering(job.model, images, (), convolution, cores)
        self.layers = self._lowering.layers

    def runner(self, float_layers: Collection[str]) -> Callable[[Arrays], Arrays]:
        run = self._lowering.runner(float_layers)
        return lambda inputs: run(*self._tensors(inputs))

    def write(self, float_layers: Collection[str]) -> dict[str, Any]:
        lowered = self._lowering.lower(float_layers)
        self._path.write_bytes(lowered.buffer)
        return lowered.notes

    def _tensors(self, inputs: Arrays) -> list[torch.Tensor]:
        return [torch.tensor(array, dtype=like.dtype) for array, like in zip(inputs, self._example, strict=True)]
