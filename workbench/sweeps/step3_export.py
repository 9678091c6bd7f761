"""Step 3: make each recipe's file, unless the cache has it."""

import contextlib
import importlib.util
from pathlib import Path

from pydantic import RootModel

from workbench.datasets.dataset import Dataset
from workbench.export.checking import check_against_onnxruntime
from workbench.export.pool import export_all
from workbench.export.recipe import Recipe
from workbench.measure.machines import Machines
from workbench.schema.format import ONNX
from workbench.schema.notice import Notice
from workbench.schema.precision import FULL
from workbench.sweeps.given_files import not_convertible
from workbench.sweeps.machines_and_data import STAGE_SECONDS, first_photo
from workbench.sweeps.planned_variant import Failure, Ready, Variant
from workbench.sweeps.step1_plan import Plan
from workbench.system.errors import InputError, UnavailableError
from workbench.system.host import library_versions, this_cpu, using_host
from workbench.system.progress import progress
from workbench.system.storage import cache_dir, key_of, read_checked, source_key, write_text
from workbench.system.worker import StandingWorker, WorkerError


def make_files(plan: Plan, dataset: Dataset | None, machines: Machines) -> Plan:
    """Export what is missing, and check what can be checked before any timing."""
    return check_other_readers(export_missing(plan))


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
        error = errors[recipe.key] or OSError("The export has gone from the cache.")
        if recipe.converts and not isinstance(error, OSError):  # the file itself is sound, and its other rows stand
            error = not_convertible(str(error).partition("\n")[0])
        return variant.at(Failure(error, "export"))

    return plan.after(exported)


def check_other_readers(plan: Plan) -> Plan:
    """Check each float ONNX file on a runtime other than ONNX Runtime against that one, once."""

    def checked(variant: Variant) -> Variant:
        state, runtime = variant.state, variant.runtime
        reads_too = runtime.format == ONNX and runtime.name != "onnxruntime" and variant.precision in (FULL, "fp16")
        if not (isinstance(state, Ready) and reads_too and importlib.util.find_spec(runtime.library)):
            return variant
        versions = library_versions("onnxruntime", runtime.library)
        key = key_of(state.artifact.key, runtime.name, versions, this_cpu().kind, source_key("export/checking"))
        path, stored = cache_dir() / "signatures" / f"check-{key}.json", RootModel[list[Notice]]
        if (notices := read_checked(stored, path)) is None:
            try:
                with using_host(alone=False):
                    worker = helper.get(plan.settings.time_limit or STAGE_SECONDS)
                    notices = stored(
                        worker.call(check_against_onnxruntime, state.artifact, runtime.name, first_photo().pixels())
                    )
            except UnavailableError as error:
                return variant.at(Failure(error, "export"))
            except (WorkerError, InputError):  # its row will fail, and say why
                return variant
            write_text(path, notices.model_dump_json())
        artifact = state.artifact.model_copy(update={"notices": state.artifact.notices + notices.root})
        return variant.at(state._replace(artifact=artifact))

    with contextlib.closing(StandingWorker()) as helper:
        return plan.after(checked)
