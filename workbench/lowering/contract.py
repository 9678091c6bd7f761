"""What a graph must be like to run again and again on buffers that were written once."""

import torch
from torch import Tensor, fx
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind

from workbench.device.system.errors import InputError
from workbench.lowering.passes.graph import is_static

DEPENDS_ON_DATA = (
    "The size of this model's output depends on the data, as it does after a score threshold or NMS, and ExecuTorch "
    "needs fixed sizes. Cut the model before its NMS, and set `nms: true` in its manifest: see docs/models.md."
)


def check(program: ExportedProgram) -> None:
    """Raise InputError, naming the tensor, unless a functionalised program is pure, static and fed contiguously."""
    values = {node.name: node.meta.get("val") for node in program.graph.nodes}
    for given in program.graph_signature.input_specs:
        value = values[given.arg.name]
        if given.kind is InputKind.USER_INPUT and isinstance(value, Tensor) and not value.is_contiguous():
            raise InputError(
                f"Input {given.arg.name!r} is not contiguous, and ExecuTorch would read it as if it were. "
                "Pass `.contiguous()` of it."
            )
    for position, result in enumerate(program.graph_signature.output_specs):
        if result.kind is OutputKind.USER_INPUT_MUTATION:
            raise InputError(f"The model changes its input {result.target!r} in place. Clone it first.")
        if result.kind in (OutputKind.BUFFER_MUTATION, OutputKind.PARAMETER_MUTATION):
            raise InputError(f"The model changes its state {result.target!r} on each call. Is it in eval mode?")
        value = values.get(result.arg.name)
        if isinstance(value, Tensor | torch.SymInt) and not is_static(value):
            raise InputError(
                f"The size of output {position} ({result.arg.name!r}) depends on the data. "
                "Return a fixed number of rows, and filter them afterwards."
            )


def check_lowered(program: ExportedProgram) -> None:
    """Raise InputError for an output that is still strided. Lowering makes most views contiguous copies."""
    for position, node in enumerate(program.graph.output_node().args[0]):
        value = node.meta.get("val") if isinstance(node, fx.Node) else None
        if isinstance(value, Tensor) and not value.is_contiguous():
            raise InputError(f"Output {position} ({node}) is not contiguous. Return `.contiguous()` of it.")
