"""Variants for files that are already exported: their names, and the runtimes that may run them."""

from pathlib import Path

from workbench.models.files import open_file
from workbench.models.spec import CHECKPOINT_SUFFIXES, Spec, size_label, split_method
from workbench.runtimes import RUNTIMES, Runtime
from workbench.schema.artifact import ArtifactFile
from workbench.schema.format import PROGRAM_SUFFIXES
from workbench.schema.precision import FULL, PRECISIONS
from workbench.sweeps.settings import Settings
from workbench.sweeps.variant import Failure, Ready, Variant
from workbench.system.errors import InputError, UnavailableError, UnusableModelError
from workbench.system.worker import StandingWorker


def program_files(spec: Spec) -> list[tuple[Path, str | None]]:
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


def file_variants(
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
                        Variant(name, runtime, artifact.manifest.precision, Ready(artifact))
                        for runtime in runtimes
                        if _reads(runtime, artifact, settings.runtimes)
                    ]
        except UnusableModelError as error:
            if not any(runtime.format.suffix == path.suffix.lower() for runtime in runtimes):
                raise
            name, suffix = spec.name or _default_name(spec, files, path), path.suffix.lower()
            variants += [
                Variant(name, runtime, FULL, Failure(error)) for runtime in runtimes if runtime.format.suffix == suffix
            ]
    if not variants:
        able = [name for name, runtime in RUNTIMES.items() if any(_reads(runtime, file, []) for file in opened)]
        raise InputError(f"None of {', '.join(settings.runtimes)} can run {spec}. These can: {', '.join(able)}.")
    for precision in (name for name in settings.precisions if PRECISIONS[name].reduced):
        as_it_is = Failure(UnavailableError(f"An exported file runs as it is, and this one is not {precision}."))
        have = {(variant.model, variant.runtime) for variant in variants if variant.precision == precision}
        others = dict.fromkeys((v.model, v.runtime) for v in variants if (v.model, v.runtime) not in have)
        variants += [Variant(model, runtime, precision, as_it_is) for model, runtime in others]
    return variants


def _default_name(spec: Spec, files: list[tuple[Path, str | None]], path: Path) -> str:
    """Files joined by `+` share a name. Otherwise the suffix stays, so that no two files pair up by accident."""
    if len(spec.parts) > 1:
        return files[0][0].stem
    return path.absolute().parent.name if path.stem in ("model", "inference_model") else path.name


def _reads(runtime: Runtime, artifact: ArtifactFile, asked: list[str]) -> bool:
    """A file never runs under the name of a recipe or a backend that is not its own."""
    if runtime.format.suffix != artifact.path.suffix.lower():
        return False
    if recipe := artifact.manifest.export.get("recipe"):
        return recipe == runtime.recipe and artifact.manifest.precision in runtime.precisions
    backends = set(artifact.delegates or [])
    return {
        "portable": not backends,
        "cpu": backends == {"CpuBackend"},
        "stock": backends == {"XnnpackBackend"} and "executorch" not in asked,
    }.get(runtime.recipe, True)
