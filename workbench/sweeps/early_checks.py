"""What can be found out about a file before any timing. Each answer is kept in the cache."""

import contextlib
import importlib.util
from collections.abc import Callable, Collection
from typing import Any

from pydantic import RootModel

from workbench.datasets.dataset import Dataset
from workbench.device.schema.artifact import ArtifactFile
from workbench.device.schema.format import ONNX
from workbench.device.schema.notice import Notice
from workbench.device.schema.precision import FULL
from workbench.device.system.errors import InputError, UnavailableError
from workbench.device.system.hardware import usable_cores
from workbench.device.system.host import library_versions, this_cpu, using_host
from workbench.device.system.progress import say
from workbench.device.system.storage import cache_dir, key_of, read_checked, source_key, write_text
from workbench.device.system.worker import StandingWorker, WorkerError
from workbench.export.checking import check_against_onnxruntime
from workbench.export.recipe import Recipe
from workbench.measure.setup_trials import check_setup
from workbench.models.source import Source
from workbench.runtimes import RUNTIMES
from workbench.sweeps.machines_and_data import STAGE_SECONDS, first_photo
from workbench.sweeps.planned_variant import Failure, Ready, Variant
from workbench.sweeps.step1_plan import Plan


def is_users_module(recipe: Recipe) -> bool:
    return isinstance(recipe.source, Source) and recipe.source.loader == "module"


def setup_findings(
    plan: Plan, dataset: Dataset, helper: StandingWorker, skip: Collection[str] = ()
) -> dict[str, list[Notice]]:
    """For each model whose manifest the user answers for, and that has a file yet: what is wrong with it."""
    files: dict[str, tuple[ArtifactFile, str]] = {}
    for variant in sorted(
        plan.variants, key=lambda each: (each.precision != FULL, list(RUNTIMES).index(each.runtime.name))
    ):
        match variant.state:
            case Recipe(source=ArtifactFile() as given) | Ready(_, Recipe(source=ArtifactFile() as given)):
                files.setdefault(variant.model, (given, "onnxruntime"))
            case Ready(artifact, recipe) if recipe is None or is_users_module(recipe):
                files.setdefault(variant.model, (artifact, variant.runtime.name))
    findings = {}
    for model, (artifact, runtime) in files.items():
        if artifact.manifest.trained and model not in skip:
            class_map, code = plan.settings.class_map, source_key("measure/setup_trials", "processing/*", "scoring/*")
            key = key_of(artifact.key, artifact.manifest.classes, dataset.key, class_map, code)
            arguments = (artifact, runtime, usable_cores(), dataset, class_map)
            answer = None
            with contextlib.suppress(UnavailableError):  # as its rows will say
                answer = _answer(tuple[list[Notice], list[Notice]], key, plan, helper, check_setup, *arguments)
            findings[model], about_names = answer or ([], [])
            for notice in findings[model] + about_names:
                say(f"{model}: {notice.text}")
    return findings


def checked_on_its_runtime(variant: Variant, plan: Plan, helper: StandingWorker) -> Variant:
    """A float ONNX file on another runtime must give what it gives on ONNX Runtime."""
    state, runtime = variant.state, variant.runtime
    reads_too = runtime.format == ONNX and runtime.name != "onnxruntime" and variant.precision in (FULL, "fp16")
    if not (isinstance(state, Ready) and reads_too and importlib.util.find_spec(runtime.library)):
        return variant
    versions = library_versions("onnxruntime", runtime.library)
    key = key_of(state.artifact.key, runtime.name, versions, this_cpu().kind, source_key("export/checking"))
    arguments = (state.artifact, runtime.name, first_photo().pixels())
    try:
        return variant.noting(_answer(list[Notice], key, plan, helper, check_against_onnxruntime, *arguments) or [])
    except UnavailableError as error:
        return variant.at(Failure(error, "export"))


def _answer(kind: Any, key: str, plan: Plan, helper: StandingWorker, check: Callable[..., Any], *arguments: Any) -> Any:
    """None if the file does not run. Its rows will then fail, and say why."""
    path, stored = cache_dir() / "signatures" / f"check-{key}.json", RootModel[kind]
    if (answer := read_checked(stored, path)) is None:
        try:
            with using_host(alone=False):
                answer = stored(helper.get(plan.settings.time_limit or STAGE_SECONDS).call(check, *arguments))
        except (WorkerError, InputError):
            return None
        write_text(path, answer.model_dump_json())
    return answer.root
