"""Run exports side by side, one to a core."""

import contextlib
import queue
import shutil
import threading
from collections.abc import Generator, Sequence
from pathlib import Path

import filelock
import psutil
from pydantic import RootModel

from workbench.export.recipe import Recipe
from workbench.lowering import convolution_choice
from workbench.schema.artifact import ArtifactFile
from workbench.system.host import library_versions, this_cpu, usable_cores, using_host
from workbench.system.storage import cache_dir, key_of, read_checked, source_key, write_text
from workbench.system.worker import StandingWorker, Worker

BYTES_PER_EXPORT = 4e9


def export_all(recipes: Sequence[Recipe], photo: Path, time_limit: float) -> Generator[tuple[Recipe, Exception | None]]:
    """Put each recipe's file into the cache, and yield the recipe with what went wrong, as each ends."""
    waiting: queue.SimpleQueue[Recipe] = queue.SimpleQueue()
    for recipe in sorted(recipes, key=lambda recipe: recipe.suffix != ".pte"):  # the slow ones first
        waiting.put(recipe)
    done: queue.SimpleQueue[tuple[Recipe, Exception | None]] = queue.SimpleQueue()
    stopped = threading.Event()

    def serve(standing: StandingWorker) -> None:
        with contextlib.closing(standing), contextlib.suppress(queue.Empty):
            while not stopped.is_set():
                recipe = waiting.get_nowait()
                try:
                    with filelock.FileLock(recipe.index_path.with_suffix(".lock")), using_host(alone=False):
                        if not stopped.is_set() and recipe.cached() is None:  # another sweep may have made it since
                            _export(recipe, photo, standing.get(time_limit))
                    done.put((recipe, None))
                except Exception as error:
                    done.put((recipe, error))

    count = min(len(recipes), usable_cores(), max(1, int(psutil.virtual_memory().available / BYTES_PER_EXPORT)))
    workers = [StandingWorker() for _ in range(count)]
    try:
        for standing in workers:
            threading.Thread(target=serve, args=[standing], daemon=True).start()
        for _ in recipes:
            yield done.get()
    finally:
        stopped.set()
        for standing in workers:
            standing.close()


def _export(recipe: Recipe, photo: Path, worker: Worker) -> None:
    scratch = recipe.index_path.with_suffix(".partial")  # the same each time, so a killed export leaves no litter
    scratch.mkdir(exist_ok=True)
    try:
        recipe.store(worker.call(_build, recipe, photo, scratch / f"model{recipe.suffix}"))
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def _build(recipe: Recipe, photo: Path, path: Path) -> list[ArtifactFile]:
    from workbench.export.build import build  # here, so that only the child imports torch

    return build(recipe, photo, path)


def fastest_convolution(*, measure: bool = True) -> str | None:
    """The form of convolution that suits this CPU, measured once. Without `measure`, None until it has been."""
    key = key_of(this_cpu().kind, usable_cores(), library_versions("executorch"), source_key("lowering/**/*"))
    path = cache_dir() / "host" / f"convolution-{key}.json"
    if read_checked(RootModel[str], path) is None and measure:
        with using_host(alone=True), Worker(time_limit=600) as worker:
            write_text(path, RootModel[str](worker.call(convolution_choice.measure, usable_cores())).model_dump_json())
    choice = read_checked(RootModel[str], path)
    return choice.root if choice else None
