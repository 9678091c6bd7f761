"""Variants for files that are already exported: their names, and the runtimes that may run them."""

import itertools
import shlex
from dataclasses import replace
from pathlib import Path

from workbench.device.schema.artifact import ArtifactFile
from workbench.device.schema.format import ONNX, PROGRAM_SUFFIXES, PTE
from workbench.device.schema.precision import FLOATS, FULL, PRECISIONS
from workbench.device.system.errors import InputError, UnavailableError, UnusableModelError
from workbench.device.system.worker import StandingWorker
from workbench.models.exported_files import open_file
from workbench.models.spec import CHECKPOINT_SUFFIXES, Spec, size_label, split_method
from workbench.runtimes import RUNTIMES, Runtime
from workbench.sweeps.planned_variant import Failure, Ready, State, Variant
from workbench.sweeps.settings import Settings

CONVERTS = "executorch"  # the runtime for which an ONNX file is converted


def program_files(spec: Spec) -> list[tuple[Path, str | None]]:
    """The exported files that a spec names, or none if it names something to export."""
    files: list[tuple[Path, str | None]] = []
    for path, method in map(split_method, spec.parts if spec.is_path else []):
        if _is_openvino_ir(path):
            raise InputError(
                f"{path} is in OpenVINO's IR, which is not read. Give the ONNX export of the same model, which "
                f"OpenVINO runs here too. For Ultralytics: {free_size_export(Path('best.pt'))}"
            )
        if path.is_dir() and not (path / "config.json").exists():
            inside = sorted(file for file in path.glob("[!.]*") if file.suffix.lower() in PROGRAM_SUFFIXES)
            if not inside:
                raise InputError(f"{path} holds no .onnx or .pte file, and no config.json of a transformers model.")
            files += [(file, None) for file in inside]
        elif path.suffix.lower() in PROGRAM_SUFFIXES:
            files.append((path, method))
        elif path.suffix.lower() == ".pt":
            raise InputError(
                f"{path} is a pickled PyTorch model, which is never loaded here. If it is Ultralytics', this exports "
                f"it with a free input size:\n  {free_size_export(path)}\nThen give {path.with_suffix('.onnx')}@auto."
            )
        elif len(spec.parts) > 1 or not (path.is_dir() or path.suffix.lower() in CHECKPOINT_SUFFIXES):
            raise InputError(f"{path} is not an .onnx or .pte file, or an RF-DETR .pth checkpoint. Export it first.")
    return files


def _is_openvino_ir(path: Path) -> bool:
    files = list(path.glob("[!.]*")) if path.is_dir() else [path]
    pairs = any(file.with_suffix(".xml").is_file() and file.with_suffix(".bin").is_file() for file in files)
    return pairs and not any(file.suffix.lower() in (*PROGRAM_SUFFIXES, *CHECKPOINT_SUFFIXES, ".pt") for file in files)


def free_size_export(checkpoint: Path) -> str:
    return shlex.join(["yolo", "export", f"model={checkpoint}", "format=onnx", "dynamic=True"])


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
                    opened.append((name, artifact))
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
    conversions = _conversions(opened, settings)
    if not (variants or conversions):
        able = [name for name, runtime in RUNTIMES.items() if any(_reads(runtime, file, []) for _, file in opened)]
        raise InputError(f"None of {', '.join(settings.runtimes)} can run {spec}. These can: {', '.join(able)}.")
    by_row: dict[tuple[str, Runtime], list[Variant]] = {}
    for variant in variants:
        by_row.setdefault((variant.model, variant.runtime), []).append(variant)
    for precision in (name for name in settings.precisions if PRECISIONS[name].reduced):
        for own in by_row.values():
            if all(variant.precision != precision for variant in own):
                variants.append(_converted(min(own, key=lambda variant: variant.precision != FULL), precision))
    return variants + conversions


