"""Step 3: make each recipe's file, unless the cache has it, and check the files before they are timed."""

import contextlib
from collections.abc import Callable
from pathlib import Path

from workbench.datasets.dataset import Dataset
from workbench.device.schema.precision import FULL
from workbench.device.system.progress import progress
from workbench.device.system.worker import StandingWorker
from workbench.export.pool import export_all
from workbench.export.recipe import Recipe
from workbench.sweeps.early_checks import checked_on_its_runtime, is_users_module, setup_findings
from workbench.sweeps.given_files import not_convertible
from workbench.sweeps.machines_and_data import STAGE_SECONDS, first_photo
from workbench.sweeps.planned_variant import Failure, Variant
from workbench.sweeps.step1_plan import Plan


def make_files(plan: Plan, dataset: Dataset | None) -> Plan:
    """Export what is missing. With a dataset, users' manifests are checked on it, before the long search for int8."""

    def is_needed_first(variant: Variant) -> bool:
        return isinstance(variant.state, Recipe) and is_users_module(variant.state) and variant.precision == FULL

    with contextlib.closing(StandingWorker()) as helper:
        plan = export_missing(plan, is_needed_first)
        findings = setup_findings(plan, dataset, helper) if dataset else {}
        plan = export_missing(plan)
        # A module that has only int8 rows is checked on one of those.
        findings |= setup_findings(plan, dataset, helper, skip=findings) if dataset else {}
        return plan.after(
            lambda variant: checked_on_its_runtime(variant, plan, helper).noting(findings.get(variant.model, []))
        )


def export_missing(plan: Plan, wanted: Callable[[Variant], bool] = bool) -> Plan:
    """Each recipe as its artifact, or as what went wrong."""
    recipes = {
        variant.state.key: variant.state
        for variant in filter(wanted, plan.variants)
        if isinstance(variant.state, Recipe)
    }
    if not recipes:
        return plan
    photo, limit = Path(str(first_photo().source)), plan.settings.time_limit or STAGE_SECONDS
    names = {v.state.key: f"{v.model} on {v.runtime.name}" for v in plan.variants if isinstance(v.state, Recipe)}
    errors: dict[str, Exception | None] = {}
    under_way: dict[str, str] = {}
    with (
        contextlib.closing(export_all(list(recipes.values()), photo, limit)) as events,
        progress(None, f"Exporting {len(recipes)} file(s)", len(recipes), unit="file", smoothing=0) as bar,
    ):
        for recipe, event in events:
            if isinstance(event, str):
                under_way[recipe.key] = f"{names[recipe.key]}: {event}"
            else:
                errors[recipe.key] = event
                under_way.pop(recipe.key, None)
                bar.update()
            bar.set_postfix_str("; ".join(under_way.values()))

    def exported(variant: Variant) -> Variant:
        if not isinstance(recipe := variant.state, Recipe) or recipe.key not in recipes:
            return variant
        if artifact := recipe.cached():
            return variant.ready(artifact, recipe)
        error = errors[recipe.key] or OSError("The export has gone from the cache.")
        if recipe.converts and not isinstance(error, OSError):  # the file itself is sound, and its other rows stand
            error = not_convertible(str(error).partition("\n")[0])
        return variant.at(Failure(error, "export"))

    return plan.after(exported)
