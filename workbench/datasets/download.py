"""COCO's val2017 from the official site: the annotations, and only the photos that are asked for."""

import os
import shutil
import urllib.error
import urllib.request
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from http import HTTPStatus
from http.client import HTTPException
from pathlib import Path

from filelock import FileLock

from workbench.datasets.coco_fields import read_json
from workbench.device.system.errors import InputError, UnavailableError
from workbench.device.system.progress import progress
from workbench.device.system.storage import cache_dir, replacing
from workbench.processing.photos import is_readable

NAME = "coco-val2017"
ARCHIVE = "annotations/annotations_trainval2017.zip"
ANNOTATIONS = "annotations/instances_val2017.json"
ATTEMPTS = 3


def site() -> str:
    return (os.environ.get("WORKBENCH_COCO_URL") or "http://images.cocodataset.org").rstrip("/")


def folder() -> Path:
    return cache_dir() / "datasets" / NAME


def has_annotations() -> bool:
    try:
        read_json(folder() / ANNOTATIONS)
    except InputError:
        return False
    return True


def missing_photos(file_names: Sequence[str]) -> list[str]:
    addresses = [f"val2017/{Path(name).name}" for name in file_names]
    return [address for address in dict.fromkeys(addresses) if not is_readable(folder() / address)]


def fetch_annotations() -> Path:
    if not has_annotations():
        with _downloading():
            if not has_annotations():  # Another process may have fetched them while this one waited.
                _unpack(_fetch(ARCHIVE, label="COCO annotations"))
    return folder() / ANNOTATIONS


def fetch_photos(file_names: Sequence[str]) -> None:
    if missing := missing_photos(file_names):
        with _downloading(), ThreadPoolExecutor(8) as pool:
            list(progress(pool.map(_fetch_photo, missing), "COCO photos", total=len(missing), unit="photo"))


@contextmanager
def _downloading() -> Iterator[None]:
    try:
        folder().mkdir(parents=True, exist_ok=True)
        with FileLock(folder() / ".lock"):
            yield
    except OSError as error:
        raise UnavailableError(
            f"Cannot write {NAME} to {folder()}: {error.strerror}. Make room, or set WORKBENCH_CACHE to another folder."
        ) from error


def _unpack(archive: Path) -> None:
    try:
        with (
            zipfile.ZipFile(archive) as members,
            members.open(ANNOTATIONS) as member,
            replacing(folder() / ANNOTATIONS) as scratch,
            scratch.open("wb") as file,
        ):
            shutil.copyfileobj(member, file)
    except (zipfile.BadZipFile, zlib.error, EOFError, KeyError) as error:
        archive.unlink()
        raise UnavailableError(f"{site()}/{ARCHIVE} arrived damaged ({error}). Run again to fetch it anew.") from error
    archive.unlink()


def _fetch_photo(address: str) -> None:
    if is_readable(folder() / address):
        return
    partial = _fetch(address)
    if not is_readable(partial):
        partial.unlink()
        raise UnavailableError(f"{site()}/{address} arrived damaged. Run again to fetch it anew.")
    partial.replace(folder() / address)


def _fetch(address: str, label: str | None = None) -> Path:
    """Downloads to a file with a provisional name, for the caller to check."""
    url, partial = f"{site()}/{address}", folder() / f"{address}.partial"
    partial.parent.mkdir(exist_ok=True)
    for _ in range(ATTEMPTS):
        try:
            _continue(url, partial, label)
            return partial
        except (urllib.error.URLError, HTTPException, ConnectionError, TimeoutError) as error:
            cause = error
    raise UnavailableError(
        f"Cannot download {url}: {cause}. Check the network and run again, which resumes the download, "
        "or give the path of a local copy of COCO."
    ) from cause


def _continue(url: str, partial: Path, label: str | None) -> None:
    """Adds the rest of `url` to `partial`. (pooch would start the 250 MB archive over after every break.)"""
    have = partial.stat().st_size if partial.exists() else 0
    request = urllib.request.Request(url, headers={"Range": f"bytes={have}-"} if have else {})
    try:
        response = urllib.request.urlopen(request, timeout=30)
    except urllib.error.HTTPError as error:
        if error.code == HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:  # There is no more.
            return
        raise
    if response.status != HTTPStatus.PARTIAL_CONTENT:
        have = 0
    total = None if response.length is None else have + response.length
    bar = progress(None, label or partial.stem, total, initial=have, unit="B", unit_scale=True, minor=not label)
    with response, bar, partial.open("ab" if have else "wb") as file:
        while chunk := response.read1(1 << 16):
            bar.update(file.write(chunk))
    if response.length:  # http.client takes an early end for the end.
        raise ConnectionError(f"the connection closed {response.length:,} bytes early")
