"""An int8 ONNX file from a float32 one: convolutions on calibrated ranges, linear layers on ranges found as it runs."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
from onnx import helper
from onnxruntime.quantization import CalibrationMethod, QDQQuantizer, QuantType, quantize_dynamic
from onnxruntime.quantization.calibrate import TensorsData
from onnxruntime.quantization.quant_utils import add_pre_process_metadata

from workbench.export.onnx import fold_constants
from workbench.system.errors import InputError

HEAD_DEPTH = 3  # The usual box head has three layers.
STEM_STRIDE = 4  # Maps this fine have few channels over which to average out rounding.
BETWEEN_CONVOLUTIONS = ("Add", "Relu", "MaxPool")

# Without VNNI, x86 adds pairs of uint8 × int8 products in 16 bits, which saturates unless weights keep within ±64.
WEIGHTS: dict[str, Any] = {"per_channel": True, "reduce_range": True}


def quantize(source: Path, target: Path, calibration: Sequence[np.ndarray]) -> dict[str, Any]:
    """Write an int8 version of `source`, and return notes for the manifest."""
    model = onnx.shape_inference.infer_shapes(fold_constants(onnx.load(source).SerializeToString()))
    add_pre_process_metadata(model)
    for index, node in enumerate(model.graph.node):
        node.name = f"{node.name or node.op_type}_{index}"  # The quantisers pick nodes by name, so each needs its own.

    layers = _layers(model.graph)
    if not layers:
        raise InputError("This model has no convolution or linear layer to quantise. Use fp32.")
    sensitive = _heads(model.graph, layers) | _outer_convolutions(model.graph)
    # A model that is all stem and head is quantised whole: a file called int8 must not be plain float.
    chosen = {name: operator for name, operator in layers.items() if name not in sensitive} or layers
    convolutions = {name for name, operator in chosen.items() if operator == "Conv"}
    linears = sorted(chosen.keys() - convolutions)
    convolutions |= _enclosed(model.graph, convolutions) & layers.keys()
    # Both kinds add error. Where convolutions are most of the work, int8 linear layers save little time.
    if _products(model.graph, convolutions) > 2 * _products(model.graph, set(linears)):
        linears = []

    if linears:
        # The quantiser first turns each Gemm into a MatMul, under a longer name.
        names = linears + [f"{name}_MatMul" for name in linears]
        quantize_dynamic(model, target, op_types_to_quantize=["MatMul"], nodes_to_quantize=names, **WEIGHTS)
        model = onnx.load(target)
    if convolutions:
        onnx.save(_quantize_convolutions(model, convolutions, calibration), target)
    return {
        "quantizer": "onnxruntime.quantization",
        "weight_bits": 7,
        "static_convolutions": len(convolutions),
        "dynamic_linears": len(linears),
        "float_layers": len(layers) - len(convolutions) - len(linears),
        "calibration_images": len(calibration) if convolutions else 0,
    }


def _layers(graph: onnx.GraphProto) -> dict[str, str]:
    """The operator of each convolution and linear layer, by node name."""
    ranks = {tensor.name: len(tensor.dims) for tensor in graph.initializer if tensor.data_type == tensor.FLOAT}
    weight_rank = {"Conv": 4, "MatMul": 2, "Gemm": 2}
    return {
        node.name: node.op_type
        for node in graph.node
        if node.op_type in weight_rank and ranks.get(node.input[1]) == weight_rank[node.op_type]
    }


def _products(graph: onnx.GraphProto, layers: set[str]) -> int:
    """Multiplications that these layers make in one call. A layer whose shape the file does not fix counts as none."""
    weights = {tensor.name: math.prod(tensor.dims) for tensor in graph.initializer}
    shapes = {value.name: value.type.tensor_type.shape.dim for value in [*graph.value_info, *graph.output]}
    total = 0
    for node in graph.node:
        if node.name in layers and (shape := [axis.dim_value for axis in shapes.get(node.output[0], [])]):
            positions = shape[2:] if node.op_type == "Conv" else shape[:-1]
            total += weights[node.input[1]] * math.prod(positions)
    return total


def _heads(graph: onnx.GraphProto, layers: dict[str, str]) -> set[str]:
    """The last layers before an output or a sampling position, back to the nearest layer norm."""
    allowance = {value.name: HEAD_DEPTH for value in graph.output}
    allowance |= {node.input[1]: HEAD_DEPTH for node in graph.node if node.op_type == "GridSample"}
    heads = set()
    for node in reversed(graph.node):
        left = max(allowance.get(name, 0) for name in node.output)
        if not left or node.op_type in ("LayerNormalization", "Shape"):
            continue
        if node.name in layers:
            heads.add(node.name)
            left -= 1
        for name in filter(None, node.input):
            allowance[name] = max(left, allowance.get(name, 0))
    return heads


def _outer_convolutions(graph: onnx.GraphProto) -> set[str]:
    """The first convolutions, those that read fine maps, and the last."""
    convolutions = [node for node in graph.node if node.op_type == "Conv"]
    after, before = set[str](), set[str]()  # Tensors that follow, and that lead to, some convolution.
    for node in graph.node:
        if node.op_type == "Conv" or not after.isdisjoint(node.input):
            after.update(filter(None, node.output))
    for node in reversed(graph.node):
        if node.op_type == "Conv" or not before.isdisjoint(node.output):
            before.update(filter(None, node.input))
    shapes = {value.name: value.type.tensor_type.shape.dim for value in [*graph.input, *graph.value_info]}

    def area(name: str) -> int:
        """Pixels in a map, or 0 where the file does not fix them."""
        shape = shapes.get(name, [])
        return shape[2].dim_value * shape[3].dim_value if len(shape) == 4 else 0

    fine = area(graph.input[0].name) // STEM_STRIDE**2
    return {
        node.name
        for node in convolutions
        if node.input[0] not in after or node.output[0] not in before or 0 < fine <= area(node.input[0])
    }


def _region(graph: onnx.GraphProto, convolutions: set[str]) -> tuple[list[str], set[str]]:
    """These convolutions and the nodes that join them, and the maps that they read and write."""
    constants = {tensor.name for tensor in graph.initializer}
    nodes, read, written = [], set[str](), set[str]()
    for node in graph.node:
        joins = node.op_type in BETWEEN_CONVOLUTIONS and constants.isdisjoint(node.input)
        if node.name in convolutions or (joins and not written.isdisjoint(node.input)):
            nodes.append(node.name)
            read.update(filter(None, node.input))
            written.add(node.output[0])
    return nodes, (read | written) - constants


def _enclosed(graph: onnx.GraphProto, convolutions: set[str]) -> set[str]:
    """Convolutions between two integer maps. Left in float, the runtime would quantise them on loading, to 8 bits."""
    _, maps = _region(graph, convolutions)
    clamped = {node.input[0] for node in graph.node if node.op_type in ("Relu", "Clip") and node.output[0] in maps}
    ends = maps | clamped
    return {
        node.name for node in graph.node if node.op_type == "Conv" and node.input[0] in maps and node.output[0] in ends
    }


def _quantize_convolutions(
    model: onnx.ModelProto, convolutions: set[str], calibration: Sequence[np.ndarray]
) -> onnx.ModelProto:
    """Quantise these convolutions and what joins them, so that maps pass from one to the next as integers."""
    nodes, maps = _region(model.graph, convolutions)
    quantizer = QDQQuantizer(
        model,
        weight_qType=QuantType.QInt8,
        activation_qType=QuantType.QUInt8,
        tensors_range=_ranges(model, sorted(maps), calibration),
        nodes_to_quantize=nodes,
        nodes_to_exclude=[],
        op_types_to_quantize=["Conv", *BETWEEN_CONVOLUTIONS],
        extra_options={},
        **WEIGHTS,
    )
    quantizer.quantize_model()
    quantizer.model.topological_sort()
    return quantizer.model.model


def _ranges(model: onnx.ModelProto, tensors: list[str], calibration: Sequence[np.ndarray]) -> TensorsData:
    """Each tensor's least and greatest value, averaged over the images so that one odd image cannot coarsen it.

    The library's calibrator does the same on an unoptimised graph, for every tensor of a type, and so takes longer.
    """
    if not len(calibration):
        raise InputError("Quantising convolutions needs at least one calibration image.")
    probe = onnx.ModelProto()
    probe.CopyFrom(model)
    probe.graph.ClearField("output")
    for name in tensors:
        for operator in ("ReduceMin", "ReduceMax"):
            probe.graph.node.append(helper.make_node(operator, [name], [f"{name}/{operator}"], keepdims=0))
            probe.graph.output.add(name=f"{name}/{operator}")
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1  # Exports run side by side.
    options.log_severity_level = 3
    session = onnxruntime.InferenceSession(probe.SerializeToString(), options, providers=["CPUExecutionProvider"])
    extremes = np.mean([session.run(None, {model.graph.input[0].name: image}) for image in calibration], axis=0)
    if not np.isfinite(extremes).all():
        raise InputError("The model computes NaN or infinity on the calibration images, so it cannot be quantised.")
    ranges = {name: (low, high) for name, (low, high) in zip(tensors, extremes.reshape(-1, 2, 1), strict=True)}
    return TensorsData(CalibrationMethod.MinMax, ranges)
