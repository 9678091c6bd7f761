"""Step 2: what a plan needs before exporting: calibration photos, weights, and classes that fit the data."""

import contextlib
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from workbench.datasets.classes import COCO_CLASSES, has_class
from workbench.datasets.dataset import Dataset, has_train_split, open_calibration
from workbench.device.schema.artifact import ArtifactFile
from workbench.device.schema.precision import PRECISIONS
from workbench.device.schema.row import FROM_FILE
from workbench.device.system.errors import InputError, UnavailableError, unknown
from workbench.device.system.hardware import usable_cores
from workbench.device.system.host import this_cpu
from workbench.device.system.progress import say_once
from workbench.device.system.worker import StandingWorker, WorkerError
from workbench.export.recipe import Budget, Recipe
from workbench.lowering.convolution_forms import AUTO, rule_for
from workbench.models.custom import Model
from workbench.models.source import Source, transformers_config, weights_key, weights_path
from workbench.sweeps.planned_variant import Failure, Ready, Variant
from workbench.sweeps.step1_plan import Plan

UNTRAINED_CALIBRATION_PHOTOS = 4
NO_CALIBRATION = "int8 needs `calibration`: a folder of photos like the scored ones, but not the same."


class Weights(NamedTuple):
    path: Path | None
    key: str


def find_weights(plan: Plan, dataset: Dataset | None, *, download: bool, drafts: bool = False) -> Plan:
    """Each source as a recipe or a cached artifact, once its classes are known to fit the dataset.

    A draft is only to be timed, so it is quantised as untrained weights are: on few photos, with no search.
    """
    settings, calibration = plan.settings, _calibration(plan, dataset)
    sources = {v.state.reference: v.state for v in plan.variants if isinstance(v.state, Source)}
    weights = {reference: _weights(source, download) for reference, source in sources.items()}
    classes = _classes_by_model(plan, weights) if dataset or calibration else []
    if dataset:
        _check_classes(classes, dataset, settings.class_map)
    convolution, threads = _tuning(plan)

    def with_recipe(variant: Variant) -> Variant:
        if isinstance(source := variant.state, ArtifactFile):
            found: Weights | Failure | None = Weights(source.path, FROM_FILE + source.sha256)
        elif not isinstance(source, Source) or (found := weights[source.reference]) is None:
            return variant
        if not isinstance(found, Weights):
            return variant.at(found) if found else variant
        name, precision = variant.runtime.recipe_for(variant.precision), PRECISIONS[variant.precision]
        recipe = Recipe(source, *found, name, precision.stored, None, ())
        if name == "tuned":
            recipe = replace(recipe, convolution=convolution, threads=threads)
        if precision.calibrated:
            if calibration is None:  # the user's own file still runs as it is
                return variant.at(Failure(UnavailableError(NO_CALIBRATION)))
            if variant.gets_ap and not drafts:
                labels = _labels(dict(classes).get(variant.model, {}), calibration, settings.class_map)
                budget = Budget(settings.max_ap_loss, *labels)
                recipe = replace(recipe, calibration=calibration.photos, budget=budget)
            else:
                recipe = replace(recipe, calibration=calibration.photos[:UNTRAINED_CALIBRATION_PHOTOS])
        return variant.ready(artifact, recipe) if (artifact := recipe.cached()) else variant.at(recipe)

    return plan.after(with_recipe)


def _tuning(plan: Plan) -> tuple[str, int | None]:
    """How a .pte's layers get their forms, and on how many threads if that is by timing them here."""
    if plan.settings.convolution != AUTO:
        return plan.settings.convolution, None
    if plan.device and plan.device.cpu != this_cpu():
        return rule_for(plan.device.cpu.features), None
    return AUTO, min(max(plan.threads(plan.device or plan.hosts[0])), usable_cores())


