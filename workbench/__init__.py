"""Which object detector to ship on a CPU, on which runtime, and how sure that answer is."""

import importlib
from typing import Any

from workbench.system import released_paths

released_paths.install()

# Imported on first use: timing processes import this package too, and their memory is measured.
_HOMES = {
    "sweep": "sweeps.run",
    "load": "analysis.frame",
    "compare": "analysis.comparison",
    "recommend": "analysis.recommendation",
    "class_ap": "analysis.breakdown",
    "threshold_curve": "analysis.breakdown",
    "errors": "analysis.failures",
    "error_costs": "analysis.failures",
    "explain": "reporting.explanation",
    "plot": "reporting.main_plot",
    "plot_threshold": "reporting.detail_plots",
    "plot_errors": "reporting.detail_plots",
    "plot_classes": "reporting.detail_plots",
    "plot_distributions": "reporting.detail_plots",
    "plot_thread_scaling": "reporting.detail_plots",
    "table": "reporting.tables",
    "show": "reporting.drawing",
    "explorer": "reporting.widgets",
    "report": "reporting.rendering",
    "ship": "shipping.ship",
    "export_model": "by_hand",
    "Runner": "by_hand",
    "time_runners": "by_hand",
    "evaluate": "by_hand",
    "draw": "reporting.drawing",
    "open_dataset": "datasets.dataset",
    "Model": "models.custom",
    "Manifest": "schema.manifest",
    "InputError": "system.errors",
    "SweepError": "system.errors",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'workbench' has no attribute {name!r}")
    return getattr(importlib.import_module(f"workbench.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
