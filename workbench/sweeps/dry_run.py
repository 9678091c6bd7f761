"""What a sweep would do, without doing it."""

import contextlib

import pandas as pd

from workbench.coco.dataset import pending_downloads
from workbench.sweeps.plan import make_plan
from workbench.sweeps.preparation import check_calibration, find_weights
from workbench.sweeps.settings import Settings
from workbench.sweeps.stages import connect, open_data
from workbench.sweeps.variant import Variant
from workbench.system.errors import UnavailableError


def preview(settings: Settings) -> tuple[pd.DataFrame, list[str]]:
    """The rows with the state of their files, and sentences on what will be downloaded."""
    with contextlib.closing(connect(settings)) as machines:
        plan = make_plan(settings, machines.hosts)
    downloads = pending_downloads(settings.data, settings.images, seed=settings.seed) if plan.scores_anything else []
    dataset = open_data(settings) if plan.scores_anything and not downloads else None
    find_weights(plan, dataset, check_calibration(plan, dataset), download=False)
    for variant in plan.variants:
        if (source := variant.source) and not variant.error and not variant.artifact:
            if source.on_hub and not variant.recipe:
                downloads.append(f"{source.reference} will be downloaded from the Hugging Face hub.")
            elif source.trained and variant.recipe and not variant.recipe.weights:
                downloads.append(f"The weights of {source.name} will be downloaded, unless rfdetr has them already.")
    rows = [
        (variant.model, variant.runtime.name, variant.precision, threads, host.name, _state(variant))
        for variant in plan.variants
        for host in plan.hosts
        for threads in plan.threads(host)
    ]
    columns = ["model", "runtime", "precision", "threads", "host", "file"]
    return pd.DataFrame(rows, columns=columns), list(dict.fromkeys(downloads))


def _state(variant: Variant) -> str:
    if variant.error:
        return f"{'unavailable' if isinstance(variant.error, UnavailableError) else 'failed'}: {variant.error}"
    return "to export" if not variant.artifact else "cached" if variant.source else "given"
