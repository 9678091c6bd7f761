"""From settings to rows. Whatever can be refused is refused here, before any long work."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from workbench.artifact import ArtifactFile
from workbench.coco.classes import COCO_CLASSES
from workbench.coco.dataset import Dataset, Photo, calibration_photos
from workbench.errors import InputError, UnavailableError, UnusableModelError, unknown
from workbench.export.pool import fastest_convolution
from workbench.export.recipe import Recipe
from workbench.measure.accuracy import has_class, match_model
from workbench.measure.host import Host
from workbench.measure.worker import StandingWorker, WorkerError
from workbench.models.custom import Model
from workbench.models.files import open_file
from workbench.models.source import Source, sources_of, transformers_config, weights_key, weights_path
from workbench.models.spec import CHECKPOINT_SUFFIXES, PROGRAM_SUFFIXES, Spec, parse_spec, size_label, split_method
from workbench.runtimes import RUNTIMES, Runtime
from workbench.settings import Settings, check_row_count

UNTRAINED_CALIBRATION_PHOTOS = 4


@dataclass
class Variant:
    """A model on a runtime at a precision. It has one artifact, and a row for each host and thread count."""

    model: str
    runtime: Runtime
    precision: str
    source: Source | None = None
    artifact: ArtifactFile | None = None
    recipe: Recipe | None = None
    error: Exception | None = None
    stage: str = "load"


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
        return any(map(_is_trained, self.variants))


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
            elif files := _program_files(model):
                plan.variants += _file_variants(model, files, settings, helper)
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


def _is_trained(variant: Variant) -> bool:
    described = variant.artifact.manifest if variant.artifact else variant.source
    return variant.error is None and described is not None and described.trained


def _exported_variants(source: Source, settings: Settings) -> Iterator[Variant]:
    if source.loader == "transformers" and not source.on_hub:
        transformers_config(Path(source.reference))
    for runtime in map(RUNTIMES.__getitem__, settings.runtimes):
        for precision in settings.precisions:
            variant = Variant(source.name, runtime, precision, source, error=source.unavailable())
            if precision not in runtime.precisions:
                variant.error = UnavailableError(f"{precision} is not offered on {runtime.name}.")
            yield variant


def _program_files(spec: Spec) -> list[tuple[Path, str | None]]:
    """The exported files that a spec names, or none if it names something to export."""
    files: list[tuple[Path, str | None]] = []
    for path, method in map(split_method, spec.parts if spec.is_path else []):
        if path.is_dir() and not (path / "config.json").exists():
            inside = sorted(file for file in path.glob("[!.]*") if file.suffix.lower() in PROGRAM_SUFFIXES)
            if not inside:
                raise InputError(f"{path} holds no .onnx or .pte file, and no config.json of a transformers model.")
            files += [(file, None) for file in inside]
        elif path.suffix.lower() in PROGRAM_SUFFIXES:
            files.append((path, method))
        elif len(spec.parts) > 1 or not (path.is_dir() or path.suffix.lower() in CHECKPOINT_SUFFIXES):
            raise InputError(f"{path} is not an .onnx or .pte file, or an RF-DETR .pth checkpoint. Export it first.")
    return files


def _file_variants(
    spec: Spec, files: list[tuple[Path, str | None]], settings: Settings, helper: StandingWorker
) -> list[Variant]:
    runtimes = [RUNTIMES[name] for name in settings.runtimes]
    variants, opened = [], []
    for path, method in files:
        try:
            for size in spec.sizes or [None]:
                artifacts = open_file(path, method, size, not settings.untrained, helper)
                for artifact in artifacts:
                    name = spec.name or artifact.manifest.name or _default_name(spec, files, path)
                    if (len(artifacts) > 1 or method) and not (artifact.manifest.name or (spec.name and method)):
                        name += f"#{artifact.method}"
                    if size and (len(spec.sizes) > 1 or not spec.name):
                        name += f"@{size_label(size)}"
                    opened.append(artifact)
                    variants += [
                        Variant(name, runtime, artifact.manifest.precision, artifact=artifact)
                        for runtime in runtimes
                        if _reads(runtime, artifact, settings.runtimes)
                    ]
        except UnusableModelError as error:
            if not any(runtime.suffix == path.suffix.lower() for runtime in runtimes):
                raise
            name, suffix = spec.name or _default_name(spec, files, path), path.suffix.lower()
            variants += [
                Variant(name, runtime, "fp32", error=error) for runtime in runtimes if runtime.suffix == suffix
            ]
    if not variants:
        able = [name for name, runtime in RUNTIMES.items() if any(_reads(runtime, file, []) for file in opened)]
        raise InputError(f"None of {', '.join(settings.runtimes)} can run {spec}. These can: {', '.join(able)}.")
    if "int8" in settings.precisions:
        as_it_is = UnavailableError("An exported file runs as it is, and this one is not int8.")
        quantised = {(variant.model, variant.runtime) for variant in variants if variant.precision == "int8"}
        others = dict.fromkeys((v.model, v.runtime) for v in variants if (v.model, v.runtime) not in quantised)
        variants += [Variant(model, runtime, "int8", error=as_it_is) for model, runtime in others]
    return variants


def _default_name(spec: Spec, files: list[tuple[Path, str | None]], path: Path) -> str:
    """Files joined by `+` share a name. Otherwise the suffix stays, so that no two files pair up by accident."""
    if len(spec.parts) > 1:
        return files[0][0].stem
    return path.absolute().parent.name if path.stem in ("model", "inference_model") else path.name


def _reads(runtime: Runtime, artifact: ArtifactFile, asked: list[str]) -> bool:
    """A file never runs under the name of a recipe or a backend that is not its own."""
    if runtime.suffix != artifact.path.suffix.lower():
        return False
    if recipe := artifact.manifest.export.get("recipe"):
        return recipe == runtime.recipe and artifact.manifest.precision in runtime.precisions
    backends = set(artifact.delegates or [])
    return {
        "portable": not backends,
        "cpu": backends == {"CpuBackend"},
        "stock": backends == {"XnnpackBackend"} and "executorch" not in asked,
    }.get(runtime.recipe, True)


def _drop_repeats(plan: Plan) -> None:
    seen: dict[tuple[str, str, str], Variant] = {}
    for variant in plan.variants:
        first = seen.setdefault((variant.model, variant.runtime.name, variant.precision), variant)
        if (first.source, first.artifact) != (variant.source, variant.artifact):
            raise InputError(f"Two models are both called {variant.model!r}. Name them apart, as in NAME=PATH.")
    plan.variants = list(seen.values())


def check_calibration(plan: Plan, dataset: Dataset | None) -> tuple[Photo, ...]:
    settings = plan.settings
    to_quantise = [v for v in plan.variants if v.source and v.precision == "int8" and v.error is None]
    if not to_quantise:
        return ()
    if not any(map(_is_trained, to_quantise)):
        return tuple(calibration_photos(settings.calibration or "sample", limit=UNTRAINED_CALIBRATION_PHOTOS))
    if settings.calibration is None and (dataset is None or settings.data != "sample"):
        raise InputError("int8 needs `calibration`: a folder of photos like the scored ones, but not the same.")
    photos = calibration_photos(settings.calibration or "sample")
    scored = {photo.sha256 for photo in dataset.photos} if dataset else set()
    if shared := [photo.path.name for photo in photos if photo.sha256 in scored]:
        raise InputError(f"{len(shared)} calibration photos, such as {shared[0]}, are also scored. Keep the two apart.")
    return tuple(photos)


def find_weights(plan: Plan, dataset: Dataset | None, calibration: tuple[Photo, ...], *, download: bool) -> None:
    """Give each variant its recipe and any cached artifact, after checking that the classes fit the dataset."""
    to_export = [variant for variant in plan.variants if variant.source and variant.error is None]
    weights: dict[str, tuple[Path | None, str] | Exception] = {}
    for source in (variant.source for variant in to_export if variant.source):
        if source.reference not in weights:
            try:
                path = weights_path(source, download=download)
                if path or not source.on_hub:
                    weights[source.reference] = path, weights_key(source, path)
            except (OSError, InputError) as error:
                weights[source.reference] = error
        if dataset and isinstance(found := weights.get(source.reference), tuple) and source.name not in plan.classes:
            with contextlib.suppress(WorkerError, InputError, UnavailableError):  # the export will say why
                plan.classes[source.name] = _classes(source, found[0])
    if dataset:
        _check_classes(plan, dataset)

    convolution: str | None = plan.settings.convolution
    if convolution == "auto" and any(variant.runtime.recipe == "tuned" for variant in to_export):
        convolution = fastest_convolution(measure=download)
    for variant in to_export:
        assert variant.source is not None
        if isinstance(found := weights.get(variant.source.reference), Exception):
            variant.error = found
        elif found:
            name, precision = variant.runtime.recipe, variant.precision
            form, photos = convolution if name == "tuned" else None, calibration if precision == "int8" else ()
            variant.recipe = Recipe(variant.source, *found, name, precision, form, photos)
            variant.artifact = variant.recipe.cached()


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


def _check_classes(plan: Plan, dataset: Dataset) -> None:
    classes = [
        (v.model, v.artifact.manifest.classes if v.artifact else plan.classes.get(v.model)) for v in plan.variants
    ]
    known = [
        (model, names) for (model, names), v in zip(classes, plan.variants, strict=True) if names and _is_trained(v)
    ]
    for name in plan.settings.class_map:
        if known and not any(has_class(names, name) for _, names in known):
            raise unknown("model class", name, {own for _, names in known for own in names.values()})
    for model, names in known:
        try:
            match_model(names, dataset, plan.settings.class_map)
        except InputError as error:
            raise InputError(f"{model}: {error} (See `class_map` and `data`.)") from None
