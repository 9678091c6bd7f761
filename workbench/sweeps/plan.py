"""The variants that settings ask for."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from workbench.models.custom import Model
from workbench.models.source import Source, sources_of, transformers_config
from workbench.models.spec import parse_spec
from workbench.runtimes import RUNTIMES, Runtime
from workbench.sweeps.given_files import file_variants, program_files
from workbench.sweeps.settings import Settings, check_row_count
from workbench.sweeps.variant import Variant
from workbench.system.errors import InputError, UnavailableError
from workbench.system.host import Host
from workbench.system.worker import StandingWorker


@dataclass
class Plan:
    settings: Settings
    hosts: list[Host]
    variants: list[Variant] = field(default_factory=list)
    classes: dict[str, dict[int, str]] = field(default_factory=dict)  # of the models that will be scored

    def threads(self, host: Host) -> list[int]:
        return self.settings.threads or [host.cores]

    @property
    def scores_anything(self) -> bool:
        return any(variant.gets_ap for variant in self.variants)


def make_plan(settings: Settings, hosts: list[Host]) -> Plan:
    """The variants, with the user's own files read and understood. Nothing is downloaded."""
    plan = Plan(settings, hosts)
    trained = not settings.untrained
    models = [model if isinstance(model, Model) else parse_spec(model) for model in settings.models]
    with contextlib.closing(StandingWorker()) as helper:
        for model in models:
            if isinstance(model, Model):
                plan.variants += _exported_variants(model.source(trained), settings)
                plan.classes[model.name] = model.manifest.classes
            elif files := program_files(model):
                plan.variants += file_variants(model, files, settings, helper)
            else:
                plan.variants += [v for s in sources_of(model, trained) for v in _exported_variants(s, settings)]
    _drop_repeats(plan)
    check_row_count(len(plan.variants) * sum(len(plan.threads(host)) for host in hosts))
    for variant in plan.variants:
        if variant.error is None and not any(variant.runtime.library in host.versions for host in hosts):
            variant.error = not_installed(variant.runtime)
    return plan


def not_installed(runtime: Runtime) -> UnavailableError:
    return UnavailableError(f"{runtime.library} is not installed: `pip install {runtime.library}`.")


def _exported_variants(source: Source, settings: Settings) -> Iterator[Variant]:
    if source.loader == "transformers" and not source.on_hub:
        transformers_config(Path(source.reference))
    for runtime in map(RUNTIMES.__getitem__, settings.runtimes):
        for precision in settings.precisions:
            variant = Variant(source.name, runtime, precision, source, error=source.unavailable())
            if precision not in runtime.precisions:
                variant.error = UnavailableError(f"{precision} is not offered on {runtime.name}.")
            yield variant


def _drop_repeats(plan: Plan) -> None:
    seen: dict[tuple[str, str, str], Variant] = {}
    for variant in plan.variants:
        first = seen.setdefault((variant.model, variant.runtime.name, variant.precision), variant)
        if (first.source, first.artifact) != (variant.source, variant.artifact):
            raise InputError(f"Two models are both called {variant.model!r}. Name them apart, as in NAME=PATH.")
    plan.variants = list(seen.values())
