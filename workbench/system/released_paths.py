"""Import paths that a release's docs or notebooks used, and where their modules are now."""

import importlib
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType

MOVED = {
    "workbench.frame": "workbench.analysis.frame",
    "workbench.coco": "workbench.datasets",
    "workbench.coco.dataset": "workbench.datasets.dataset",
    "workbench.export.convolution_choice": "workbench.lowering.convolution_choice",
}


class _Redirect:
    """Both the finder and the loader of those paths."""

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name in MOVED else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = importlib.import_module(MOVED[module.__name__])


def install() -> None:
    sys.meta_path.insert(0, _Redirect())  # first, or a moved package's modules would be loaded a second time
