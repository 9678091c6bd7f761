"""What a graph must be like to run again and again on buffers that were written once."""

from typing import Any

import torch
from torch import Tensor, fx
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode
from torch.multiprocessing.reductions import StorageWeakRef

from workbench.lowering import RefusedError
from workbench.lowering.passes.graph import arguments, aten, is_static

DEPENDS_ON_DATA = (
    "The size of this model's output depends on the data, as it does after a score threshold or NMS, and ExecuTorch "
    "needs fixed sizes. Cut the model before its NMS, and set `nms: true` in its manifest: see docs/models.md."
)


def capture(module: Any, inputs: tuple[Tensor, ...], *, functional: bool = True) -> ExportedProgram:
    """The module's graph, once it is known to keep the contract. A functional one has no in-place operators."""
    if isinstance(module, ExportedProgram):  # what an earlier call gave
        return module
    try:
        traced = torch.export.export(module, inputs, strict=False)
    except GuardOnDataDependentSymNode:
        raise RefusedError(DEPENDS_ON_DATA) from None
    _anchor_strided_views(traced)
    pure = traced.run_decompositions({})
    _check(pure)
    return pure if functional else traced


def _check(program: ExportedProgram) -> None:
    """Raise RefusedError, naming the tensor, unless a functionalised program is pure, static and fed contiguously."""
    values = {node.name: node.meta.get("val") for node in program.graph.nodes}
    for given in program.graph_signature.input_specs:
        value = values[given.arg.name]
        if given.kind is InputKind.USER_INPUT and isinstance(value, Tensor) and not value.is_contiguous():
            raise RefusedError(
                f"Input {given.arg.name!r} is not contiguous, and ExecuTorch would read it as if it were. "
                "Pass `.contiguous()` of it."
            )
    for position, result in enumerate(program.graph_signature.output_specs):
        if result.kind is OutputKind.USER_INPUT_MUTATION:
            raise RefusedError(f"The model changes its input {result.target!r} in place. Clone it first.")
        if result.kind in (OutputKind.BUFFER_MUTATION, OutputKind.PARAMETER_MUTATION):
            raise RefusedError(f"The model changes its state {result.target!r} on each call. Is it in eval mode?")
        value = values.get(result.arg.name)
        if isinstance(value, Tensor | torch.SymInt) and not is_static(value):
            raise RefusedError(
                f"The size of output {position} ({result.arg.name!r}) depends on the data. "
                "Return a fixed number of rows, and filter them afterwards."
            )


def check_lowered(program: ExportedProgram) -> None:
    """Raise RefusedError for an output that is still strided. Lowering makes most views contiguous copies."""
    for position, node in enumerate(program.graph.output_node().args[0]):
        value = node.meta.get("val") if isinstance(node, fx.Node) else None
        if isinstance(value, Tensor) and not value.is_contiguous():
            raise RefusedError(f"Output {position} ({node}) is not contiguous. Return `.contiguous()` of it.")


def _anchor_strided_views(program: ExportedProgram) -> None:
    """Point each `as_strided` at the tensor that owns its memory, with that tensor's axes in memory order.

    ExecuTorch turns views into contiguous copies, so strides into a slice or a transpose would read other elements.
    """
    for node in program.graph.find_nodes(op="call_function", target=aten.as_strided.default):
        source, size, stride, _ = arguments(node)
        memory = StorageWeakRef(source.meta["val"].untyped_storage())
        tensors = [other for other in program.graph.nodes if isinstance(other.meta.get("val"), Tensor)]
        owner = next(other for other in tensors if StorageWeakRef(other.meta["val"].untyped_storage()) == memory)
        whole = owner.meta["val"]
        order = sorted(range(whole.ndim), key=lambda dim: -whole.stride(dim))
        if not whole.permute(order).is_contiguous() or whole.storage_offset():
            raise RefusedError(f"as_strided reads {owner.name!r}, which is not dense in memory.")
        with program.graph.inserting_before(node):
            anchor = program.graph.call_function(aten.permute.default, (owner, order))
        anchor.meta = {**node.meta, "val": whole.permute(order)}
        node.args, node.kwargs = (anchor, size, stride, node.meta["val"].storage_offset()), {}
        program.graph_module.recompile()
