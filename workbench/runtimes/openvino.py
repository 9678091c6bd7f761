"""OpenVINO's CPU plugin, on the same ONNX file that ONNX Runtime reads."""

import sys

import numpy as np

from workbench.runtimes.protocol import OperatorTime, Session
from workbench.schema.artifact import ArtifactFile, TensorSpec

# Importing OpenVINO's model converter, which is not needed here, sends usage statistics.
sys.modules.setdefault("openvino.tools.ovc", None)  # type: ignore[arg-type]

import openvino  # noqa: E402

# Products with weights are FullyConnected here, which leaves MatMul to attention.
OPERATOR_NAMES = {"MatMul": "MatMul (batched)"}


class OpenVinoSession(Session):
    def __init__(self, artifact: ArtifactFile, threads: int, *, profiled: bool = False) -> None:
        config = {
            "PERFORMANCE_HINT": "LATENCY",
            "INFERENCE_NUM_THREADS": threads,
            "ENABLE_HYPER_THREADING": True,  # or it stops at the number of physical cores
            "INFERENCE_PRECISION_HINT": "f32",  # the default is bf16 or fp16 wherever the CPU has them
            "PERF_COUNT": profiled,
        }
        compiled = openvino.Core().compile_model(str(artifact.path), "CPU", config)
        if compiled.get_property("INFERENCE_PRECISION_HINT") != openvino.Type.f32:
            raise RuntimeError("OpenVINO would not compute in fp32.")
        self.threads = compiled.get_property("INFERENCE_NUM_THREADS")
        self.inputs = [
            TensorSpec(
                name=port.any_name,
                shape=tuple(side.get_length() if side.is_static else None for side in port.partial_shape),
                dtype=str(port.element_type.to_dtype()),
            )
            for port in compiled.inputs
        ]
        self._request = compiled.create_infer_request()
        self._profiled = profiled
        self._calls: list[list[OperatorTime]] = []

    def _write_inputs(self, arrays: list[np.ndarray]) -> None:
        self._request.set_input_tensors([openvino.Tensor(array) for array in arrays])

    def execute(self) -> None:
        self._request.infer(share_outputs=True)
        if self._profiled:
            self._calls.append(
                [
                    OperatorTime(
                        OPERATOR_NAMES.get(node.node_type, node.node_type),
                        "OpenVINO CPU",
                        node.real_time.total_seconds() * 1000,
                    )
                    for node in self._request.profiling_info
                    if node.real_time
                ]
            )

    def outputs(self) -> list[np.ndarray]:
        return [tensor.data.copy() for tensor in self._request.output_tensors]

    def operator_times(self) -> list[list[OperatorTime]]:
        return self._calls


SESSION = OpenVinoSession
