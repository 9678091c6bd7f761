"""What a shipped folder holds beside its models: our own code, the scripts, the requirements, the README."""

import importlib.metadata
import shlex
import shutil
from pathlib import Path
from typing import Any

import jinja2

from workbench.analysis.class_thresholds import Target, class_thresholds
from workbench.analysis.frame import record_of
from workbench.measure.side_by_side import METHOD
from workbench.runtimes import RUNTIMES
from workbench.shipping.check import tolerance_of
from workbench.shipping.shipment import ShippedRow
from workbench.system.markdown import markdown_text
from workbench.system.storage import PACKAGE, write_text

TEMPLATES = Path(__file__).with_name("scripts")
CODE = ["__init__", "detector", "system/*", "schema/*", "processing/*", "runtimes/__init__", "runtimes/protocol"]
CODE += [f"measure/{name}" for name in ("__init__", "disturbance", "jobs", "machines", "rounds", "stopwatch")]
CODE += ["measure/this_host", "measure/side_by_side"]
CODE += [f"shipping/{name}" for name in ("__init__", "check", "device_sweep", "shipment", "shipped_detector")]
PACKAGES = ["numpy", "pillow", "pydantic", "pydantic-core", "annotated-types", "typing-extensions", "typing-inspection"]
PACKAGES += ["psutil", "py-cpuinfo", "filelock"]
# ExecuTorch's Python extension is linked to CUDA's small runtime library, and does not load without it on any CPU.
RUNTIMES_NEED = {"executorch": ['nvidia-cuda-runtime==13.2.86; sys_platform == "linux"']}


def write_device_files(folder: Path, rows: list[tuple[Any, ShippedRow]], aim: Target | None) -> None:
    """`rows` pairs each row of the DataFrame with what is shipped of it."""
    records = [shipped.record for _, shipped in rows]
    versions = {(library := RUNTIMES[record.runtime].library): record.host.versions[library] for record in records}
    for pattern in [*CODE, *(f"runtimes/{library}" for library in versions)]:
        for source in PACKAGE.glob(f"{pattern}.py"):
            (target := folder / source.relative_to(PACKAGE.parent)).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(source, target)
    for name in ["detect.py", "bench.py", *(["main.cpp", "Makefile"] if "executorch" in versions else [])]:
        shutil.copyfile(TEMPLATES / name, folder / name)
    write_text(folder / "requirements.txt", _requirements(versions, records[0].host.versions))
    pages = jinja2.Environment(loader=jinja2.FileSystemLoader(TEMPLATES), undefined=jinja2.StrictUndefined)
    pages.filters |= {"text": markdown_text, "quoted": shlex.quote}
    write_text(
        folder / "README.md", pages.get_template("README.md.j2").render(rows=[_facts(*row, aim) for row in rows])
    )


def _requirements(runtimes: dict[str, str], measured: dict[str, str]) -> str:
    lines = [
        "# Complete: install with `pip install --no-deps -r requirements.txt`, or a runtime may bring torch along."
    ]
    lines += [f"{library}=={version}" for library, version in runtimes.items()]
    lines += [f"{package}=={measured.get(package) or importlib.metadata.version(package)}" for package in PACKAGES]
    lines += [line for library in runtimes for line in RUNTIMES_NEED.get(library, [])]
    return "\n".join(lines) + "\n"


def _facts(row: Any, shipped: ShippedRow, aim: Target | None) -> dict[str, Any]:
    record, notes = shipped.record, row.warnings.splitlines()
    if (timing := record_of(row).timing) and timing.method != METHOD:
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
