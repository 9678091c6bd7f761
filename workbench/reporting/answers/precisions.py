"""What does lower precision cost and gain, and what else is worth trying?"""

import shlex

import pandas as pd

from workbench.analysis.breakdown import on_smoke_set
from workbench.analysis.comparison import TOO_CLOSE, contrast, pairs_along
from workbench.analysis.frame import notices_of, record_of
from workbench.analysis.options import ReportOptions
from workbench.analysis.panels import Panel
from workbench.analysis.untried import untried
from workbench.analysis.wording import listing, rounded, span
from workbench.device.schema.notice import Kind
from workbench.device.schema.precision import FULL, PRECISIONS
from workbench.reporting import tables
from workbench.reporting.markup import Parts, labelled, table_html, tag


def trade(panel: Panel, options: ReportOptions) -> Parts:
    if not (pairs := pairs_along(panel.current, "precision", FULL)):
        return
    facts, cells = [], {}
    for row, full in pairs:
        against = contrast(row, full, options.end_to_end)
        facts.append({"precision": row.precision, "runtime": row.runtime} | against._asdict())
        line = cells[row.Index] = {"Time": tables.ratio_cell(row, full, options.end_to_end), "AP": "untested"}
        if pd.notna(against.ap_difference):
            interval = f"{against.ap_difference_low:+z.1f} to {against.ap_difference_high:+z.1f}"
            line["AP"] = f"{'≈ ' if against.ap_verdict == TOO_CLOSE else ''}{against.ap_difference:+z.1f}\n{interval}"
        if notices_of(row, Kind.OVER_BUDGET):
            line["AP"] += "\nover budget"
        for heading, column in {"File": "size_mb", "Memory": "peak_memory_mb"}.items():
            own, theirs = getattr(row, column), getattr(full, column)
            line[heading] = f"{own / theirs:.2f}\n{rounded(own)} MB"
    for (precision, runtime), group in pd.DataFrame(facts).groupby(["precision", "runtime"], sort=False):
        across = f", across {len(group)} rows" if len(group) > 1 else ""
        speed = f"On {runtime}{across}, {precision} takes {span(group.latency_ratio)} times as long as {FULL}"
        if (changes := group.ap_difference.dropna()).empty:
            yield tag("p", f"{speed}. Its accuracy is untested.")
            continue
        sure = group.ap_verdict.isin(["worse", "better"]).any()
        doubt = "" if sure else ", which these photos cannot tell from no change"
        yield tag("p", f"{speed}, and changes AP by {span(changes, '+z.1f')}{doubt}.")
    table = labelled(pd.DataFrame.from_dict(cells, orient="index"), panel.measured)
    caption = f"Each row against the same model and runtime in {FULL}: the difference in AP, and ratios of the rest."
    yield table_html(table, f"{caption} {tables.table_legend(table)}")


def worth_trying(panel: Panel, options: ReportOptions) -> Parts:
    if (row := panel.subject) is None:
        return
    left, convertible = untried(panel.runs[(panel.runs.model == row.model) & ~panel.runs.stale.astype(bool)])
    if not left:
        return
    names = listing(f"{option.precision} on {option.runtime}" for option in left)
    features = listing(dict.fromkeys(left.values()))
    yield tag("p", f"Not tried for {row.model}, and likely to beat {FULL} on a CPU with {features}: {names}.")
    if not convertible:
        yield tag("p", "A .pte cannot be converted. To try them, give the model as a checkpoint or a float ONNX file.")
        return
    runtimes = dict.fromkeys([*panel.runs.runtime, *(option.runtime for option in left)])
    precisions = dict.fromkeys([FULL, *panel.runs.precision, *(option.precision for option in left)])
    precisions = {name: None for name in precisions if PRECISIONS[name].exported}  # others come only with a user's file
    flags = ["--runtimes", ",".join(runtimes), "--precisions", ",".join(precisions)]
    record = record_of(row)
    on_real_photos = record.accuracy and not on_smoke_set(record.accuracy)
    if "int8" in precisions and on_real_photos and "--calibration" not in record.command:
        flags += ["--calibration", "PHOTOS"]
    photos = ", where PHOTOS is a folder of photos like the scored ones" if "PHOTOS" in flags else ""
    yield tag("p", f"Add these flags to the sweep{photos}:")
    yield tag("pre", shlex.join(flags))
