"""The steps that a sweep, a dry run and an export share."""

import contextlib
from pathlib import Path

from tqdm import tqdm

from workbench.coco.dataset import Dataset, open_dataset
from workbench.export.pool import export_all
from workbench.measure.jobs import Shot
from workbench.measure.machines import Machines, ThisMachine
from workbench.sweeps.plan import Plan
from workbench.sweeps.settings import Settings
from workbench.sweeps.variant import Variant
from workbench.system.errors import InputError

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
    return open_dataset(settings.data, settings.images, seed=settings.seed, exif=settings.exif)


def first_shot(dataset: Dataset | None = None) -> Shot:
    dataset = dataset or open_dataset("sample", 1)
    return Shot(dataset.photos[0].path, dataset.photos[0].sha256, dataset.exif)


def export_missing(plan: Plan) -> None:
    """Give every variant its artifact, or its error."""
    waiting: dict[str, list[Variant]] = {}
    for variant in plan.variants:
        if variant.recipe and not variant.artifact:
            waiting.setdefault(variant.recipe.key, []).append(variant)
    if not waiting:
        return
    recipes = [variants[0].recipe for variants in waiting.values() if variants[0].recipe]
    exports = export_all(recipes, Path(str(first_shot().source)), plan.settings.time_limit or STAGE_SECONDS)
    with contextlib.closing(exports):
        for recipe, error in tqdm(exports, "Exporting", len(recipes), unit="file", smoothing=0):
            for variant in waiting[recipe.key]:
                variant.stage, variant.error = "export", error
                variant.artifact = variant.recipe.cached() if variant.recipe and not error else None
