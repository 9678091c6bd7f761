"""Model files with their manifests, in a folder to carry to another machine."""

from pathlib import Path

from workbench.device.system.errors import UnavailableError
from workbench.device.system.host import describe_host
from workbench.device.system.progress import say
from workbench.shipping.copies import NO_FILE, Copies
from workbench.sweeps.planned_variant import Failure, Ready, Variant
from workbench.sweeps.settings import Settings
from workbench.sweeps.step1_plan import make_plan
from workbench.sweeps.step2_recipes import find_weights
from workbench.sweeps.step3_export import export_missing


def export_to(settings: Settings, folder: Path) -> list[tuple[Variant, Path | Exception]]:
    """Each variant with its file, or with what went wrong. `workbench run --models FOLDER` runs them."""
    no_file = Failure(UnavailableError(NO_FILE))
    plan = make_plan(settings, [describe_host()]).after(lambda v: v if v.runtime.format.inspector else v.at(no_file))
    for reason in plan.left_out:
        say(reason)
    folder.mkdir(parents=True, exist_ok=True)
    copies = Copies(folder)
    written: list[tuple[Variant, Path | Exception]] = []
    for variant in export_missing(find_weights(plan, None, download=True)).variants:
        match variant.state:
            case Ready(artifact):
                written.append((variant, copies.add(variant.model, artifact).path))
            case Failure(error):
                written.append((variant, error))
    return written
