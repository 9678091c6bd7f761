"""Which differences between rows are real."""

import math
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import pandas as pd

from workbench.analysis.frame import as_row, as_runs, load, record_of
from workbench.analysis.wording import row_label
from workbench.device.schema import latency
from workbench.device.schema.accuracy import Accuracy
from workbench.device.schema.precision import FULL
from workbench.device.schema.row import IDENTITY, VARIANT, Row, RowId
from workbench.device.system.errors import InputError, unknown
from workbench.device.system.host import Host
from workbench.device.system.storage import home_expanded
from workbench.scoring import bootstrap

BASELINE = "onnxruntime"
TOO_CLOSE = "too close to call"
NOT_NEW = "nothing new was measured"  # both sides hold the very same timing
AP_TIE = 0.1  # what rounding alone moves between two runtimes
NOTABLE_SLOWDOWN = 0.05


class Contrast(NamedTuple):
    """One row against another: its latency over theirs, and its AP minus theirs."""

    latency_ratio: float
    ratio_low: float
    ratio_high: float
    latency_verdict: str
    paired: bool
    ap_difference: float
    ap_difference_low: float
    ap_difference_high: float
    ap_verdict: str
    differences: str
    added_error: str = ""  # the kind of mistake that costs the row most beyond what it costs the other
    added_error_ap50: float = math.nan


COLUMNS = [*IDENTITY, "baseline", *Contrast._fields]

Runs: TypeAlias = pd.DataFrame | str | Path


def compare(runs: Runs, other: Runs | None = None, *, baseline: Any = None, end_to_end: bool = False) -> pd.DataFrame:
    """Latency ratios and AP differences with 95% intervals, and a verdict on each.

    `compare(runs, baseline=...)` sets rows against the runtime, model or precision of that name, all else being equal,
    or against one row. The default is onnxruntime. `compare(before, after)` sets each row of one folder or table
    against its namesake in the other; timings from two runs are never treated as paired.
    """
    runs = _as_frame(runs)
    if isinstance(other, str) and not home_expanded(other).is_dir() and runs[VARIANT].eq(other).any(axis=None):
        other, baseline = None, other
    if other is not None:
        return _compare_runs(runs, _as_frame(other), end_to_end)
    if (runs := runs[runs.status == "ok"]).empty:
        raise InputError("No row was measured, so there is nothing to compare.")
    lines = []
    for row, base in _pairs(runs, BASELINE if baseline is None else baseline):
        lines.append(
            RowId.of(row)._asdict() | {"baseline": row_label(base, runs)} | contrast(row, base, end_to_end)._asdict()
        )
    return pd.DataFrame(lines, columns=COLUMNS)


def contrast(row: Any, base: Any, end_to_end: bool = False, *, may_pair: bool = True) -> Contrast:
    own, theirs = record_of(row), record_of(base)
    assert own.timing is not None and theirs.timing is not None
    changes = _differences(theirs.host, own.host) + _changed(
        {"timing method": (theirs.timing.method, own.timing.method)}
    )
    if paired := may_pair and latency.took_turns(own.timing, theirs.timing):
        ratio = latency.paired_ratio(own.timing, theirs.timing, end_to_end)
    else:
        # Each method has a yardstick of its own.
        same_machine = (
            len({(each.host.name, each.threads, each.timing.method) for each in (own, theirs) if each.timing}) == 1
        )
        slowdown = latency.machine_slowdown(own.timing, theirs.timing) if same_machine else 1
        ratio = latency.unpaired_ratio(own.timing, theirs.timing, end_to_end, slowdown)
        if abs(slowdown - 1) > NOTABLE_SLOWDOWN:
            changes.append(f"the machine itself was {'slower' if slowdown > 1 else 'faster'}")
    speed = "slower" if ratio.low > 1 else "faster" if ratio.high < 1 else TOO_CLOSE

    difference, low, high, quality = math.nan, math.nan, math.nan, "not measured"
    added: tuple[Any, ...] = ()
    if own.accuracy and theirs.accuracy:
        if own.accuracy.resamples.dataset_key != theirs.accuracy.resamples.dataset_key:
            quality = "other data"
        elif own.accuracy.resamples.ap is not None:
            difference, low, high = bootstrap.difference(own.accuracy.resamples, theirs.accuracy.resamples)
            quality = "better" if low > 0 else "worse" if high < 0 else TOO_CLOSE
            added = _added_error(own.accuracy, theirs.accuracy)
            quality = quality if abs(difference) > AP_TIE else TOO_CLOSE
    return Contrast(*ratio, speed, paired, difference, low, high, quality, "; ".join(changes), *added)


