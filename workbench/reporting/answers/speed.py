"""Why is one runtime slower, and what else takes time?"""

import functools

import pandas as pd

from workbench.analysis.comparison import BASELINE, pairs_along
from workbench.analysis.frame import record_of
from workbench.analysis.gaps import STOCK, TUNED, gap_sentences
from workbench.analysis.operators import group_shares
from workbench.analysis.options import ReportOptions
from workbench.analysis.panels import Panel
from workbench.analysis.wording import counted, rounded, span
from workbench.device.schema.precision import FULL
from workbench.reporting import detail_plots, tables
from workbench.reporting.markup import Parts, labelled, plot_html, table_html, tag

ROWS_IN_FIGURE = 30  # so that one fits a printed page
# The table that this project set out to reproduce. None of these numbers was measured by the workbench.
PUBLISHED = {
    "rfdetr-nano": 1.50,
    "rfdetr-small": 1.46,
    "rfdetr-medium": 1.77,
    "rfdetr-large": 1.56,
    "rfdetr-xlarge": 1.46,
    "rfdetr-2xlarge": 1.29,
}
SOURCE = (
    "Each number is ExecuTorch's latency over ONNX Runtime's, in fp32. The last column is someone else's measurement, "
    "from another machine: as published for Roboflow's single_artifact_benchmarking, on an Apple M4 Max, with the "
    f"official exports. Its counterpart here is {STOCK}."
)


def gaps(panel: Panel, options: ReportOptions) -> Parts:
    if not any(record_of(row).profile for row in panel.current.itertuples()):
        return  # the table has the ratios, and nothing tells why
    yield from (tag("p", sentence) for sentence in gap_sentences(panel.current))
    runs = panel.current[panel.current.precision == FULL]
    if (runs := runs.loc[[row.Index for row in runs.itertuples() if record_of(row).profile]]).empty:
        return
    model = panel.subject.model if panel.subject is not None else None
    model = model if model in set(runs.model) else runs.model.iloc[0]
    runs = runs[runs.model == model]
    runs = runs[runs.threads == runs.threads.max()]
    groups = pd.DataFrame({row.runtime: group_shares(record_of(row)) * row.latency_ms for row in runs.itertuples()})
    if len(runs) == 1:
        yield tag("p", f"Only {runs.runtime.iloc[0]} was profiled on {model}. This is where its time goes.")
    caption = f"{model} in {FULL}: its measured latency, divided as in a separate profiling run."
    if runs.runtime.str.startswith("executorch").any():
        caption += " ExecuTorch runs 1×1 convolutions as matrix products, and a tuned layer norm as small operations."
    if "openvino" in groups:
        caption += " OpenVINO's fused attention counts as small operations."
    yield plot_html(functools.partial(detail_plots.plot_groups, groups), caption)


def published(panel: Panel, options: ReportOptions) -> Parts:
    runs = panel.current[panel.current.model.isin(list(PUBLISHED)) & (panel.current.precision == FULL)]
    lines: dict[str, dict[str, str]] = {}
    for row, base in pairs_along(runs[runs.threads == runs.threads.max()], "runtime", BASELINE):
        if row.runtime in (TUNED, STOCK):
            lines.setdefault(row.model, {"Model": row.model})[row.runtime] = tables.ratio_cell(row, base)
    if lines:
        cells = pd.DataFrame(lines.values()).fillna("").assign(Published=[f"{PUBLISHED[name]:.2f}" for name in lines])
        yield table_html(cells, SOURCE)


def costs(panel: Panel, options: ReportOptions) -> Parts:
    if (row := panel.subject) is None:
        return
    yield tag(
        "p",
        f"For {panel.subject_label}, preparing a photo adds {rounded(row.preprocess_ms)} ms and decoding the outputs "
        f"{rounded(row.postprocess_ms)} ms, which makes {rounded(row.end_to_end_ms)} ms end to end. Loading takes "
        f"{rounded(row.load_ms)} ms, once.",
    )
    headings = {"preprocess_ms": "Prepare", "latency_ms": "Inference", "postprocess_ms": "Decode"}
    headings |= {"load_ms": "Load", "first_call_ms": "First call"}
    runs = panel.measured[panel.measured.model == row.model]
    cells = labelled(runs[list(headings)].map(rounded).rename(columns=headings), runs)
    yield table_html(cells, "In milliseconds. Preparing is resizing and normalising. Decoding includes any NMS.")


def thread_scaling(panel: Panel, options: ReportOptions) -> Parts:
    if (runs := panel.current).threads.nunique() < 2:
        return
    fewest, most = runs.threads.min(), runs.threads.max()
    latencies = runs.pivot(index=["model", "runtime", "precision"], columns="threads", values="latency_ms")
    if len(gains := (latencies[fewest] / latencies[most]).dropna()):
        yield tag("p", f"{most} threads run {span(gains, '.1f')} times as fast as {counted(fewest, 'thread')}.")
    yield plot_html(functools.partial(detail_plots.plot_thread_scaling, runs), "Bars are 95% intervals.")


def distributions(panel: Panel, options: ReportOptions) -> Parts:
    if (runs := panel.measured).empty:
        return
    yield tag("p", f"One call in ten takes over {span(runs.p90_ms / runs.latency_ms)} times its row's median.")
    for start in range(0, len(runs), ROWS_IN_FIGURE):
        draw = functools.partial(detail_plots.plot_distributions, runs.iloc[start : start + ROWS_IN_FIGURE])
        yield plot_html(draw, "Each dot is one call, from all rounds and processes.")