def _calibration(plan: Plan, dataset: Dataset | None) -> Dataset | None:
    settings = plan.settings
    waiting = [v for v in plan.variants if isinstance(v.state, Source | ArtifactFile)]
    if not (waiting := [variant for variant in waiting if PRECISIONS[variant.precision].calibrated]):
        return None
    if not any(variant.gets_ap for variant in waiting):
        return open_calibration(settings.calibration or "sample", UNTRAINED_CALIBRATION_PHOTOS, exif=settings.exif)
    scored = {photo.sha256 for photo in dataset.photos} if dataset else set()
    if settings.calibration:
        calibration = open_calibration(settings.calibration, exif=settings.exif)
        shared = [photo.path.name for photo in calibration.photos if photo.sha256 in scored]
        # A draw from a large set may meet a scored photo by chance. That one is left out.
        if shared and (calibration.total == len(calibration.photos) or 2 * len(shared) > len(calibration.photos)):
            raise InputError(
                f"{len(shared)} calibration photos, such as {shared[0]}, are also scored. Keep the two apart."
            )
        if shared:
            say_once(f"{len(shared)} calibration photos, such as {shared[0]}, are also scored, and are left out.")
        return _distinct(calibration, scored)
    has_train = (dataset or "data" in settings.model_fields_set) and has_train_split(settings.data)
    if has_train and (train := _distinct(open_calibration(settings.data, exif=settings.exif), scored)).photos:
        return train
    if any(isinstance(variant.state, Source) for variant in waiting):
        raise InputError(NO_CALIBRATION)
    return None


def _distinct(calibration: Dataset, scored: set[str]) -> Dataset:
    """Without copies, which would pass for evidence, and without the photos that are scored."""
    first = {photo.sha256: index for index, photo in reversed(list(enumerate(calibration.photos)))}
    return calibration.part(sorted(index for sha256, index in first.items() if sha256 not in scored))


def _labels(classes: dict[int, str], calibration: Dataset, class_map: dict[str, str]) -> tuple[Dataset, dict[int, int]]:
    """Photos whose labels name none of the model's classes serve as unlabelled ones."""
    try:
        dataset, match = calibration.for_model(classes, class_map)
    except InputError:
        return calibration, {}
    return dataset, dict(match.index)


def _weights(source: Source, download: bool) -> Weights | Failure | None:
    """None if they are still on the hub."""
    try:
        path = weights_path(source, download=download)
        return Weights(path, weights_key(source, path)) if path or not source.on_hub else None
    except (OSError, InputError) as error:
        return Failure(error)


def _classes(source: Source, weights: Path | None) -> dict[int, str]:
    if weights is None:
        return COCO_CLASSES
    if source.loader == "transformers":
        return {int(slot): name for slot, name in transformers_config(weights).get("id2label", {}).items()}
    with contextlib.closing(StandingWorker()) as helper:
        return helper.get(time_limit=600).call(_checkpoint_classes, source, weights)


def _checkpoint_classes(source: Source, weights: Path) -> dict[int, str]:
    from workbench.models.loading import load_module  # here, so that only the child imports torch

    return load_module(source, weights, source.size)[1].classes


def _classes_by_model(plan: Plan, weights: dict[str, Weights | Failure | None]) -> list[tuple[str, dict[int, str]]]:
    own = {model.name: model.manifest.classes for model in plan.settings.models if isinstance(model, Model)}
    known = []
    for variant in (variant for variant in plan.variants if variant.gets_ap):
        if isinstance(state := variant.state, Source) and isinstance(found := weights[state.reference], Weights):
            with contextlib.suppress(WorkerError, InputError, UnavailableError):  # the export will say why
                own[state.name] = own.get(state.name) or _classes(state, found.path)
        file = state.artifact if isinstance(state, Ready) else state
        if names := file.manifest.classes if isinstance(file, ArtifactFile) else own.get(variant.model):
            known.append((variant.model, names))
    return known


def _check_classes(known: list[tuple[str, dict[int, str]]], dataset: Dataset, class_map: dict[str, str]) -> None:
    for name in class_map:
        if known and not any(has_class(names, name) for _, names in known):
            raise unknown("model class", name, {each for _, names in known for each in names.values()})
    for model, names in known:
        try:
            dataset.for_model(names, class_map)
        except InputError as error:
            raise InputError(f"{model}: {error} (See `class_map` and `data`.)") from None
