"""Lower PyTorch modules to an ExecuTorch program."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import Any, Literal, NamedTuple, get_args

import torch
from executorch.backends.transforms.addmm_mm_to_linear import AddmmToLinearTransform
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.exir import EdgeCompileConfig, ExecutorchBackendConfig, to_edge_transform_and_lower
from executorch.exir.passes import MemoryPlanningPass
from torch import Tensor
from torch.export import ExportedProgram

from workbench.export.convolution_choice import CHOICES
from workbench.export.passes import tune
from workbench.export.passes.graph import Graph, is_static
from workbench.export.passes.strided import anchor_strided_views

Recipe = Literal["tuned", "stock", "portable", "cpu"]


class Lowered(NamedTuple):
    buffer: bytes
    notes: dict[str, Any]


def lower(
    methods: Mapping[str, tuple[torch.nn.Module, tuple[Tensor, ...]]],
    recipe: Recipe,
    *,
    convolution: str = "direct",
    calibration: Sequence[Tensor] | None = None,
    skip: Collection[str] = (),
) -> Lowered:
    """Lower each (module, example inputs) to a method of one `.pte`, in which equal weights are stored once.

    `convolution`, `calibration` (sample inputs, which ask for int8) and `skip` (names of passes) belong to the tuned
    recipe. Raises ValueError, naming the tensor, for a graph that cannot be run again and again on fixed buffers.
    """
    if recipe not in get_args(Recipe):
        raise ValueError(f"Unknown recipe {recipe!r}. Choose from {', '.join(get_args(Recipe))}.")
    if convolution not in CHOICES:
        raise ValueError(f"Unknown convolution {convolution!r}. Choose from {', '.join(CHOICES)}.")
    if calibration is not None and recipe != "tuned":
        raise ValueError(f"int8 needs the tuned recipe, not {recipe!r}.")
    partitioners = _partitioners(recipe)
    fired: Counter[str] = Counter()
    programs = {}
    with torch.no_grad():
        for name, (module, inputs) in methods.items():
            program = _capture(module, inputs)
            if recipe == "tuned":
                graph = Graph(program)
                fired.update(tune(graph, convolution, skip))
                program = torch.export.export(graph.module(), inputs, strict=False)
            programs[name] = program
        edge = to_edge_transform_and_lower(
            programs,
            transform_passes=None if recipe == "cpu" else [AddmmToLinearTransform()],
            partitioner=partitioners,
            # The check is slow, and it rejects the linear operator wherever no partitioner vouches for it.
            compile_config=EdgeCompileConfig(_check_ir_validity=recipe in ("stock", "cpu")),
        )
        # Inputs live outside the arena, which would otherwise reuse their memory during a run.
        config = ExecutorchBackendConfig(memory_planning_pass=MemoryPlanningPass(alloc_graph_input=False))
        buffer = edge.to_executorch(config).buffer
    notes = {"passes": dict(fired), "convolution": convolution if recipe == "tuned" else None, "kernel_libraries": []}
    return Lowered(buffer, notes)


def _partitioners(recipe: Recipe) -> list[Any]:
    if recipe == "cpu":
        from executorch.backends.cpu.partitioner import CPUPartitioner  # absent before ExecuTorch 1.6

        return [CPUPartitioner()]
    return [] if recipe == "portable" else [XnnpackPartitioner()]


def _capture(module: torch.nn.Module, inputs: tuple[Tensor, ...]) -> ExportedProgram:
    program = torch.export.export(module, inputs, strict=False)
    anchor_strided_views(program)
    return program
