"""Step 3: make each recipe's file, unless the cache has it."""

import contextlib
from pathlib import Path

from workbench.export.pool import export_all
from workbench.export.recipe import Recipe
from workbench.sweeps.machines_and_data import STAGE_SECONDS, first_photo
from workbench.sweeps.planned_variant import Failure, Variant
from workbench.sweeps.step1_plan import Plan
from workbench.system.progress import progress


def export_missing(plan: Plan) -> Plan:
    """Each recipe as its artifact, or as what went wrong."""
    recipes = {variant.state.key: variant.state for variant in plan.variants if isinstance(variant.state, Recipe)}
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
        if not isinstance(recipe := variant.state, Recipe):
            return variant
        if artifact := recipe.cached():
            return variant.ready(artifact, recipe)
        return variant.at(Failure(errors[recipe.key] or OSError("The export has gone from the cache."), "export"))

    return plan.after(exported)