def _conversions(opened: list[tuple[str, ArtifactFile]], settings: Settings) -> list[Variant]:
    """ExecuTorch's rows for each ONNX file that has no .pte beside it."""
    if CONVERTS not in settings.runtimes:
        return []
    programs = [(name, file) for name, file in opened if file.path.suffix.lower() == PTE.suffix]
    sources: dict[str, ArtifactFile] = {}
    for name, file in sorted(opened, key=lambda pair: pair[1].manifest.precision != FULL):
        if not any(name == other or file.path.with_suffix("") == pte.path.with_suffix("") for other, pte in programs):
            sources.setdefault(name, file)
    runtime, variants = RUNTIMES[CONVERTS], []
    for (name, file), precision in itertools.product(sources.items(), settings.precisions):
        state: State = file
        if precision not in runtime.precisions:
            state = Failure(not_offered(precision, runtime))
        elif file.manifest.precision not in FLOATS:
            state = Failure(not_convertible(f"it is already {file.manifest.precision}", "Give the float file too."))
        elif file.has_nms:
            remedy = "Export it without NMS (Ultralytics: nms=False), and set `nms: true` in any manifest."
            state = Failure(not_convertible("it has NMS inside, whose output's size depends on the data", remedy))
        variants.append(Variant(name, runtime, precision, state))
    return variants


def not_convertible(cause: str, remedy: str = "") -> UnavailableError:
    remedy = remedy or "Give the PyTorch model as a wb.Model, or a .pte beside the file, as in mine=a.onnx+a.pte."
    return UnavailableError(f"This ONNX file cannot become a .pte: {cause.rstrip('.')}. {remedy}")


def why_no_row(model: str, runtime: Runtime, own: list[Variant]) -> str:
    """For a runtime of the sweep that has no variant of a model that was given as files."""
    formats = {variant.runtime.format for variant in own}
    cause = f"it runs {runtime.format.suffix} files, and none was given that is for it"
    if not runtime.format.inspector:
        cause = "it runs a PyTorch module, and not an exported file"
    elif runtime.format == PTE and formats == {ONNX} and all(isinstance(variant.state, Failure) for variant in own):
        cause = "the ONNX file cannot be read"
    elif runtime.format == PTE and runtime.name != CONVERTS:
        cause += f". Only {CONVERTS} converts an ONNX file"
    return f"{model} gets no row on {runtime.name}: {cause}."


def not_offered(precision: str, runtime: Runtime) -> UnavailableError:
    able = [name for name, other in RUNTIMES.items() if precision in other.precisions]
    return UnavailableError(f"{precision} is not offered on {runtime.name}, only on {', '.join(able)}.")


def _converted(given: Variant, precision: str) -> Variant:
    """A given file in another precision, or why it cannot be had."""
    variant, runtime, calibrated = replace(given, precision=precision), given.runtime, PRECISIONS[precision].calibrated
    if precision not in runtime.precisions:
        return variant.at(Failure(not_offered(precision, runtime)))
    if not isinstance(given.state, Ready):
        return variant
    if calibrated and not runtime.format.convertible:
        reason = (
            f"A {runtime.format.suffix} is compiled for its backend and cannot be converted to {precision}. "
            "Give the ONNX file or the PyTorch model that it came from."
        )
    elif given.precision not in FLOATS or (not calibrated and given.precision != FULL):
        reason = f"This file is {given.precision} and runs as it is. {precision} is made from an {FULL} file."
    else:
        return variant.at(given.state.artifact) if calibrated else variant.ready(given.state.artifact)
    return variant.at(Failure(UnavailableError(reason)))


def _default_name(spec: Spec, files: list[tuple[Path, str | None]], path: Path) -> str:
    """Files joined by `+` share a name. Otherwise the suffix stays, so that no two files pair up by accident."""
    if len(spec.parts) > 1:
        return files[0][0].stem
    return path.absolute().parent.name if path.stem in ("model", "inference_model") else path.name


def _reads(runtime: Runtime, artifact: ArtifactFile, asked: list[str]) -> bool:
    """A file never runs under the name of a recipe or a backend that is not its own."""
    if runtime.format.suffix != artifact.path.suffix.lower():
        return False
    precision = artifact.manifest.precision
    if recipe := artifact.manifest.export.get("recipe"):
        return recipe == runtime.recipe_for(precision) and precision in runtime.precisions
    if artifact.manifest.export.get("weights") and precision not in runtime.precisions:
        return False
    backends = set(artifact.delegates or [])
    return {
        "portable": not backends,
        "cpu": backends == {"CpuBackend"},
        "stock": backends == {"XnnpackBackend"} and "executorch" not in asked,
    }.get(runtime.recipe, True)
