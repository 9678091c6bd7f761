"""What a shipped folder holds beside its models: our own code, the scripts, the requirements, the README."""

import shlex
import shutil
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import jinja2

from workbench.analysis.class_thresholds import Target, class_thresholds
from workbench.analysis.frame import record_of
from workbench.device.shipped.check import tolerance_of
from workbench.device.shipped.shipment import ShippedRow
from workbench.device.system.storage import PACKAGE, file_sha256, write_text
from workbench.runtimes import RUNTIMES
from workbench.shipping.requirements import FOR_VIDEO, pythons, requirements
from workbench.system.markdown import markdown_text

TEMPLATES = Path(__file__).with_name("scripts")
CODE = ["__init__", "device/**/*", "processing/*", "runtimes/*"]


def write_program(folder: Path, runtimes: Collection[str], measured: Mapping[str, str]) -> None:
    """All that does not depend on the models. `runtimes` are the libraries' names."""
    for pattern in CODE:
        for source in PACKAGE.glob(f"{pattern}.py"):
            (target := folder / source.relative_to(PACKAGE.parent)).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(source, target)
    for name in ["detect.py", "bench.py", *(["main.cpp", "Makefile"] if "executorch" in runtimes else [])]:
        shutil.copyfile(TEMPLATES / name, folder / name)
    write_text(folder / "requirements.txt", requirements(runtimes, measured))
    write_text(folder / "requirements-video.txt", FOR_VIDEO)


def write_device_files(folder: Path, rows: list[tuple[Any, ShippedRow]], aim: Target | None) -> None:
    """`rows` pairs each row of the DataFrame with what is shipped of it."""
    records = [shipped.record for _, shipped in rows]
    runtimes = {(library := RUNTIMES[record.runtime].library): record.host.versions[library] for record in records}
    write_program(folder, runtimes, records[0].host.versions | runtimes)
    pages = jinja2.Environment(loader=jinja2.FileSystemLoader(TEMPLATES), undefined=jinja2.StrictUndefined)
    pages.filters |= {"text": markdown_text, "quoted": shlex.quote}
    facts = {"rows": [_facts(*row, aim) for row in rows], "pythons": pythons(runtimes)}
    write_text(folder / "README.md", pages.get_template("README.md.j2").render(facts))


def hashes_in(folder: Path) -> dict[str, str]:
    return {path.relative_to(folder).as_posix(): file_sha256(path) for path in folder.rglob("*") if path.is_file()}


def _facts(row: Any, shipped: ShippedRow, aim: Target | None) -> dict[str, Any]:
    record, notes = shipped.record, row.warnings.splitlines()
    if (timing := record_of(row).timing) and timing.method == 1:  # which resized photos with torch
        notes.append("Another release measured this row, with its own processing. Measure again to be sure of the AP.")
    if accuracy := record.accuracy:
        notes += [*accuracy.notes, accuracy.threshold and accuracy.threshold.doubt]
    return row._asdict() | {
        "aim": aim,
        "by_class": class_thresholds(accuracy, aim) if aim and accuracy else [],
        "name": shipped.name,
        "shipped": shipped.file,
        "method": record.artifact and record.artifact.method,
        "tolerance": tolerance_of(record.precision),
        "features": record.host.cpu.features,
        "notes": list(dict.fromkeys(filter(None, notes))),
    }