def _added_error(own: Accuracy, theirs: Accuracy) -> tuple[Any, ...]:
    if not (own.errors and theirs.errors):
        return ()
    added = {kind: cost - theirs.errors.costs[kind] for kind, cost in own.errors.costs.items()}
    kind = max(added, key=added.__getitem__)
    return (kind, added[kind]) if added[kind] > AP_TIE else ()


def regressions(comparison: pd.DataFrame, tolerance: float = 0, ap_tolerance: float = 0) -> pd.DataFrame:
    """The rows that are not measured anew, or are surely slower (by a fraction) or worse by more than is tolerated."""
    lost = comparison.latency_verdict.isin(["failed", "unavailable", "missing", NOT_NEW])
    lost |= comparison.ap_verdict.isin(["missing", "other data"])
    worse = (comparison.ap_verdict == "worse") & (comparison.ap_difference_high < -ap_tolerance)
    return comparison[lost | (comparison.ratio_low > 1 + tolerance) | worse]


def _as_frame(runs: Runs) -> pd.DataFrame:
    return load(runs) if isinstance(runs, str | Path) else as_runs(runs)


def _pairs(runs: pd.DataFrame, baseline: Any) -> list[tuple[Any, Any]]:
    if not isinstance(baseline, str):
        if (baseline := as_row(baseline)).status != "ok":
            raise InputError(f"The baseline row is {baseline.status}: {baseline.cause}")
        return [(row, baseline) for row in runs.itertuples() if row.record != baseline.record]
    axis = next((name for name in VARIANT if (runs[name] == baseline).any()), None)
    if axis is None:
        raise unknown("baseline", baseline, pd.unique(runs[VARIANT].to_numpy().ravel()))
    return pairs_along(runs, axis, baseline)


def pairs_along(runs: pd.DataFrame, axis: str, baseline: str) -> list[tuple[Any, Any]]:
    """Each measured row with the one that has `baseline` in the column `axis`, all else being equal."""
    rest = [name for name in IDENTITY if name != axis]
    groups = [list(group.itertuples()) for _, group in runs[runs.status == "ok"].groupby(rest, sort=False)]
    return [
        (row, base)
        for group in groups
        for base in group
        for row in group
        if getattr(base, axis) == baseline != getattr(row, axis)
    ]


def plain_choices(runs: pd.DataFrame) -> dict[Any, Any]:
    """By each other row's index, the same model in fp32 on ONNX Runtime: at the same thread count, or else the most."""
    runs = runs[runs.status == "ok"]
    plain = list(runs[(runs.runtime == BASELINE) & (runs.precision == FULL)].itertuples())
    choices = {}
    for row in runs.itertuples():
        own = [base for base in plain if (base.model, base.host) == (row.model, row.host)]
        if own and row.record not in (base.record for base in own):
            choices[row.Index] = max(own, key=lambda base: (base.threads == row.threads, base.threads))
    return choices


