"""Keep the meaning of `as_strided`, which reads memory that ExecuTorch does not lay out as PyTorch does."""

from torch import Tensor
from torch.export import ExportedProgram
from torch.multiprocessing.reductions import StorageWeakRef

from workbench.device.system.errors import InputError
from workbench.lowering.passes.graph import arguments, aten


def anchor_strided_views(program: ExportedProgram) -> None:
    """Point each `as_strided` at the tensor that owns its memory, with that tensor's axes in memory order.

    ExecuTorch turns views into contiguous copies, so strides into a slice or a transpose would read other elements.
    """
    views = program.graph.find_nodes(op="call_function", target=aten.as_strided.default)
    for node in views:
        source, size, stride, _ = arguments(node)
        memory = StorageWeakRef(source.meta["val"].untyped_storage())
        owner = next(
            other
            for other in program.graph.nodes
            if isinstance(value := other.meta.get("val"), Tensor) and StorageWeakRef(value.untyped_storage()) == memory
        )
        whole = owner.meta["val"]
        order = sorted(range(whole.ndim), key=lambda dim: -whole.stride(dim))
        if not whole.permute(order).is_contiguous() or whole.storage_offset():
            raise InputError(f"as_strided reads {owner.name!r}, which is not dense in memory.")
        with program.graph.inserting_before(node):
            anchor = program.graph.call_function(aten.permute.default, (owner, order))
        anchor.meta = {**node.meta, "val": whole.permute(order)}
        node.args, node.kwargs = (anchor, size, stride, node.meta["val"].storage_offset()), {}
    if views:
        program.graph_module.recompile()
