"""Which object detector to ship on a CPU, on which runtime, and how sure that answer is."""

import importlib
import os
from typing import Any

# Libraries read these as they start, here or in a child process, and then keep no usage statistics.
os.environ.update(ORT_DISABLE_TELEMETRY="1", NNCF_CI="1", HF_HUB_DISABLE_TELEMETRY="1")
os.environ.setdefault("HF_HUB_VERBOSITY", "error")  # the one library that would talk in a sweep's own process
os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")  # it shows several, even for a cached model

# Imported on first use: timing processes import this package too, and their memory is measured.
_HOMES = {
    "sweep": "watching",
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
    "Manifest": "device.schema.manifest",
    "InputError": "device.system.errors",
    "SweepError": "device.system.errors",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'workbench' has no attribute {name!r}")
    return getattr(importlib.import_module(f"workbench.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
