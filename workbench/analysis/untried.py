"""Runtimes and precisions that are likely to be faster on a CPU, and that a model's rows leave out."""

from typing import NamedTuple

import pandas as pd

from workbench.analysis.frame import record_of
from workbench.device.schema.format import ONNX, PTE
from workbench.device.schema.precision import FULL
from workbench.device.schema.row import FROM_FILE
from workbench.device.system.host import Cpu
from workbench.runtimes import RUNTIMES

BF16 = {"avx512bf16", "amxbf16"}
VNNI = {"avx512vnni", "avxvnni", "amxint8"}
ARM_DOT_PRODUCTS = {"asimddp", "i8mm"}


class Option(NamedTuple):
    runtime: str
    precision: str


def promising(cpu: Cpu) -> dict[Option, str]:
    """Each with what this CPU has that speaks for it."""
    features, options = set(cpu.features), dict[Option, str]()
    if "avx2" in features:
        options |= {Option(runtime, "int8"): "AVX2" for runtime in ("onnxruntime", "openvino")}
    if features & BF16:
        options[Option("openvino", "bf16")] = "bf16 instructions"
    if features & VNNI:
        # ExecuTorch's XNNPACK has kernels for AVX512-VNNI alone.
        runtimes = (
            ["onnxruntime", "executorch", "openvino"] if "avx512vnni" in features else ["onnxruntime", "openvino"]
        )
        options |= {Option(runtime, "int8"): "int8 instructions (VNNI)" for runtime in runtimes}
    if features & ARM_DOT_PRODUCTS or cpu.name.startswith("Apple M"):
        options |= {Option(runtime, "int8"): "int8 dot products" for runtime in ("onnxruntime", "executorch")}
    return options


def untried(rows: pd.DataFrame) -> tuple[dict[Option, str], bool]:
    """For one model's rows on one host: what they leave out, and whether its files can be converted to that.

    A row that failed or was unavailable has been tried, and says why.
    """
    records = [record_of(row) for row in rows.itertuples()]
    tried = {Option(record.runtime, record.precision) for record in records}
    left = {option: why for option, why in promising(records[0].host.cpu).items() if option not in tried}
    measured = [record for record in records if record.status == "ok"]
    if any(record.model_key and not record.model_key.startswith(FROM_FILE) for record in measured):
        return left, True  # exported from a module
    formats = {RUNTIMES[record.runtime].format for record in measured}
    if formats == {PTE}:
        return left, False
    # The user's own ONNX file. One that is already quantised runs only as it is.
    in_float = any(record.precision in (FULL, "bf16") or record.model_key for record in measured)
    return {
        option: why
        for option, why in left.items()
        if in_float or (RUNTIMES[option.runtime].format == ONNX and option.precision in set(rows.precision))
    }, True
