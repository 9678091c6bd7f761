"""Time configurations side by side on one host, until each is settled or the time budget ends."""

import math
import uuid
from collections.abc import Callable, Sequence
from datetime import UTC, datetime

from workbench.device.schema import latency
from workbench.device.schema.artifact import ArtifactFile
from workbench.device.schema.latency import Timing
from workbench.device.system.host import Host
from workbench.device.timing.disturbance import Counters, disturbances
from workbench.device.timing.machines import Machines
from workbench.device.timing.rounds import Configuration, time_generation
from workbench.processing.photos import PhotoFile

METHOD = 3  # raise this when a change would move the latencies
MIN_GENERATIONS = 2
GENERATIONS_TO_TRUST = 4
GENERATIONS_IN_BUDGET = 5
MAX_GENERATIONS = 20
TIGHT = 0.02
GOOD_ENOUGH = 0.04  # for a latency, and for a ratio that lies far from 1
FAR = 3  # half-widths


def time_side_by_side(
    machines: Machines,
    host: Host,
    artifacts: Sequence[ArtifactFile],
    configurations: Sequence[Configuration],
    photo: PhotoFile,
    *,
    key: str,
    time_budget: float,
    time_limit: float,
    on_progress: Callable[[float, str], object] = lambda share, note: None,
) -> list[Timing | Exception]:
    """A timing, or what went wrong, for each. Rows that settle early leave their `time_budget` to the others."""
    running, session = dict(enumerate(configurations)), uuid.uuid4().hex
    timings = {index: Timing(key=key, method=METHOD, session=session, processes=[]) for index in running}
    errors, spans, battery, seconds, rounds = {}, list[Counters](), False, 0.0, None
    seconds_each = min(time_budget, time_limit / 2) / GENERATIONS_IN_BUDGET
    for count in range(1, MAX_GENERATIONS + 1):
        if not running:
            break
        chosen, started = [artifacts[index] for index in running], len(running)
        generation = machines.call(
            host, time_generation, chosen, list(running.values()), photo, time_limit, rounds, seconds_each
        )
        for position, index in enumerate(list(running)):
            if position in generation.errors:
                errors[index] = generation.errors[position]
                del running[index], timings[index]
                continue
            timings[index].processes.append(run := generation.runs[position])
            running[index] = running[index]._replace(
                seconds_used=generation.seconds_used[position], calls=len(run.rounds[0])
            )
        rounds, battery = generation.rounds, battery or generation.battery
        spans += generation.spans
        seconds += generation.seconds
        if count >= GENERATIONS_TO_TRUST:
            rivals = [timings[index] for index in running]
            running = {index: each for index, each in running.items() if not _settled(timings[index], rivals)}
        budget = time_budget * max(len(timings), 1)
        on_progress(min(1, seconds / budget), f"{count} process(es) each, {len(running)} row(s) not settled")
        # The nearest whole number of generations is run, short of a row's time limit, which would fail it.
        spent = seconds + generation.seconds * len(running) / started / 2 > budget
        spent |= any(each.seconds_used * (count + 1) / count * 1.5 > time_limit for each in running.values())
        if count >= MIN_GENERATIONS and spent:
            break
    ending = {"taken_at": datetime.now(UTC).isoformat(timespec="milliseconds")}
    for index, timing in timings.items():
        notices = disturbances(spans, battery) + latency.doubts(timing.processes)
        timings[index] = timing.model_copy(update=ending | {"notices": notices})
    return [errors.get(index) or timings[index] for index in range(len(configurations))]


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
