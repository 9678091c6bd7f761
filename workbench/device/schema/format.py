"""The kinds of model file. Their functions are named and not imported, because only child processes load them."""

from typing import NamedTuple


class Format(NamedTuple):
    suffix: str
    libraries: tuple[str, ...]  # whose versions decide the exported bytes
    exporter: str
    inspector: str | None = None  # None: users cannot bring or ship such a file
    has_methods: bool = False  # one file can hold several input sizes
    quantizer: str = ""
    convertible: bool = False  # a finished float file can still be quantised


ONNX = Format(
    ".onnx",
    ("onnx", "onnxscript", "onnxruntime"),
    "export.onnx.from_torch:write",
    "models.onnx_signature:read",
    quantizer="export.int8.onnx_quantizer:OnnxQuantizer",
    convertible=True,
)
PTE = Format(
    ".pte",
    ("executorch", "torchao"),
    "export.pte:write",
    "models.pte_signature:read",
    has_methods=True,
    quantizer="export.pte:PteQuantizer",
)
MODULE = Format(".pt", (), "export.eager:write")
FORMATS = {each.suffix: each for each in [ONNX, PTE, MODULE]}
PROGRAM_SUFFIXES = tuple(suffix for suffix, each in FORMATS.items() if each.inspector)
