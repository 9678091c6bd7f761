"""From settings to orders. The user's own files are read and understood, and nothing is downloaded."""

from collections.abc import Sequence
from pathlib import Path

from workbench.device.system.errors import InputError
from workbench.device.system.host import Host
from workbench.device.system.worker import StandingWorker
from workbench.export.order import Order
from workbench.models.custom import Model
from workbench.models.source import sources_of, transformers_config
from workbench.models.spec import Spec, parse_spec
from workbench.runtimes import RUNTIMES
from workbench.sweeps.given_files import file_orders, program_files, why_no_row
from workbench.sweeps.settings import Settings, check_row_count


def models_of(settings: Settings) -> tuple[list[Spec | Model], list[Spec]]:
    """Those that have their sizes, and those with @auto."""
    models = [model if isinstance(model, Model) else parse_spec(model) for model in settings.models]
    searched = [model for model in models if isinstance(model, Spec) and model.auto]
    if searched and settings.untrained:
        raise InputError("@auto goes by AP, which untrained weights do not have. Give sizes, as in @320+480.")
    return [model for model in models if model not in searched], searched


def sized_models(settings: Settings) -> list[Spec | Model]:
    sized, searched = models_of(settings)
    if searched:
        raise InputError(f"Only a sweep can search {searched[0]}. Here, give a size.")
    return sized


def orders_for(
    models: Sequence[Spec | Model], settings: Settings, helper: StandingWorker, *, needs_decoder: bool = True
) -> list[Order]:
    """One for each model, size, runtime and precision."""
    orders: dict[tuple[str, str, str], Order] = {}
    for model in models:
        if isinstance(model, Spec) and program_files(model):
            own = file_orders(model, settings, helper, needs_decoder=needs_decoder)
        else:
            own = _module_orders(model, settings)
        for order in own:
            first = orders.setdefault((order.model, order.runtime.name, order.precision), order)
            both_unreadable = isinstance(first.source, Exception) and isinstance(order.source, Exception)
            if first.source != order.source and not both_unreadable:
                raise InputError(f"Two models are both called {order.model!r}. Name them apart, as in NAME=PATH.")
    return list(orders.values())


def check_size(orders: Sequence[Order], settings: Settings, hosts: Sequence[Host]) -> None:
    check_row_count(len(orders) * len(hosts) * max(len(settings.threads), 1))


def left_out(orders: Sequence[Order], settings: Settings) -> list[str]:
    """Why a runtime of the sweep has no row for a model."""
    reasons = []
    for model in dict.fromkeys(order.model for order in orders):
        own = [order for order in orders if order.model == model]
        absent = [name for name in settings.runtimes if all(name != order.runtime.name for order in own)]
        reasons += [why_no_row(model, RUNTIMES[name], own) for name in absent]
    return reasons


def _module_orders(model: Spec | Model, settings: Settings) -> list[Order]:
    if isinstance(model, Model):
        sources, classes = [model.source(not settings.untrained)], model.manifest.classes
    else:
        sources, classes = sources_of(model, not settings.untrained), None
    if sources[0].loader == "transformers" and not sources[0].on_hub:
        transformers_config(Path(sources[0].reference))  # which refuses a folder that cannot be loaded
    return [
        Order(source.name, source, RUNTIMES[runtime], precision, classes)
        for source in sources
        for runtime in settings.runtimes
        for precision in settings.precisions
    ]
