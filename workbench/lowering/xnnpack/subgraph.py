"""One XNNPACK subgraph under construction, in ExecuTorch's own schema."""

import functools
import hashlib
from collections.abc import Sequence
from typing import Any, NamedTuple, get_type_hints

import torch
from executorch.backends.xnnpack.serialization import xnnpack_graph_schema as schema
from executorch.backends.xnnpack.serialization import xnnpack_graph_serialize as serializer
from executorch.backends.xnnpack.utils import xnnpack_constants as xnn
from executorch.exir._serialize import _dataclass
from executorch.exir._serialize._named_data_store import NamedDataStore
from torch import Tensor, fx

from workbench.lowering.passes.graph import Graph, shape
from workbench.lowering.rounding import Grid

# ExecuTorch's serialiser asks again for each field of each object, which takes a third of an int8 export's time.
_dataclass.get_type_hints = functools.cache(get_type_hints)

Order = tuple[int, ...]
"""A tensor's axes as they lie in memory, outermost first."""


class Step(NamedTuple):
    """The grids of one operator. A layer with none is dynamic: float in and out, and XNNPACK finds the ranges."""

    operands: Sequence[Grid] = ()  # in the order of the node's inputs
    result: Grid | None = None
    mean: Tensor | None = None  # of each input channel of a layer
    float_input: bool = False  # only the layer's weights are int8


def natural(node: fx.Node) -> Order:
    return tuple(range(len(shape(node))))


def size_in(node: fx.Node, order: Order) -> list[int]:
    """The shape of `node` in memory, with leading axes of 1 added as broadcasting does."""
    size = [1] * (len(order) - len(shape(node))) + shape(node)
    return [size[axis] for axis in order]


