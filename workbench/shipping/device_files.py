"""What a shipped folder holds whatever its models are: our own code, the scripts, and what they need installed."""

import importlib.metadata
import re
import shutil
from collections.abc import Collection, Mapping
from pathlib import Path

from packaging.specifiers import SpecifierSet

from workbench.device.system.storage import PACKAGE, file_sha256, write_text

TEMPLATES = Path(__file__).with_name("scripts")
CODE = ["__init__", "device/**/*", "processing/**/*", "runtimes/**/*"]  # These import only each other.
OLDEST_PYTHON = (3, 11)
PACKAGES = ["numpy", "pillow", "pydantic", "pydantic-core", "annotated-types", "typing-extensions", "typing-inspection"]
PACKAGES += ["psutil", "py-cpuinfo", "filelock", "opencv-python-headless"]
# ExecuTorch's Python extension is linked to CUDA's small runtime library, and does not load without it on any CPU.
RUNTIMES_NEED = {"executorch": ['nvidia-cuda-runtime==13.2.86; sys_platform == "linux"']}
HEADER = "# Complete: install with `pip install --no-deps -r requirements.txt`, or a runtime may bring torch along."


def write_program(folder: Path, runtimes: Collection[str], measured: Mapping[str, str]) -> None:
    """`runtimes` are the libraries' names."""
    for pattern in CODE:
        for source in PACKAGE.glob(f"{pattern}.py"):
            (target := folder / source.relative_to(PACKAGE.parent)).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(source, target)
    for name in ["detect.py", "bench.py", *(["main.cpp", "Makefile"] if "executorch" in runtimes else [])]:
        shutil.copyfile(TEMPLATES / name, folder / name)
    write_text(folder / "requirements.txt", requirements(runtimes, measured))
    write_text(folder / "requirements-video.txt", "# Only for video.\nav>=18\n")


def hashes_in(folder: Path) -> dict[str, str]:
    files = sorted(path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): file_sha256(path) for path in files}


def requirements(runtimes: Collection[str], measured: Mapping[str, str]) -> str:
    """Pinned as they were measured. A Python that is too old for a pin takes the last release that suits it."""
    lines = [HEADER, *(f"{library}=={measured[library]}" for library in runtimes)]
    for package in PACKAGES:
        version = measured.get(package) or importlib.metadata.version(package)
        if (oldest := _oldest_minor(package)) == OLDEST_PYTHON[1]:
            lines.append(f"{package}=={version}")
        else:
            lines.append(f'{package}=={version}; python_version >= "3.{oldest}"')
            lines.append(f'{package}<={version}; python_version < "3.{oldest}"')
    lines += [line for library in runtimes for line in RUNTIMES_NEED.get(library, [])]
    return "\n".join(lines) + "\n"


def pythons(runtimes: Collection[str]) -> str:
    """Such as "3.11 to 3.14": those for which the runtimes and the compiled packages say that they have wheels."""
    newest = min(map(_newest_minor, [*runtimes, "numpy", "pillow", "pydantic-core"]))
    return f"3.{max(map(_oldest_minor, runtimes))} to 3.{newest}"


def _oldest_minor(package: str) -> int:
    allowed = SpecifierSet("".join(importlib.metadata.metadata(package).get_all("Requires-Python", [])))
    return next(minor for minor in range(OLDEST_PYTHON[1], 100) if f"3.{minor}.99" in allowed)


def _newest_minor(package: str) -> int:
    classifiers = " ".join(importlib.metadata.metadata(package).get_all("Classifier", []))
    return max(map(int, re.findall(r"Python :: 3\.(\d+)", classifiers)), default=99)
