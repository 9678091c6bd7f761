"""Time configurations side by side on one host, until their intervals are tight or the time budget ends."""

import uuid
from collections.abc import Sequence

from tqdm import tqdm

from workbench.measure.disturbance import Counters, disturbances
from workbench.measure.jobs import Shot
from workbench.measure.machines import Machines
from workbench.measure.rounds import Entrant, time_generation
from workbench.schema import latency
from workbench.schema.artifact import ArtifactFile
from workbench.schema.record import ProcessRun, Timing
from workbench.system.host import Host

METHOD = 1  # raise this when a change would move the latencies
MIN_GENERATIONS = 2
GENERATIONS_TO_TRUST = 4
MAX_GENERATIONS = 20
TIGHT = 0.02


def time_side_by_side(
    machines: Machines,
    host: Host,
    artifacts: Sequence[ArtifactFile],
    entrants: Sequence[Entrant],
    shot: Shot,
    *,
    key: str,
    time_budget: float,
    time_limit: float,
) -> list[Timing | Exception]:
    """A timing, or what went wrong, for each entrant. `time_budget` is in seconds for each."""
    well = dict(enumerate(entrants))
    runs: dict[int, list[ProcessRun]] = {index: [] for index in well}
    errors, spans, battery, seconds = {}, list[Counters](), False, 0.0
    layout = "{desc}: {percentage:3.0f}% of the time budget|{bar}| {elapsed}{postfix}"
    with tqdm(desc=f"Timing {len(well)} rows", total=1, bar_format=layout) as progress:
        for count in range(1, MAX_GENERATIONS + 1):
            chosen = [artifacts[index] for index in well]
            generation = machines.call(host, time_generation, chosen, list(well.values()), shot, time_limit)
            for position, index in enumerate(list(well)):
                if position in generation.errors:
                    errors[index] = generation.errors[position]
                    del well[index]
                    continue
                runs[index].append(run := generation.runs[position])
                used = generation.seconds_used[position]
                well[index] = well[index]._replace(seconds_used=used, calls=len(run.rounds[0]))
            spans, battery, seconds = (
                spans + generation.spans,
                battery or generation.battery,
                seconds + generation.seconds,
            )
            if not well:
                break
            widest = max(latency.median(runs[index]).relative_error for index in well)
            progress.n = min(1, seconds / (time_budget * len(well)))
            progress.set_postfix_str(f"{count} processes each, within {widest:.1%}" if count > 1 else "")
            # Stop short of a row's time limit rather than fail it for the sake of a tighter interval.
            one_more = (count + 1) / count
            spent = seconds * one_more > time_budget * len(well)
            spent |= any(entrant.seconds_used * one_more * 1.5 > time_limit for entrant in well.values())
            if (count >= MIN_GENERATIONS and spent) or (count >= GENERATIONS_TO_TRUST and widest <= TIGHT):
                break
    session, shared = uuid.uuid4().hex, disturbances(spans, battery)
    return [
        errors.get(index)
        or Timing(key=key, method=METHOD, session=session, processes=own, warnings=shared + latency.doubts(own))
        for index, own in runs.items()
    ]
