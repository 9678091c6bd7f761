"""What an ONNX model's tensors hold on the calibration photos."""

from collections.abc import Sequence

import numpy as np
import onnx
import onnxruntime
from onnx import helper

from workbench.device.system.errors import InputError
from workbench.export.onnx.graph_tools import Feeds, with_nodes


def grid_over(low: float, high: float) -> tuple[np.float32, np.uint8]:
    """The step and the zero point of 256 levels that span a range and hold zero."""
    low, high = min(low, 0), max(high, 0)
    step = (high - low) / 255 or 1e-6
    return np.float32(step), np.uint8(round(-low / step))


def statistics(
    model: onnx.ModelProto, ranged: list[str], averaged: list[str], calibration: Sequence[Feeds]
) -> tuple[dict[str, tuple[float, float]], dict[str, np.ndarray]]:
    """The extremes of some maps and the channel means of others, over all the photos."""
    if not ranged and not averaged:
        return {}, {}
    probes = [(operator, name) for name in ranged for operator in ("ReduceMin", "ReduceMax")]
    probes += [("GlobalAveragePool", name) for name in averaged]
    probe = onnx.ModelProto()
    probe.CopyFrom(model)
    probe.graph.ClearField("output")
    for operator, name in probes:
        probe.graph.node.append(helper.make_node(operator, [name], [f"{name}/{operator}"]))
        probe.graph.output.add(name=f"{name}/{operator}")
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = 3
    probe = with_nodes(probe, probe.graph.node, probe.graph.initializer)
    session = onnxruntime.InferenceSession(probe.SerializeToString(), options, providers=["CPUExecutionProvider"])
    runs = [session.run(None, feeds) for feeds in calibration]
    values = {key: np.concatenate(arrays) for key, *arrays in zip(probes, *runs, strict=True)}
    if not all(np.isfinite(value).all() for value in values.values()):
        raise InputError("The model computes NaN or infinity on the calibration images, so it cannot be quantised.")
    ranges = {name: (values["ReduceMin", name].min(), values["ReduceMax", name].max()) for name in ranged}
    return ranges, {name: values["GlobalAveragePool", name].mean(0).ravel() for name in averaged}
