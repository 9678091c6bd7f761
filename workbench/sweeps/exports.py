"""A sweep's exports alone, with their manifests, in a folder to carry to another machine."""

import re
import shutil
from pathlib import Path

from workbench.schema.manifest import manifest_path
from workbench.sweeps.plan import make_plan
from workbench.sweeps.preparation import check_calibration, find_weights
from workbench.sweeps.settings import Settings
from workbench.sweeps.stages import export_missing
from workbench.sweeps.variant import Variant
from workbench.system.errors import InputError, UnavailableError
from workbench.system.host import describe_host
from workbench.system.storage import replacing


def export_to(settings: Settings, folder: Path) -> list[tuple[Variant, Path | None]]:
    """Each variant with its file, or with None and its own `error`. `workbench run --models FOLDER` runs them."""
    plan = make_plan(settings, [describe_host()])
    for variant in plan.variants:
        if variant.runtime.recipe == "module":
            variant.error = UnavailableError("Eager PyTorch has no file to ship.")
    folder.mkdir(parents=True, exist_ok=True)
    find_weights(plan, None, check_calibration(plan, None), download=True)
    export_missing(plan)
    copies: dict[str, Path] = {}
    sources: dict[Path, str] = {}
    for variant in plan.variants:
        if (artifact := variant.artifact) is None:
            continue
        stem = re.sub(r"[^\w.-]+", "-", f"{variant.model}-{variant.precision}-{artifact.sha256[:8]}").strip("-.")
        path = copies.setdefault(artifact.sha256, folder / f"{stem}{artifact.path.suffix}")
        for source, target in zip(artifact.files(), artifact.model_copy(update={"path": path}).files(), strict=True):
            if sources.setdefault(target, artifact.sha256) != artifact.sha256:
                raise InputError(f"Two models keep their weights in a {target.name}. Export them to separate folders.")
            with replacing(target) as scratch:
                shutil.copyfile(source, scratch)
        method = artifact.method if artifact.method != "forward" else None
        artifact.manifest.model_copy(update={"name": variant.model}).save(manifest_path(path, method))
    return [(variant, copies[variant.artifact.sha256] if variant.artifact else None) for variant in plan.variants]
