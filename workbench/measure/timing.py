"""Time configurations side by side on one host, until their intervals are tight or the time budget ends."""

import uuid
from collections.abc import Sequence

from tqdm import tqdm

from workbench.measure.disturbance import Counters, disturbances
from workbench.measure.jobs import PhotoFile
from workbench.measure.machines import Machines
from workbench.measure.rounds import Configuration, time_generation
from workbench.schema import latency
from workbench.schema.artifact import ArtifactFile
from workbench.schema.record import ProcessRun, Timing
from workbench.system.host import Host

METHOD = 2  # raise this when a change would move the latencies
MIN_GENERATIONS = 2
GENERATIONS_TO_TRUST = 4
MAX_GENERATIONS = 20
TIGHT = 0.02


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
) -> list[Timing | Exception]:
    """A timing, or what went wrong, for each configuration. `time_budget` is in seconds for each."""
    running = dict(enumerate(configurations))
    runs: dict[int, list[ProcessRun]] = {index: [] for index in running}
    errors, spans, battery, seconds = {}, list[Counters](), False, 0.0
    layout = "{desc}: {percentage:3.0f}% of the time budget|{bar}| {elapsed}{postfix}"
    with tqdm(desc=f"Timing {len(running)} rows", total=1, bar_format=layout) as progress:
        for count in range(1, MAX_GENERATIONS + 1):
            chosen = [artifacts[index] for index in running]
            generation = machines.call(host, time_generation, chosen, list(running.values()), photo, time_limit)
            for position, index in enumerate(list(running)):
                if position in generation.errors:
                    errors[index] = generation.errors[position]
                    del running[index]
                    continue
                runs[index].append(run := generation.runs[position])
                used = generation.seconds_used[position]
                running[index] = running[index]._replace(seconds_used=used, calls=len(run.rounds[0]))
            spans, battery, seconds = (
                spans + generation.spans,
                battery or generation.battery,
                seconds + generation.seconds,
            )
            if not running:
                break
            widest = max(latency.median(runs[index]).relative_error for index in running)
            progress.n = min(1, seconds / (time_budget * len(running)))
            progress.set_postfix_str(f"{count} processes each, within {widest:.1%}" if count > 1 else "")
            # Stop short of a row's time limit rather than fail it for the sake of a tighter interval.
            one_more = (count + 1) / count
            spent = seconds * one_more > time_budget * len(running)
            spent |= any(configuration.seconds_used * one_more * 1.5 > time_limit for configuration in running.values())
            if (count >= MIN_GENERATIONS and spent) or (count >= GENERATIONS_TO_TRUST and widest <= TIGHT):
                break
    session, shared = uuid.uuid4().hex, disturbances(spans, battery)
    return [
        errors.get(index)
        or Timing(key=key, method=METHOD, session=session, processes=own, warnings=shared + latency.doubts(own))
        for index, own in runs.items()
    ]
