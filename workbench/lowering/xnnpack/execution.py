"""Run a graph's delegates without lowering the rest of it, which is where most of an export's time goes."""

import itertools
import json
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from executorch.exir import schema
from executorch.exir._serialize._program import PTEFile, serialize_pte_binary
from executorch.exir.lowered_backend_module import LoweredBackendModule
from executorch.exir.tensor import scalar_type_enum
from executorch.runtime import Runtime
from torch import Tensor

from workbench.lowering.passes.graph import Graph, arguments
from workbench.lowering.xnnpack.regions import REGION

ALIGNMENT = 64


def as_module(graph: Graph, delegates: Sequence[LoweredBackendModule]) -> Any:
    """A module in which ExecuTorch runs the extracted regions, and PyTorch what lies between them."""
    module = graph.module()
    nodes, calls = (each.find_nodes(op="call_function", target=REGION) for each in (graph.fx, module.graph))
    for node, call in zip(nodes, calls, strict=True):
        inputs, index, shapes = arguments(node)
        buffer = _program(delegates[index], [each.meta["val"] for each in inputs], json.loads(shapes))
        module.add_module(name := f"region_{index}", _Region(buffer))
        call.op, call.target, call.args = "call_module", name, call.args[:1]
    module.recompile()
    return module


class _Region(torch.nn.Module):
    def __init__(self, buffer: bytes) -> None:
        super().__init__()
        self.program = Runtime.get().load_program(buffer)  # The method borrows its memory.
        self.method = self.program.load_method("forward")

    def forward(self, inputs: list[Tensor]) -> list[Tensor]:
        inputs = [x.detach().contiguous().view(x.shape or [1]) for x in inputs]
        return [torch.from_numpy(np.asarray(output).copy()) for output in self.method.execute(inputs)]


def _program(delegate: LoweredBackendModule, inputs: list[Tensor], outputs: list[list[int]]) -> bytes:
    """A `.pte` that only calls `delegate`. All tensors lie in the arena, with room for XNNPACK to read past them."""
    tensors = [*inputs, *(torch.empty(size, device="meta") for size in outputs)]
    offsets = [0, *itertools.accumulate((tensor.nbytes // ALIGNMENT + 2) * ALIGNMENT for tensor in tensors)]
    values = [schema.EValue(_tensor(tensor, offset)) for tensor, offset in zip(tensors, offsets, strict=False)]
    ids = list(range(len(tensors)))
    ends = {"inputs": ids[: len(inputs)], "outputs": ids[len(inputs) :]}
    blob = schema.BackendDelegateDataReference(schema.DataLocation.INLINE, 0)
    plan = schema.ExecutionPlan(
        name="forward",
        container_meta_type=schema.ContainerMetadata("", ""),
        values=values,
        chains=[schema.Chain(instructions=[schema.Instruction(schema.DelegateCall(0, ids))], stacktrace=None, **ends)],
        operators=[],
        delegates=[schema.BackendDelegate(delegate.backend_id, blob, [])],
        non_const_buffer_sizes=[0, offsets[-1]],
        **ends,
    )
    blobs = [schema.BackendDelegateInlineData(delegate.processed_bytes)]
    program = schema.Program(0, [plan], [schema.Buffer(b"")], blobs, [], schema.SubsegmentOffsets(0, []))
    file = PTEFile(program, named_data=delegate.named_data_store_output)
    return bytes(serialize_pte_binary(file, extract_delegate_segments=True))


def _tensor(like: Tensor, offset: int) -> Any:
    size, kind = list(like.shape) or [1], scalar_type_enum(like.dtype)
    place, static = schema.AllocationDetails(1, offset % 2**32, offset >> 32), schema.TensorShapeDynamism.STATIC
    return schema.Tensor(kind, 0, size, list(range(len(size))), False, 0, 0, place, static)