def compare_models(before: Runs, after: Runs, old: str, new: str, end_to_end: bool = False) -> pd.DataFrame:
    """The rows of the model `new` against those of `old`. Within one sweep they are paired."""
    sides = []
    for runs, name in ((_as_frame(before), old), (_as_frame(after), new)):
        if name not in set(runs.model):
            raise unknown("model", name, runs.model.unique())
        sides.append(runs[runs.model == name].assign(model=new))
    return _compare_runs(sides[0], sides[1], end_to_end=end_to_end, may_pair=True).assign(baseline=old)


def _compare_runs(before: pd.DataFrame, after: pd.DataFrame, end_to_end: bool, may_pair: bool = False) -> pd.DataFrame:
    # One host or thread count on each side is taken to correspond, even if it differs, and is listed as a difference.
    keys = VARIANT + [
        name for name in IDENTITY[len(VARIANT) :] if max(before[name].nunique(), after[name].nunique()) > 1
    ]
    if before.duplicated(keys).any() or after.duplicated(keys).any():
        raise InputError("One side holds the same row twice. Compare one results folder with one other.")
    old, new = ({tuple(getattr(r, k) for k in keys): r for r in side.itertuples()} for side in (before, after))
    if not old.keys() & new.keys():
        raise InputError(
            f"The two sets of results have no {', '.join(keys)} in common. Name two models as --old and --new."
        )
    lines = []
    for key in old | new:
        base, row = old.get(key), new.get(key)
        line = RowId.of(row or base)._asdict() | {"baseline": "before", "paired": False, "differences": ""}
        if base is None or base.status != "ok":
            if row and row.status == "ok":
                lines.append(line | {"latency_verdict": "new", "ap_verdict": "new"})
        elif row is None or row.status != "ok":
            lines.append(line | dict.fromkeys(["latency_verdict", "ap_verdict"], row.status if row else "missing"))
        elif (reused := record_of(row).timing == record_of(base).timing) and (
            record_of(row).accuracy == record_of(base).accuracy
        ):
            lines.append(line | dict.fromkeys(["latency_verdict", "ap_verdict"], NOT_NEW))
        else:
            line |= contrast(row, base, end_to_end, may_pair=may_pair)._asdict()
            if reused:
                line["latency_verdict"] = NOT_NEW
            if pd.notna(base.ap) and pd.isna(row.ap):
                line["ap_verdict"] = "missing"
            changes = [str(line["differences"]), *_model_changes(record_of(base), record_of(row))]
            changes += _changed({name: (getattr(base, name), getattr(row, name)) for name in ("threads", "data")})
            lines.append(line | {"differences": "; ".join(filter(None, changes))})
    return pd.DataFrame(lines, columns=COLUMNS)


def _model_changes(before: Row, after: Row) -> list[str]:
    assert before.artifact is not None and after.artifact is not None
    old, new = (
        each.model_dump(mode="json", exclude={"export", "name"})
        for each in (before.artifact.manifest, after.artifact.manifest)
    )
    changes = ["the model file"] if before.artifact.sha256 != after.artifact.sha256 else []
    changes += ["the manifest's classes"] if old.pop("classes") != new.pop("classes") else []
    changes += [f"the manifest's {name} {old[name]} -> {new[name]}" for name in old if old[name] != new[name]]
    if before.accuracy and after.accuracy and before.accuracy.data == after.accuracy.data:
        changes += ["the photos or their labels"] * (
            before.accuracy.resamples.dataset_key != after.accuracy.resamples.dataset_key
        )
    return changes


def _differences(before: Host, after: Host) -> list[str]:
    old, new = (
        {"host": host.name, "CPU": host.cpu.name, "CPU features": " ".join(host.cpu.features)}
        | host.model_dump(include={"cores", "memory_gb", "system"})
        | host.versions
        for host in (before, after)
    )
    return _changed({name: (old.get(name), new.get(name)) for name in old | new})


def _changed(values: dict[str, tuple[Any, Any]]) -> list[str]:
    return [f"{name} {old or 'none'} -> {new or 'none'}" for name, (old, new) in values.items() if old != new]
