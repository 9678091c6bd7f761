"""The files that `detect.py` was given, and where their drawn copies go."""

import os
from pathlib import Path
from typing import NamedTuple

from PIL import Image

from workbench.device.system.errors import InputError, say
from workbench.device.system.storage import replacing

MARK = "Drawn by the detector workbench."  # in each copy, so that a later run may replace it, and nothing else
MARK_WITHIN = 2**16  # bytes of either end of the file
WRITTEN_VIDEOS = {".mp4": "mp4", ".mov": "mov", ".mkv": "matroska", ".avi": "avi", ".webm": "webm", ".m4v": "mp4"}
VIDEOS = [*WRITTEN_VIDEOS, ".mpg", ".mpeg", ".ts", ".mts", ".m2ts", ".wmv", ".flv", ".3gp", ".ogv", ".y4m"]
VIDEOS += [".h264", ".h265", ".hevc", ".mjpeg", ".mjpg"]  # as cameras write them
WRITTEN_PHOTOS = (".jpg", ".jpeg", ".png", ".webp", ".bmp", ".tif", ".tiff")


class Job(NamedTuple):
    name: str  # the path below the folder that all share
    source: Path
    drawn: Path | None


def is_video(path: Path) -> bool:
    return path.suffix.lower() in VIDEOS


def jobs_for(given: list[Path], draw: Path | None) -> list[Job]:
    """The folders for the drawn copies are made."""
    given = [Path(os.path.abspath(path)) for path in given]  # noqa: PTH100 - keeps links
    files = list(dict.fromkeys(file for path in given for file in _files(path, draw)))
    if len(files) > 1 and any(map(is_video, files)):
        raise InputError("Give a video by itself, because it prints a line for each frame.")
    root = os.path.commonpath([path if path.is_dir() else path.parent for path in given]) if given else ""
    jobs = [Job(name := file.relative_to(root).as_posix(), file, draw and _drawn(name, draw, given)) for file in files]
    copies = [job.drawn for job in jobs if job.drawn]
    if {copy.resolve() for copy in copies} & {file.resolve() for file in files}:
        raise InputError(f"--draw {draw} would overwrite the input. Choose another.")
    if len(set(copies)) < len(copies):  # as for a.gif beside a.gif.jpg
        raise InputError(f"Two photos would both be drawn as {max(copies, key=copies.count)}. Rename one.")
    if foreign := [copy for copy in copies if copy.exists() and not _is_drawn(copy)]:
        raise InputError(f"--draw would overwrite {foreign[0]}, which detect.py did not draw. Choose another place.")
    for copy in copies:
        copy.parent.mkdir(parents=True, exist_ok=True)
    return jobs


def save_drawn(picture: Image.Image, path: Path) -> None:
    """The mark follows the image, where readers ignore it and an editor drops it. Not every format has comments."""
    with replacing(path) as scratch:
        picture.save(scratch, Image.registered_extensions()[path.suffix.lower()])
        with scratch.open("ab") as file:
            file.write(MARK.encode())


def _is_drawn(path: Path) -> bool:
    with path.open("rb") as file:
        head = file.read(MARK_WITHIN)
        file.seek(-len(head), os.SEEK_END)
        return MARK.encode() in head + file.read()


def _files(path: Path, draw: Path | None) -> list[Path]:
    if path.is_file():
        return [path]
    if not path.is_dir():
        raise InputError(f"{path} is not a file or a folder")
    earlier_copies = draw.resolve() if draw and path.resolve() in draw.resolve().parents else None
    files = [
        file
        for file in sorted(path.rglob("*"))
        if file.is_file() and earlier_copies not in file.resolve().parents
        if not any(part.startswith(".") for part in file.relative_to(path).parts)
    ]
    readable = {suffix for suffix, kind in Image.registered_extensions().items() if kind in Image.OPEN} - {*VIDEOS}
    if not (photos := [file for file in files if file.suffix.lower() in readable]):
        raise InputError(f"{path} holds no photos.")
    if others := [file.name for file in files if file.suffix.lower() not in readable]:
        say(f"Left out {len(others)} file(s) that are not photos, such as {others[0]}.")
    return photos


def _drawn(name: str, draw: Path, given: list[Path]) -> Path:
    suffixes = tuple(WRITTEN_VIDEOS) if is_video(Path(name)) else WRITTEN_PHOTOS
    if draw.is_dir() or draw.suffix.lower() not in (*VIDEOS, *WRITTEN_PHOTOS, ".gif"):
        return draw / (name if Path(name).suffix.lower() in suffixes else name + suffixes[0])
    if len(given) > 1 or given[0].is_dir():
        raise InputError(f"For several photos, --draw takes a folder, not {draw}.")
    if draw.suffix.lower() not in suffixes:
        raise InputError(f"For {name}, --draw takes a folder, or a file that ends in one of {' '.join(suffixes)}.")
    return draw
