"""Cut a graph into the fewest XNNPACK delegates, and put them into the lowered program.

ExecuTorch retraces a graph some thirty times on its way to a delegate. Here each region is serialised once, and
crosses those steps as one opaque call.
"""

import json
import operator
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch
from executorch.exir.delegate import executorch_call_delegate
from executorch.exir.dialects._ops import ops as edge_ops
from executorch.exir.lowered_backend_module import LoweredBackendModule
from torch import Tensor, fx
from torch.export import ExportedProgram

from workbench.lowering.passes.graph import Graph, arguments, aten, shape
from workbench.lowering.xnnpack.operators import WRITERS, is_supported
from workbench.lowering.xnnpack.subgraph import Step, Subgraph

torch.library.define("workbench::region", "(Tensor[] inputs, int index, str shapes) -> Tensor[]")
REGION = torch.ops.workbench.region.default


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
