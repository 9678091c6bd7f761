"""Cut a graph into the fewest XNNPACK delegates, and put them into the lowered program.

ExecuTorch retraces a graph some thirty times on its way to a delegate. Here each region is serialised once, and
crosses those steps as one opaque call.
"""

import itertools
import json
import operator
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from executorch.exir import schema
from executorch.exir._serialize._program import PTEFile, serialize_pte_binary
from executorch.exir.delegate import executorch_call_delegate
from executorch.exir.dialects._ops import ops as edge_ops
from executorch.exir.lowered_backend_module import LoweredBackendModule
from executorch.exir.tensor import scalar_type_enum
from executorch.runtime import Runtime
from torch import Tensor, fx
from torch.export import ExportedProgram

from workbench.lowering.passes.graph import Graph, arguments, aten, shape
from workbench.lowering.xnnpack.operators import WRITERS, is_supported
from workbench.lowering.xnnpack.subgraph import Step, Subgraph

torch.library.define("workbench::region", "(Tensor[] inputs, int index, str shapes) -> Tensor[]")
REGION = torch.ops.workbench.region.default
ALIGNMENT = 64


@torch.library.register_fake("workbench::region")
def _blank_results(inputs: list[Tensor], index: int, shapes: str) -> list[Tensor]:
    return [inputs[0].new_empty(size, dtype=torch.float32) for size in json.loads(shapes)]


@dataclass
class _Signature:
    """Stands for a delegate's source program, which ExecuTorch reads only for the number and shapes of its results."""

    shapes: str

    @property
    def graph(self) -> fx.Graph:
        graph = fx.Graph()
        graph.output([None for _ in json.loads(self.shapes)])
        return graph

    def module(self) -> Callable[..., list[Tensor]]:
        return lambda *inputs: _blank_results(list(inputs), 0, self.shapes)


def extract(graph: Graph, steps: Mapping[fx.Node, Step]) -> list[LoweredBackendModule]:
    """Replace each region of supported operators with a placeholder call, and return the regions as delegates."""
    delegates: list[LoweredBackendModule] = []
    end = graph.fx.output_node()
    for stage, nodes in sorted(_stages(graph).items()):
        for node in nodes:
            end.prepend(node)
        if stage % 2 == 0:
            continue
        subgraph, inside = Subgraph(graph), set(nodes)
        results = [node for node in nodes if not inside.issuperset(node.users)]
        for node in nodes:
            subgraph.begin(node, steps.get(node))
            WRITERS[node.target](subgraph, node, *arguments(node))
        blob, shapes = subgraph.serialize(results), json.dumps([shape(node) for node in results])
        with graph.fx.inserting_before(end):
            call = graph.call(REGION, list(subgraph.inputs.values()), len(delegates), shapes)
            for position, node in enumerate(results):
                result = graph.fx.call_function(operator.getitem, (call, position))
                result.meta["val"] = node.meta["val"]
                graph.replace(node, result)
        weights = subgraph.weights.get_named_data_store_output()
        delegates.append(LoweredBackendModule(_Signature(shapes), "XnnpackBackend", blob, [], weights))
    return delegates


def _stages(graph: Graph) -> dict[int, list[fx.Node]]:
    """Give each call the earliest stage that its inputs allow. Odd stages are XNNPACK's."""
    stage_of: dict[fx.Node, int] = defaultdict(int)
    stages = defaultdict(list)
    for node in graph.fx.nodes:
        if node.op == "call_function":
            stage = max((stage_of[source] for source in node.all_input_nodes), default=0)
            # Outside a delegate a reshape is free.
            delegated = is_supported(graph, node) and (node.target is not aten.reshape.default or stage % 2 == 1)
            stage_of[node] = stage + (stage % 2 != delegated)
            stages[stage_of[node]].append(node)
    return stages


def insert(program: ExportedProgram, delegates: list[LoweredBackendModule]) -> None:
    """Turn the placeholder calls in an edge program into calls of their delegates."""
    module = program.graph_module
    for node in module.graph.find_nodes(op="call_function", target=edge_ops.edge.workbench.region.default):
        inputs, index, _ = node.args
        if strided := [each.name for each in inputs if not each.meta["val"].is_contiguous()]:
            raise RuntimeError(f"XNNPACK would misread {', '.join(strided)}, which is not contiguous.")
        module.add_module(name := f"lowered_region_{index}", delegates[index])
        with module.graph.inserting_before(node):
            call = module.graph.call_function(executorch_call_delegate, (module.graph.get_attr(name), *inputs))
        call.meta = node.meta
        node.replace_all_uses_with(call)
        module.graph.erase_node(node)
    module.recompile()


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
