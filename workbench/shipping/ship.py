"""Which rows may ship, for `wb.ship` and for `workbench ship`. writing.py makes their folder."""

import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from workbench.analysis.class_thresholds import Target
from workbench.analysis.comparison import named
from workbench.analysis.folder import VERDICT, StoredVerdict, options_of, sources_of
from workbench.analysis.frame import folders_behind, limits_for, load_rows, rows_of
from workbench.analysis.options import TARGETS, Limits, ReportOptions, limits_of
from workbench.analysis.rule import fits
from workbench.analysis.verdict import verdicts_of
from workbench.analysis.verdict_text import shortfalls
from workbench.analysis.wording import row_label
from workbench.device.schema.row import IDENTITY, Row, RowId
from workbench.device.system.errors import InputError, say, stoppable
from workbench.device.system.sharing import without_login
from workbench.device.system.storage import home_expanded, read_checked
from workbench.device.system.validation import documented_by
from workbench.runtimes import RUNTIMES
from workbench.shipping.device_files import NO_FILE
from workbench.shipping.writing import how_to_remake, measured_file, write_shipment
from workbench.system.written import Written

ANYWAY = "To ship it all the same, give --anyway, or anyway=True."


@documented_by(Limits)
@stoppable()
def ship(rows: pd.Series | pd.DataFrame, out: str | Path, *, anyway: bool = False, **limits: Any) -> Path:
    """Write a folder that runs these rows on a device, and return its path.

    The limits and thresholds are those of the rows' folder. An argument replaces one, and None lifts it.

    rows: One row, such as `recommend(runs).best`, or a DataFrame of several, of which the first is the default.
    out: A new or empty folder, or one that `ship` wrote before. Files that you added to it stay.
    anyway: Ship a row although its AP is in doubt, or it misses a limit.
    """
    if rows is None or not (chosen := rows_of(rows)):
        raise InputError("There is no row to ship. If nothing fits, `recommend(runs).nearest` misses by least.")
    written = ship_rows(chosen, home_expanded(out), limits_for(rows, limits), anyway)
    say_if_not_the_reports(chosen[0], folders_behind(rows)[0])
    return written


def ship_rows(rows: Sequence[Row], out: Path, limits: Limits, anyway: bool) -> Path:
    """Every way to ship ends here."""
    for row in (row for row in rows if row.ap_doubt or not fits(row, limits)):
        measured_file(row)  # What `anyway` cannot mend is said first.
        name = row_label(row, rows)
        if row.ap_doubt:
            objection = f"The AP of {name} is in doubt. {row.ap_doubt}"
        else:
            missed = "".join(f" It should have {limit}." for limit in limits_of(limits) if limit.miss(row))
            objection = f"{name} does not fit, with {shortfalls(row, limits_of(limits))}.{missed}"
        if not anyway:
            raise InputError(f"{objection} {ANYWAY}")
        say(f"Take care. {objection}")
    write_shipment(rows, out, Target.of(limits))
    return Written.at(out, "A folder that runs on a device", out / "README.md")


def rows_to_ship(
    folders: Sequence[Path], limits: dict[str, Any], names: dict[str, Any], every: bool, anyway: bool
) -> tuple[list[Row], ReportOptions]:
    """The chosen row and, with `every`, all others that fit; and the limits in force. `names` are parts of a RowId."""
    options = options_of(folders[0], **limits)
    rows = named(load_rows(sources_of(folders[0]) if len(folders) == 1 else folders)[0], names)
    if len(folders) == 1 and not (limits.keys() - TARGETS or names):
        _check_the_reports_row(folders[0], rows)
    if len(rows) == 1:
        measured_file(rows[0])  # says why it cannot be shipped, before any limit does
    with_file = [row for row in rows if RUNTIMES[row.runtime].format.inspector]
    if not with_file:
        raise InputError(NO_FILE)
    if len(with_file) < len(rows):
        say(f"{NO_FILE} Its rows are left out.")
    verdict, *others = verdicts_of(with_file, options)
    if others:
        titles = "; ".join(each.title for each in (verdict, *others))
        raise InputError(f"These results have a verdict for each of: {titles}. Pick one, as with --host or --model.")
    if not (verdict.contest and verdict.subject):
        for row in verdict.measured:
            measured_file(row)  # gives the command that brings a stale row up to date
        raise InputError(str(verdict))
    if not (verdict.passes or anyway):
        raise InputError(f"{verdict} {ANYWAY}")
    if verdict.passes and not verdict.says_ship:
        say(f"Take care. {verdict}")
    rest = [row for row, _ in verdict.contest.others] if every else []
    if doubted := [verdict.label(row) for row in rest if row.ap_doubt and not anyway]:
        say(f"Left out, because the AP is in doubt: {', '.join(doubted)}.")
        rest = [row for row in rest if not row.ap_doubt]
    rest.sort(key=lambda row: row.latency_ms)  # A file takes its first row's threads.
    return [verdict.subject, *rest], options


def _reports_row(folder: Path) -> tuple[RowId, str] | None:
    """Its name and its file's hash, if the folder's report has one winner and the limits are still the report's."""
    stored = read_checked(StoredVerdict, folder / VERDICT)
    if not (stored and len(stored.verdicts) == 1 and (best := stored.verdicts[0].best)):
        return None
    if ReportOptions.model_validate(stored.limits).limits != options_of(folder).limits:
        return None
    chosen = RowId(**{name: best[name] for name in IDENTITY if name in best})
    return chosen._replace(host=without_login(chosen.host)), best["artifact_sha256"]


def _check_the_reports_row(folder: Path, rows: Sequence[Row]) -> None:
    """If it can no longer be shipped, no other row takes its place unasked."""
    if not (reported := _reports_row(folder)):
        return
    chosen, sha256 = reported
    name, again = f"The report names {chosen.model} on {chosen.runtime}", f"workbench report {shlex.quote(str(folder))}"
    same = [row for row in rows if row.id == chosen]
    if not same:
        raise InputError(f"{name}, whose record is gone. {how_to_remake(rows[0])}\nOr decide without it: {again}")
    if not RUNTIMES[chosen.runtime].format.inspector:
        raise InputError(f"{name}. {NO_FILE} Choose another with --runtime.")
    if measured_file(same[0]).sha256 != sha256 or same[0].stale:
        raise InputError(f"{name}, and that model has been replaced since. This decides again:\n  {again}")


def say_if_not_the_reports(row: Row, folder: Path) -> None:
    if (reported := _reports_row(folder)) and reported[0] != row.id:
        own, theirs = (row_label(each, [row.id, reported[0]]) for each in (row.id, reported[0]))
        say(f"This is another row than the report's: {own}, where it names {theirs}.")
