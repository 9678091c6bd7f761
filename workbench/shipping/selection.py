"""Which rows `workbench ship` takes: the report's own, unless it is given limits or filters."""

import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from workbench.analysis.budget import fits
from workbench.analysis.frame import load, named, record_of
from workbench.analysis.options import TARGETS, ReportOptions, stored_options
from workbench.analysis.panels import panels_of
from workbench.analysis.stored_verdict import Decision, StoredVerdict
from workbench.device.schema.row import RowId
from workbench.device.system.errors import InputError
from workbench.device.system.progress import say
from workbench.device.system.validation import validated
from workbench.runtimes import RUNTIMES
from workbench.shipping.copies import NO_FILE
from workbench.shipping.writing import how_to_remake, measured_file


def rows_to_ship(
    folders: Sequence[Path], limits: dict[str, Any], names: dict[str, Any], every: bool
) -> tuple[pd.DataFrame, ReportOptions]:
    """The chosen row and, with `every`, all others that fit; and the limits in force. `names` are parts of a RowId."""
    verdict = StoredVerdict.beside(folders[0]) if len(folders) == 1 and not (limits.keys() - TARGETS or names) else None
    if verdict and verdict.decision:
        runs, options = (
            load(verdict.folders(folders[0])),
            validated(ReportOptions, validated(ReportOptions, verdict.limits).overridden(limits)),
        )
        again = f"workbench report {shlex.quote(str(folders[0]))}"
        best = _of_the_verdict(verdict.decision, runs, again)
        if not verdict.is_current(folders[0]):
            say(f"The results have changed since the report, whose row this is. For a new verdict: {again}")
        sentence, says_ship = verdict.decision.text, verdict.decision.ship
    else:
        runs = named(load(folders), names)
        options = validated(ReportOptions, stored_options(folders[0]).overridden(limits))
        advice = _advice(runs, options)
        best, sentence, says_ship = advice.best, str(advice), advice.says_ship
    if not says_ship:
        say(f"Take care. {sentence}")
    chosen = runs[runs.record == best.record]
    if not every:
        return chosen, options
    others = runs[(runs.status == "ok") & ~runs.stale & _has_file(runs) & (runs.record != best.record)]
    others = others[(others.ap.notna() == pd.notna(best.ap)) & (others.host == best.host) & fits(others, options)]
    return pd.concat([chosen, others.sort_values("latency_ms")]), options  # a file takes its first row's threads


def _of_the_verdict(decision: Decision, runs: pd.DataFrame, again: str) -> pd.Series:
    if (chosen := decision.best) is None:
        for row in runs[runs.stale].itertuples():
            measured_file(record_of(row))
        raise InputError(decision.text)
    name = f"The report names {chosen.model} on {chosen.runtime}"
    if not (same := [row for _, row in runs.iterrows() if RowId.of(row) == RowId.of(chosen)]):
        raise InputError(
            f"{name}, whose record is gone. {how_to_remake(record_of(runs.iloc[0]))}\nOr decide without it: {again}"
        )
    if not RUNTIMES[chosen.runtime].format.inspector:
        raise InputError(f"{name}. {NO_FILE} Choose another with --runtime.")
    measured_file(record_of(same[0]))
    if same[0].artifact_sha256 != chosen.artifact_sha256 or same[0].stale:
        raise InputError(f"{name}, and that model has been replaced since. This decides again:\n  {again}")
    return same[0]


def _advice(runs: pd.DataFrame, options: ReportOptions) -> Any:
    if len(runs) == 1:
        measured_file(record_of(runs.iloc[0]))  # says why it cannot be shipped, before any limit does
    if not (has_file := _has_file(runs)).any():
        raise InputError(NO_FILE)
    if not has_file.all():
        say(f"{NO_FILE} Its rows are left out.")
    panels = panels_of(runs[has_file], options)
    if len(panels) > 1:
        titles = "; ".join(panel.title for panel in panels)
        raise InputError(f"These results have a verdict for each of: {titles}. Pick one, as with --host or --model.")
    if panels[0].advice.best is None:
        for row in runs[runs.stale & has_file].itertuples():
            measured_file(record_of(row))
        raise InputError(str(panels[0].advice))
    return panels[0].advice


def _has_file(runs: pd.DataFrame) -> pd.Series:
    return runs.runtime.map(lambda runtime: bool(RUNTIMES[runtime].format.inspector))
