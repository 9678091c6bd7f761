"""Step 1: the variants that settings ask for."""

import contextlib
import importlib.util
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

from workbench.device.schema.precision import PRECISIONS
from workbench.device.system.errors import InputError, UnavailableError
from workbench.device.system.host import Host
from workbench.device.system.worker import StandingWorker
from workbench.models.custom import Model
from workbench.models.source import Source, sources_of, transformers_config
from workbench.models.spec import Spec, parse_spec
from workbench.runtimes import RUNTIMES, Runtime
from workbench.sweeps.given_files import file_variants, not_offered, program_files, why_no_row
from workbench.sweeps.planned_variant import Failure, Ready, Variant
from workbench.sweeps.settings import Settings, check_row_count


@dataclass(frozen=True)
class Plan:
    settings: Settings
    hosts: list[Host]
    variants: list[Variant]
    searches: list[Spec] = field(default_factory=list)  # the models with @auto, which have no variants yet
    device: Host | None = None  # which will time the finished rows again, and decide

    def after(self, stage: Callable[[Variant], Variant]) -> "Plan":
        return replace(self, variants=list(map(stage, self.variants)))

    def threads(self, host: Host) -> list[int]:
        return self.settings.threads or [host.cores]

    @property
    def left_out(self) -> list[str]:
        """Why a runtime of the sweep has no row for a model."""
        reasons = []
        models: dict[str, list[Variant]] = {}
        for variant in self.variants:
            models.setdefault(variant.search.model if variant.search else variant.model, []).append(variant)
        for model, own in models.items():
            absent = [name for name in self.settings.runtimes if all(name != each.runtime.name for each in own)]
            reasons += [why_no_row(model, RUNTIMES[name], own) for name in absent]
        return reasons

    @property
    def scores_anything(self) -> bool:
        return bool(self.searches) or any(variant.gets_ap for variant in self.variants)


def make_plan(
    settings: Settings, hosts: list[Host], *, may_search: bool = False, helper: StandingWorker | None = None
) -> Plan:
    """The variants, with the user's own files read and understood. Nothing is downloaded."""
    variants: list[Variant] = []
    trained = not settings.untrained
    models = [model if isinstance(model, Model) else parse_spec(model) for model in settings.models]
    if (searches := [model for model in models if isinstance(model, Spec) and model.auto]) and not may_search:
        raise InputError(f"Only a sweep can search {searches[0]}. Here, give a size.")
    if searches and settings.untrained:
        raise InputError("@auto goes by AP, which untrained weights do not have. Give sizes, as in @320+480.")
    with contextlib.closing(StandingWorker()) as own:
        for model in (model for model in models if model not in searches):
            if isinstance(model, Model):
                variants += _exported_variants(model.source(trained), settings)
            elif files := program_files(model):
                variants += file_variants(model, files, settings, helper or own)
            else:
                variants += [v for s in sources_of(model, trained) for v in _exported_variants(s, settings)]
    plan = Plan(settings, hosts, _without_repeats(variants), searches)
    check_row_count(len(plan.variants) * sum(len(plan.threads(host)) for host in hosts))

    def if_installed(variant: Variant) -> Variant:
        if isinstance(variant.state, Failure):
            return variant
        if not any(variant.runtime.library in host.versions for host in hosts):
            return variant.at(not_installed(variant.runtime))
        if not isinstance(variant.state, Ready) and PRECISIONS[variant.precision].calibrated:
            # The file is made and tried here, whichever machines then run it.
            for library in (variant.runtime.library, *variant.runtime.quantizer_libraries):
                if not importlib.util.find_spec(library):
                    return variant.at(_missing(library))
        return variant

    return plan.after(if_installed)


def not_installed(runtime: Runtime) -> Failure:
    return _missing(runtime.library)


def _missing(library: str) -> Failure:
    return Failure(UnavailableError(f"{library} is not installed: `pip install {library}`."))


def _exported_variants(source: Source, settings: Settings) -> Iterator[Variant]:
    if source.loader == "transformers" and not source.on_hub:
        transformers_config(Path(source.reference))
    for runtime in map(RUNTIMES.__getitem__, settings.runtimes):
        for precision in settings.precisions:
            error = source.unavailable()
            if precision not in runtime.precisions:
                error = not_offered(precision, runtime)
            yield Variant(source.name, runtime, precision, Failure(error) if error else source)


def _without_repeats(variants: list[Variant]) -> list[Variant]:
    seen: dict[tuple[str, str, str], Variant] = {}
    for variant in variants:
        first = seen.setdefault(variant.id, variant)
        if first.state != variant.state and not all(isinstance(each.state, Failure) for each in (first, variant)):
            raise InputError(f"Two models are both called {variant.model!r}. Name them apart, as in NAME=PATH.")
    return list(seen.values())
