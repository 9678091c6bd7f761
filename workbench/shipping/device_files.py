"""What a shipped folder holds beside its models: our own code, the scripts, the requirements, the README."""

import shlex
import shutil
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

import jinja2

from workbench.analysis.class_thresholds import Target, class_thresholds
from workbench.device.schema.row import Row
from workbench.device.shipped.check import tolerance_of
from workbench.device.shipped.shipment import ShippedRow
from workbench.device.system.storage import PACKAGE, file_sha256, write_text
from workbench.processing.decoders import runs_nms
from workbench.runtimes import RUNTIMES
from workbench.scoring import bootstrap
from workbench.shipping.requirements import FOR_VIDEO, pythons, requirements
from workbench.system.markdown import markdown_text

TEMPLATES = Path(__file__).with_name("scripts")
CODE = ["__init__", "device/**/*", "processing/**/*", "runtimes/**/*"]  # These import only each other.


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


def write_device_files(folder: Path, rows: Sequence[Row], shipped: Sequence[ShippedRow], aim: Target | None) -> None:
    """`shipped` has what is shipped of each row."""
    runtimes = {(library := RUNTIMES[row.runtime].library): row.host.versions[library] for row in rows}
    write_program(folder, runtimes, rows[0].host.versions | runtimes)
    pages = jinja2.Environment(loader=jinja2.FileSystemLoader(TEMPLATES), undefined=jinja2.StrictUndefined)
    pages.filters |= {"text": markdown_text, "quoted": shlex.quote, "interval": bootstrap.interval}
    pages.filters |= {"notes": _notes, "class_thresholds": class_thresholds, "tolerance": tolerance_of}
    facts = {"rows": list(zip(rows, shipped, strict=True)), "aim": aim, "pythons": pythons(runtimes)}
    write_text(folder / "README.md", pages.get_template("README.md.j2").render(facts, runtimes=RUNTIMES))


def hashes_in(folder: Path) -> dict[str, str]:
    files = sorted(path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): file_sha256(path) for path in files}


def _notes(row: Row) -> list[str]:
    notes = [notice.text for notice in row.remarks]
    if row.format < 4 and (not row.timing or row.timing.method < 4):
        measured = "AP and the speed were" if row.accuracy else "speed was"
        notes.append(f"The {measured} measured by an earlier release, with another resize. Measure again to be sure.")
    if row.format < 4 and row.accuracy and row.artifact and runs_nms(row.artifact.manifest):
        notes.append("An earlier release measured precision and recall with every class of a box, not only its best.")
    if row.accuracy:
        notes += row.accuracy.notes
        if row.accuracy.threshold and row.accuracy.threshold.doubt:
            notes.append(row.accuracy.threshold.doubt)
    return list(dict.fromkeys(" ".join(note.split()) for note in notes))
