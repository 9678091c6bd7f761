"""What a sweep would do, without doing it."""

import contextlib

import pandas as pd

from workbench.analysis.wording import listing
from workbench.datasets.dataset import Dataset, pending_downloads
from workbench.device.schema.row import IDENTITY
from workbench.device.system.errors import status_of
from workbench.export.recipe import Recipe
from workbench.models.source import Source
from workbench.models.spec import Spec, size_label
from workbench.sweeps.machines_and_data import connect, open_data
from workbench.sweeps.planned_variant import Failure, Ready, Variant
from workbench.sweeps.settings import Settings
from workbench.sweeps.size_search import ladders
from workbench.sweeps.step1_plan import Plan, make_plan
from workbench.sweeps.step2_recipes import find_weights


def preview(settings: Settings) -> tuple[pd.DataFrame, list[str]]:
    """The rows with the state of their files, and sentences on what is left out and what will be downloaded."""
    with contextlib.closing(connect(settings)) as machines:
        plan = make_plan(settings, machines.hosts, may_search=True)
    downloads = pending_downloads(settings.data, settings.images, seed=settings.seed) if plan.scores_anything else []
    dataset = open_data(settings) if plan.scores_anything and not downloads else None
    plan = find_weights(plan, dataset, download=False)
    for variant in plan.variants:
        match variant.state:
            case Source(reference=reference):
                downloads.append(f"{reference} will be downloaded from the Hugging Face hub.")
            case Recipe(source=Source() as source, weights=None) if source.trained:
                downloads.append(f"The weights of {source.name} will be downloaded, unless rfdetr has them already.")
    rows = [
        (*variant.row_id(threads, host), _state(variant))
        for variant in plan.variants
        for host in plan.hosts
        for threads in plan.threads(host)
    ]
    remarks = [_search(spec, plan, dataset) for spec in plan.searches] + plan.left_out
    if settings.device:
        remarks.append(f"The rows will then be timed on {settings.device}, whose CPU may need other .pte files.")
    return pd.DataFrame(rows, columns=[*IDENTITY, "file"]), [
        *remarks,
        *dict.fromkeys(downloads or ["Nothing will be downloaded."]),
    ]


def _search(spec: Spec, plan: Plan, dataset: Dataset | None) -> str:
    settings = plan.settings
    sizes = ladders.ladders(ladders.own_side(spec, plan), ladders.STEP, dataset)
    squares, *shaped = (" ".join(map(size_label, ladder)) for ladder in sizes)
    in_shape = f", and in the photos' shape {shaped[0]}" if shaped else ""
    return (
        f"{spec} will try, of those that it takes and that may fit, some of the sizes {squares}{in_shape}. It scores "
        f"them in fp32, and makes the best on {listing(settings.runtimes)} in {listing(settings.precisions)}."
    )


def _state(variant: Variant) -> str:
    match variant.state:
        case Failure(error):
            return f"{status_of(error)}: {error}"
        case Ready(_, recipe):
            return "cached" if recipe else "given"
    return "to export"
