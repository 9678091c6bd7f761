"""Rows take turns on one host, in one set of processes after another, until no more time is needed or left."""

import math
import uuid
from collections.abc import Callable, Sequence
from datetime import UTC, datetime
from typing import Any, NamedTuple, Protocol

from workbench.device.schema import latency
from workbench.device.schema.latency import Timing
from workbench.device.schema.row import Row
from workbench.device.system.worker import WorkerError
from workbench.device.timing.disturbance import Counters, disturbances
from workbench.device.timing.rounds import Configuration, Generation, time_generation
from workbench.processing.photos import PhotoFile

METHOD = 3  # raise this when a change would move the latencies
MIN_GENERATIONS = 2
GENERATIONS_TO_TRUST = 4
GENERATIONS_IN_BUDGET = 5
MAX_GENERATIONS = 20
TIGHT = 0.02
GOOD_ENOUGH = 0.04  # for a latency, and for a ratio that lies far from 1
FAR = 3  # half-widths


Progress = Callable[[float, str], object]  # is told the share that is done, and a remark


class Until(NamedTuple):
    seconds: float  # for each row, at most. Rows that end early leave theirs to the others
    time_limit: float  # past which a row fails


class Timer(Protocol):
    """This machine, a cluster, or a device."""

    def take_turns(self, rows: Sequence[Row], photo: PhotoFile, until: Until, show: Progress) -> list[Row]:
        """These rows of one host, each with its timing or with what went wrong."""


def take_turns(
    call: Callable[..., Any], rows: Sequence[Row], photo: PhotoFile, until: Until, show: Progress
) -> list[Row]:
    """`call` runs a function on the rows' host, as `Machines.call` does."""
    blank = {"key": "", "method": METHOD, "session": uuid.uuid4().hex, "photo_size": photo.pixels().shape[:2]}
    timings = {index: Timing.model_validate(blank | {"processes": []}) for index in range(len(rows))}
    running = {index: Configuration(row.runtime, row.threads) for index, row in enumerate(rows)}
    errors, spans, battery, seconds, rounds = dict[int, Exception](), list[Counters](), False, 0.0, None
    seconds_each = min(until.seconds, until.time_limit / 2) / GENERATIONS_IN_BUDGET
    for count in range(1, MAX_GENERATIONS + 1):
        files, started = [rows[index].file for index in running], len(running)
        job = (time_generation, files, list(running.values()), photo, until.time_limit, rounds, seconds_each)
        try:
            generation: Generation = call(rows[0].host, *job)
        except WorkerError as error:  # the host is gone
            return [row.failing("timing", error) for row in rows]
        for position, index in enumerate(list(running)):
            if position in generation.errors:
                errors[index] = generation.errors[position]
                del running[index], timings[index]
                continue
            run = generation.runs[position]
            timings[index] = timings[index].extended(run)
            used = generation.seconds_used[position]
            running[index] = running[index]._replace(seconds_used=used, calls=len(run.rounds[0]))
        rounds, battery = generation.rounds, battery or generation.battery
        spans += generation.spans
        seconds += generation.seconds

        if count >= GENERATIONS_TO_TRUST:
            rivals = [timings[index] for index in running]
            running = {index: each for index, each in running.items() if not _settled(timings[index], rivals)}
        budget = until.seconds * max(len(timings), 1)
        show(seconds / max(budget, seconds), f"{count} process(es) each, {len(running)} row(s) not settled")
        # The nearest whole number of generations is run, short of a row's time limit, which would fail it.
        spent = seconds + generation.seconds * len(running) / started / 2 > budget
        spent |= any(each.seconds_used * (count + 1) / count * 1.5 > until.time_limit for each in running.values())
        if not running or (count >= MIN_GENERATIONS and spent):
            break

    ending = {"taken_at": datetime.now(UTC).isoformat(timespec="milliseconds")}
    for index, timing in timings.items():
        notices = disturbances(spans, battery) + latency.doubts(timing.processes)
        timings[index] = timing.model_copy(update=ending | {"notices": notices})
    return [
        row.failing("timing", errors[index]) if index in errors else row.having(timing=timings[index])
        for index, row in enumerate(rows)
    ]


def _settled(timing: Timing, rivals: Sequence[Timing]) -> bool:
    """Whether more time would change neither its latency nor any verdict on it."""
    ratios = (
        latency.paired_ratio(timing, rival)
        for rival in rivals
        if rival is not timing and latency.took_turns(timing, rival)
    )
    return latency.median(timing.processes).relative_error <= (GOOD_ENOUGH if len(rivals) > 1 else TIGHT) and all(
        ratio.relative_error <= max(TIGHT, min(GOOD_ENOUGH, abs(math.log(ratio.value)) / FAR)) for ratio in ratios
    )
