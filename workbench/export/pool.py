"""Run exports side by side, one to a core."""

import contextlib
import itertools
import queue
import shutil
import threading
from collections.abc import Generator, Iterator, Sequence
from typing import Any

import filelock

from workbench.device.system.host import usable_cores, usable_memory, using_host
from workbench.device.system.storage import function_named
from workbench.device.system.worker import StandingWorker, Worker
from workbench.export.recipe import Recipe
from workbench.processing.photos import PhotoFile

BYTES_PER_EXPORT = 4e9

Event = tuple[Recipe, str | Exception | None]  # a recipe's progress or, as it ends, what went wrong


def export_all(recipes: Sequence[Recipe], photos: Sequence[PhotoFile], time_limit: float) -> Generator[Event]:
    """Put each recipe's file into the cache, once it has passed its check on `photos`."""
    waiting = sorted(recipes, key=lambda recipe: (not recipe.budget, recipe.name == "onnx"))  # the slow ones first
    events: queue.SimpleQueue[Event] = queue.SimpleQueue()
    stopped, choosing = threading.Event(), threading.Lock()

    def turns(suffix: str) -> Iterator[Recipe]:
        """A worker keeps to the libraries that it has imported. One trace serves it for all precisions of a model."""
        while not stopped.is_set():
            with choosing:
                if not waiting:
                    return
                first = next((recipe for recipe in waiting if recipe.suffix == suffix), waiting[0])
                alike = [(recipe.name, recipe.source) == (first.name, first.source) for recipe in waiting]
                mine = list(itertools.compress(waiting, alike))
                waiting[:] = [recipe for recipe, taken in zip(waiting, alike, strict=True) if not taken]
            suffix = first.suffix
            yield from mine

    def serve(standing: StandingWorker, first_suffix: str) -> None:
        with contextlib.closing(standing):
            for recipe in turns(first_suffix):
                try:
                    with filelock.FileLock(recipe.index_path.with_suffix(".lock")), using_host(alone=False):
                        if not stopped.is_set() and recipe.cached() is None:  # another sweep may have made it since
                            for step in _export(recipe, photos, standing.get(time_limit), usable_cores() // count):
                                events.put((recipe, step))
                    events.put((recipe, None))
                except Exception as error:
                    events.put((recipe, error))

    count = min(len(recipes), usable_cores(), max(1, int(usable_memory().available / BYTES_PER_EXPORT)))
    workers = [StandingWorker() for _ in range(count)]
    starts = zip(workers, itertools.cycle([".pte", ".onnx"]))
    threads = [threading.Thread(target=serve, args=start, daemon=True) for start in starts]
    try:
        for thread in threads:
            thread.start()
        left = len(recipes)
        while left:
            yield (event := events.get())
            if not isinstance(event[1], str):
                left -= 1
        for thread in threads:
            thread.join()
    finally:
        stopped.set()
        for standing in workers:
            standing.interrupt()


def _export(recipe: Recipe, photos: Sequence[PhotoFile], worker: Worker, threads: int) -> Iterator[str]:
    scratch = recipe.index_path.with_suffix(".partial")  # the same each time, so a killed export leaves no litter
    scratch.mkdir(exist_ok=True)
    try:
        with recipe.watching_weights():
            for step in worker.stream(_steps, recipe, photos, scratch / f"model{recipe.suffix}", threads):
                if isinstance(step, str):
                    yield step
        recipe.store(step)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def _steps(*arguments: Any) -> Iterator[Any]:
    yield from function_named("export.build:steps")(*arguments)  # by name, so that only the child imports its libraries
