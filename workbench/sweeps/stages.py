"""The steps that a sweep, a dry run and an export share."""

import contextlib
from pathlib import Path

from workbench.datasets.dataset import Dataset, open_dataset
from workbench.export.pool import export_all
from workbench.export.recipe import Recipe
from workbench.measure.jobs import PhotoFile
from workbench.measure.machines import Machines, ThisMachine
from workbench.sweeps.plan import Plan
from workbench.sweeps.settings import Settings
from workbench.sweeps.variant import Failure, Variant
from workbench.system.errors import InputError
from workbench.system.progress import progress

STAGE_SECONDS = 1800


def connect(settings: Settings) -> Machines:
    if not settings.cluster:
        return ThisMachine()
    try:
        from workbench.measure.cluster import Cluster
    except ModuleNotFoundError:
        raise InputError("`cluster` needs Dask: `pip install distributed`, or install the `cluster` extra.") from None
    return Cluster(settings.cluster)


def open_data(settings: Settings) -> Dataset:
    return open_dataset(
        settings.data, settings.images, seed=settings.seed, exif=settings.exif, max_detections=settings.max_detections
    )


def first_photo(dataset: Dataset | None = None) -> PhotoFile:
    dataset = dataset or open_dataset("sample", 1)
    return PhotoFile(dataset.photos[0].path, dataset.photos[0].sha256, dataset.exif)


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
        progress(desc="Exporting", total=len(recipes), unit="file", smoothing=0) as bar,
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
