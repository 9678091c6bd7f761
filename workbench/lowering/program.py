"""Lower PyTorch modules to an ExecuTorch program."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import Any, Literal, NamedTuple, get_args

import torch
from executorch.backends.transforms.addmm_mm_to_linear import AddmmToLinearTransform
from executorch.backends.xnnpack.partition.config import ALL_PARTITIONER_CONFIGS
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.exir import EdgeCompileConfig, EdgeProgramManager, ExecutorchBackendConfig, to_edge_transform_and_lower
from executorch.exir.passes import MemoryPlanningPass
from torch import Tensor
from torch.export import ExportedProgram

from workbench.lowering import contract, int8, passes
from workbench.lowering.convolution_choice import CHOICES
from workbench.lowering.passes.graph import Graph
from workbench.lowering.passes.strided import anchor_strided_views
from workbench.lowering.xnnpack import regions
from workbench.system.errors import InputError, UnavailableError, unknown

Lowering = Literal["tuned", "stock", "portable", "cpu"]
Methods = Mapping[str, tuple[torch.nn.Module, tuple[Tensor, ...]]]
PASSES = (*passes.NAMES, "delegate_regions")
COPIES = {
    f"{name}.default" for name in ("view_copy", "unsqueeze_copy", "clone", "_clone_dim_order", "_to_dim_order_copy")
}


class Lowered(NamedTuple):
    buffer: bytes
    notes: dict[str, Any]


def lower(
    methods: Methods,
    recipe: Lowering,
    *,
    convolution: str = "direct",
    calibration: Sequence[Tensor] | None = None,
    skip: Collection[str] = (),
) -> Lowered:
    """Lower each (module, example inputs) to a method of one `.pte`, in which equal weights are stored once.

    `convolution`, `calibration` (sample inputs, which ask for int8) and `skip` (names in PASSES) belong to the tuned
    recipe. Raises InputError, naming the tensor, for a graph that cannot be run again and again on fixed buffers.
    """
    if recipe not in get_args(Lowering):
        raise unknown("recipe", recipe, get_args(Lowering))
    if convolution not in CHOICES:
        raise unknown("convolution", convolution, CHOICES)
    for name in set(skip) - set(PASSES):
        raise unknown("pass", name, PASSES)
    if calibration is not None and (recipe != "tuned" or "delegate_regions" in skip):
        raise InputError("int8 needs the tuned recipe, with its pass delegate_regions.")
    if calibration is not None:
        convolution = "direct"  # Winograd's transforms need more range than int8 has.
    with torch.no_grad():
        if recipe == "tuned":
            edge, fired = _tuned(methods, convolution, calibration, skip)
        else:
            edge, fired = _untuned(methods, recipe), Counter()
        for name in methods:
            contract.check_lowered(edge.exported_program(name))
        # Inputs live outside the arena, which would otherwise reuse their memory during a run.
        config = ExecutorchBackendConfig(memory_planning_pass=MemoryPlanningPass(alloc_graph_input=False))
        buffer = edge.to_executorch(config).buffer
    chosen = convolution if recipe == "tuned" else None
    return Lowered(buffer, {"passes": dict(fired), "convolution": chosen})


class Captured(NamedTuple):
    traced: ExportedProgram
    functional: ExportedProgram  # the same without in-place operators


def capture(module: torch.nn.Module, inputs: tuple[Tensor, ...]) -> Captured:
    """The module's graph, once it is known to keep the contract."""
    program = torch.export.export(module, inputs, strict=False)
    anchor_strided_views(program)
    functional = program.run_decompositions({})
    contract.check(functional)
    return Captured(program, functional)


def _untuned(methods: Methods, recipe: Lowering) -> EdgeProgramManager:
    partitioners = [XnnpackPartitioner()] if recipe == "stock" else [_cpu_partitioner()] if recipe == "cpu" else []
    return to_edge_transform_and_lower(
        {name: capture(*method).traced for name, method in methods.items()},
        transform_passes=None if recipe == "cpu" else [AddmmToLinearTransform()],
        partitioner=partitioners,
        # The check rejects the linear operator wherever no partitioner vouches for it.
        compile_config=EdgeCompileConfig(_check_ir_validity=bool(partitioners)),
    )


def _cpu_partitioner() -> Any:
    try:
        from executorch.backends.cpu.partitioner import CPUPartitioner
    except ImportError as error:
        raise UnavailableError("Exporting for ExecuTorch's CPU engine needs executorch 1.6 or later.") from error
    return CPUPartitioner()


def _tuned(
    methods: Methods, convolution: str, calibration: Sequence[Tensor] | None, skip: Collection[str]
) -> tuple[EdgeProgramManager, Counter[str]]:
    fired: Counter[str] = Counter()
    programs, delegates = {}, {}
    for name, (module, inputs) in methods.items():
        graph = Graph(capture(module, inputs).functional)
        fired.update(passes.tune(graph, convolution, skip))
        if calibration is not None:
            fired.update(int8.quantize(graph, inputs, calibration))
        if "delegate_regions" not in skip:
            delegates[name] = regions.extract(graph)
            fired["delegate_regions"] += len(delegates[name])
        programs[name] = torch.export.export(graph.module(), inputs, strict=False)
    # ExecuTorch's partitioner takes what is left, except for plain copies, which do not repay a delegate of their own.
    configs = [config for config in ALL_PARTITIONER_CONFIGS if config.target_name not in COPIES or not delegates]
    unchecked = EdgeCompileConfig(_check_ir_validity=False)
    edge = to_edge_transform_and_lower(
        programs, [AddmmToLinearTransform()], [XnnpackPartitioner(configs)], compile_config=unchecked
    )
    for name in delegates:
        regions.insert(edge.exported_program(name), delegates[name])
    # A manager collects its delegates' weights when it is made.
    return EdgeProgramManager({name: edge.exported_program(name) for name in methods}, None, unchecked), fired
