"""The runtimes, as a table. Each has one module, which only child processes import."""

import importlib
from dataclasses import dataclass

from workbench.runtimes.protocol import Session

RECIPE_SUFFIXES = {"onnx": ".onnx", "module": ".pt"} | dict.fromkeys(["tuned", "stock", "portable", "cpu"], ".pte")


@dataclass(frozen=True)
class Runtime:
    name: str
    library: str  # the distribution that runs it, and the module in this folder
    recipe: str  # how a PyTorch module is exported for it
    precisions: tuple[str, ...] = ("fp32",)

    @property
    def suffix(self) -> str:
        return RECIPE_SUFFIXES[self.recipe]

    def session_class(self) -> type[Session]:
        return importlib.import_module(f"workbench.runtimes.{self.library}").SESSION


RUNTIMES = {
    runtime.name: runtime
    for runtime in [
        Runtime("onnxruntime", "onnxruntime", "onnx", ("fp32", "int8")),
        Runtime("executorch", "executorch", "tuned", ("fp32", "int8")),
        Runtime("executorch-stock", "executorch", "stock"),
        Runtime("executorch-portable", "executorch", "portable"),
        Runtime("executorch-cpu", "executorch", "cpu"),
        Runtime("openvino", "openvino", "onnx"),
        Runtime("torch", "torch", "module"),
    ]
}
