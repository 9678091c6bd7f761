"""Which rows more timing could still make the winner, or the undoing of one. docs/method.md states the rule."""

import math
from collections.abc import Sequence

from workbench.analysis.options import Limit, Limits
from workbench.analysis.rule import Contest
from workbench.analysis.standing import with_standing
from workbench.device.schema import latency
from workbench.device.schema.latency import Estimate
from workbench.device.schema.notice import Kind
from workbench.device.schema.row import Row
from workbench.device.timing.side_by_side import GENERATIONS_FOR_A_VERDICT, MIN_GENERATIONS

LOOKS = GENERATIONS_FOR_A_VERDICT - MIN_GENERATIONS + 1
RISK = 0.05  # that a row is ruled in or out wrongly at any look. Each look gets an equal share of it
TIE = 0.03  # A row that is faster by less is as good a winner, and telling them apart would take minutes.


def undecided(rows: Sequence[Row], limits: Limits) -> list[Row]:
    """Of rows that took turns on one host. Empty once the verdict is known."""
    arenas: dict[object, list[Row]] = {}
    for row in with_standing(rows):
        arenas.setdefault(row.arena, []).append(row)
    return [row for own in arenas.values() for row in _undecided(Contest(own, limits))]


def _undecided(contest: Contest) -> list[Row]:
    eligible = [row for row in contest.rows if not row.remarks_on(Kind.OVER_BUDGET)]
    possible = [row for row in eligible if all(any(_outcomes(row, limit)) for limit in contest.limits)]
    sure = [row for row in possible if all(all(_outcomes(row, limit)) for limit in contest.limits)]

    def is_beaten(row: Row) -> bool:
        """By a row that fits, and that is too accurate for it, or is faster and accurate enough whenever it is."""
        as_eligible = [other for other in sure if other.ap >= row.ap or contest.leads(other, possible)]
        is_outrun = any(_outruns(other, row, contest.chosen.end_to_end) for other in as_eligible if other is not row)
        return is_outrun or not contest.leads(row, [row, *sure])

    contenders = [row for row in possible if not is_beaten(row)]
    # One that may or may not fit can raise the best AP, and so put a contender out of the tolerance.
    unsure = [
        row
        for row in possible
        if row not in sure and (row in contenders or not all(contest.leads(each, [each, row]) for each in contenders))
    ]
    return [row for row in possible if row in contenders or row in unsure] if unsure or len(contenders) > 1 else []


def _outcomes(row: Row, limit: Limit) -> list[bool]:
    """Whether the row meets the limit at each end of its interval. More timing moves no other figure."""
    if not (limit.on_speed and limit.estimate and row.timing):
        return [not limit.miss(row)]
    _, low, high = _at_every_look(row.estimate(limit.estimate), len(row.timing.processes))
    return [low <= limit.line, high <= limit.line]


def _outruns(row: Row, other: Row, end_to_end: bool) -> bool:
    assert row.timing is not None and other.timing is not None
    if not latency.took_turns(row.timing, other.timing):  # Memory did not hold both at once.
        return row.time(end_to_end).high < other.time(end_to_end).low
    processes = min(len(row.timing.processes), len(other.timing.processes))
    ratio = _at_every_look(latency.paired_ratio(other.timing, row.timing, end_to_end), processes)
    return ratio.value > 1 and ratio.low > 1 - TIE


def _at_every_look(estimate: Estimate, processes: int) -> Estimate:
    """A 95% interval, widened until each of its ends holds at all looks together, by Bonferroni's inequality."""
    from scipy.special import stdtrit

    freedom = max(processes, latency.ENOUGH_PROCESSES) - 1
    margin = math.log(estimate.high / estimate.value) * stdtrit(freedom, 1 - RISK / LOOKS) / stdtrit(freedom, 0.975)
    return Estimate(estimate.value, estimate.value / math.exp(margin), estimate.value * math.exp(margin))