class Subgraph:
    """Values are numbers. A node has a value for each order and grid that it was made in or asked for.

    So a permute costs nothing until an operator needs another order, and convolutions chain in NHWC and in int8.
    """

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.inputs: dict[int, fx.Node | Tensor] = {}
        self.weights = NamedDataStore()
        self.step: Step | None = None
        self._operands: dict[fx.Node, Grid] = {}
        self._held: dict[fx.Node, dict[tuple[Order, Grid | None], int]] = {}
        self._grids: dict[int, Grid] = {}
        self._tensors: list[Any] = []
        self._xnn = schema.XNNGraph("0", [], [], 0, [], [], [schema.ConstantDataOffset(0, 0)])

    def begin(self, node: fx.Node, step: Step | None) -> None:
        """Start on `node`. If it has an int8 step, `fetch` and `emit` follow that step's grids."""
        self.step = step
        self._operands = dict(zip(node.all_input_nodes, step.operands if step else (), strict=False))

    def order(self, node: fx.Node) -> Order:
        """The order in which `node` is at hand without a copy."""
        return self._first(node)[0]

    def hold(self, node: fx.Node, value: int, order: Order | None = None) -> None:
        self._held.setdefault(node, {})[order or natural(node), self._grids.get(value)] = value

    def fetch(self, node: fx.Node, order: Order | None = None) -> int:
        """The value of `node` in `order`. Only a constant can be asked for with more axes than it has."""
        return self._fetch(node, order or natural(node), self._operands.get(node))

    def _first(self, node: fx.Node) -> tuple[Order, Grid | None]:
        return next(iter(self._held.get(node, [(natural(node), None)])))

    def _fetch(self, node: fx.Node, order: Order, grid: Grid | None) -> int:
        if (order, grid) in self._held.get(node, {}):
            return self._held[node][order, grid]
        size, (first_order, first_grid) = size_in(node, order), self._first(node)
        if (constant := self.graph.value(node)) is not None:
            value = self.input(constant.reshape(size_in(node, tuple(sorted(order)))).permute(order))
            value = self.emit(schema.XNNConvert, self.activation(size, grid), input_id=value) if grid else value
        elif (order, grid) == (first_order, first_grid):
            value = self.input(node)
        elif order == first_order or (first_grid and not grid):  # Of the two ways round, transpose the int8.
            source = self._fetch(node, order, None if grid else first_grid)
            value = self.emit(schema.XNNConvert, self.activation(size, grid), input_id=source)
        else:
            source, moves = self._fetch(node, first_order, grid), [first_order.index(axis) for axis in order]
            moved = [axis for axis, length in zip(moves, size, strict=True) if length > 1]
            if moved == sorted(moved):
                value = self.reshape(source, size)
            else:
                value = self.activation(size, grid)
                self.emit(schema.XNNStaticTranspose, value, input_id=source, num_dims=len(size), perm=moves)
        self.hold(node, value, order)
        return value

    def input(self, source: fx.Node | Tensor) -> int:
        """An argument of the delegate. Constants come this way unless XNNPACK packs them, as the rest are freed."""
        like = source.meta["val"] if isinstance(source, fx.Node) else source
        in_bytes = like.dtype == torch.uint8
        value = self.value(like.shape, "quint8", schema.PerTensorQuant(1.0, 0)) if in_bytes else self.value(like.shape)
        self.inputs[value] = source
        return value

    def packed(self, weight: Tensor, scales: Tensor | None = None) -> int:
        """A weight that XNNPACK packs when the program loads: float, or integers with a scale for each channel."""
        if scales is None:
            return self.value(weight.shape, buffer=self._store(weight))
        quantization = schema.PerChannelQuant([], 0, self._store(scales.float()), len(scales))
        return self.value(weight.shape, f"qcint{8 * weight.itemsize}", quantization, self._store(weight))

    def activation(self, size: Sequence[int], grid: Grid | None) -> int:
        if not grid:
            return self.value(size)
        value = self.value(size, "qint8", schema.PerTensorQuant(*grid))
        self._grids[value] = grid
        return value

    def value(self, size: Sequence[int], kind: str = "fp32", quantization: Any = None, buffer: int = 0) -> int:
        value, size = len(self._tensors), list(size) or [1]
        datatype = schema.XNNDatatype[f"xnn_datatype_{kind}"]
        tensor = schema.XNNTensorValue(datatype, len(size), size, buffer, xnn.XNN_INVALID_VALUE_ID, 0, value)
        self._tensors.append(tensor)
        entry = schema.XNNQuantizedTensorValue(tensor, quantization) if quantization else tensor
        self._xnn.xvalues.append(schema.XValue(entry))
        return value

    def emit(self, operator: Any, output: Sequence[int] | int, *, limits: Any = None, **fields: Any) -> int:
        """Add an operator that writes a given value, or a new one of a given shape."""
        output = output if isinstance(output, int) else self.activation(output, self.step.result if self.step else None)
        call = operator(output_id=output, **{"flags": 0, **fields})
        self._xnn.xnodes.append(schema.XNode(call, len(self._xnn.xnodes), limits))
        return output

    def reshape(self, value: int, size: Sequence[int]) -> int:
        output = self.activation(size, self._grids.get(value))
        return self.emit(schema.XNNStaticReshape, output, input_id=value, num_dims=len(size), new_shape=list(size))

    def serialize(self, results: Sequence[fx.Node]) -> bytes:
        """The delegate's blob. It takes `inputs`, in order, and returns `results`, contiguous."""
        outputs: list[int] = []
        for node in results:
            value = self._fetch(node, natural(node), None)
            outputs.append(self.reshape(value, shape(node)) if value in self.inputs or value in outputs else value)
        for position, value in enumerate([*self.inputs, *outputs]):
            flags = xnn.XNN_VALUE_FLAG_EXTERNAL_INPUT if value in self.inputs else xnn.XNN_VALUE_FLAG_EXTERNAL_OUTPUT
            self._tensors[value].external_id, self._tensors[value].flags = position, flags
        self._xnn.input_ids, self._xnn.output_ids = list(self.inputs), outputs
        self._xnn.num_externs = len(self.inputs) + len(outputs)
        return serializer.serialize_xnnpack_binary(self._xnn, bytearray())

    def _store(self, tensor: Tensor) -> int:
        data = tensor.contiguous().numpy().tobytes()
        key = hashlib.sha256(data).hexdigest()  # so that methods share equal weights
        self.weights.add_named_data(key, data, alignment=serializer.CONSTANT_TENSOR_ALIGNMENT)
        self._xnn.constant_data.append(schema.ConstantDataOffset(xnn.UINT64_MAX, len(data), key))
        return len(self._xnn.constant_data) - 1
