"""The sections of the report, which notebooks/sweep.ipynb shows in turn. One without data shows nothing."""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import pandas as pd
from IPython.display import HTML, display

from workbench.analysis.comparison import AP_TIE
from workbench.analysis.frame import record_of
from workbench.analysis.gaps import gap_sentences
from workbench.analysis.operators import group_shares
from workbench.analysis.panels import Panel, panels_of
from workbench.analysis.wording import counted, listing, row_label
from workbench.reporting import detail_plots, photos, published, tables
from workbench.reporting.files import main_figure, save_files
from workbench.reporting.markup import figure_html, labelled_table, table_html, tag
from workbench.schema.options import ReportOptions
from workbench.schema.precision import FULL

ROWS_BY_CLASS = 4
ROWS_IN_FIGURE = 60

Parts = Iterator[str]  # of HTML


def _section(heading: str, *, by_panel: bool = True) -> Callable[[Callable[..., Parts]], Callable[["Report"], None]]:
    def decorate(parts: Callable[..., Parts]) -> Callable[["Report"], None]:
        @functools.wraps(parts)
        def show(report: "Report") -> None:
            body = "" if by_panel else "".join(parts(report))
            for panel in report.panels if by_panel else []:
                if content := "".join(parts(report, panel)):
                    body += tag("h3", panel.title) + content
            if body:
                display(HTML(f'<div class="tex2jax_ignore mathjax_ignore">{tag("h2", heading)}{body}</div>'))

        return show

    return decorate


class Report:
    def __init__(self, runs: pd.DataFrame, options: ReportOptions) -> None:
        self.runs, self.options = runs, options
        self.panels = panels_of(runs, options)

    @_section("Verdict")
    def verdict(self, panel: Panel) -> Parts:
        yield panel.advice._repr_html_()
        if panel.measured.empty:
            return
        yield from (tag("p", sentence) for sentence in gap_sentences(panel.measured))
        accuracies = [accuracy for row in panel.measured.itertuples() if (accuracy := record_of(row).accuracy)]
        threads = listing(counted(n, "thread") for n in sorted(panel.measured.threads.unique()))
        notes = [f"Measured on {panel.runs.host.iloc[0]}, with {threads}."]
        notes += dict.fromkeys(note for accuracy in accuracies for note in accuracy.notes)
        if len({timing.session for row in panel.measured.itertuples() if (timing := record_of(row).timing)}) > 1:
            notes.append("The rows come from several runs, so not all were timed side by side.")
        counts = {
            "failed": (panel.runs.status == "failed").sum(),
            "unavailable": (panel.runs.status == "unavailable").sum(),
            "with a warning": (panel.measured.warnings != "").sum(),
        }
        if trouble := listing(f"{count} {what}" for what, count in counts.items() if count):
            notes.append(f"Rows with more to know, as listed below: {trouble}.")
        yield tag("p", " ".join(notes), "note")

    @_section("", by_panel=False)
    def main_plot(self) -> Parts:
        if figure := main_figure(self.panels, self.options):
            caption = "Bars are 95% intervals."
            if self.runs.ap.notna().any():
                caption += " AP on few photos runs high, so its bar lies mostly below it. "
                caption += "Rows share their photos, so a difference is much surer than their bars suggest."
            yield figure_html(figure, caption)

    @_section("Runtimes side by side")
    def table(self, panel: Panel) -> Parts:
        cells = tables.side_by_side(panel.runs, self.options.end_to_end)
        *upper, last = map(tables.styled, tables.fitting_a_page(cells))
        yield from map(table_html, [*upper, last.set_caption(tables.table_legend(cells))])

    @_section("Beside the published table")
    def published(self, panel: Panel) -> Parts:
        if (cells := published.beside_published(panel.measured)) is not None:
            yield table_html(tables.styled(cells).set_caption(published.SOURCE))

    @_section("Warnings, and rows without a result", by_panel=False)
    def problems(self) -> Parts:
        affected = defaultdict(list)
        for row in self.runs.itertuples():
            for problem in row.warnings.splitlines() + _unmatched(row) + _failure(row):
                affected[problem].append(row_label(row, self.runs))
        if lost := self.runs.attrs.get("damaged_records"):
            yield tag("p", f"{lost} damaged record(s) could not be read, and are missing from this report.")
        measured = [row_label(row, self.runs) for row in self.runs.itertuples() if row.status == "ok"]
        for problem, rows in affected.items():
            whom = "All measured rows" if rows == measured and len(rows) > 1 else listing(rows, 6)
            yield f'<p class="problem">{tag("span", problem)}<br>{tag("span", whom, "note")}</p>'

    @_section("Latency distributions")
    def distributions(self, panel: Panel) -> Parts:
        for start in range(0, len(panel.measured), ROWS_IN_FIGURE):
            ax = detail_plots.plot_distributions(panel.measured.iloc[start : start + ROWS_IN_FIGURE])
            yield figure_html(ax.figure, "Each dot is one call, from all rounds and processes.")

    @_section("The whole cost")
    def costs(self, panel: Panel) -> Parts:
        if not panel.measured.empty:
            yield labelled_table(tables.costs(panel.measured), panel.measured)
            note = "Pre is resizing and normalising the first photo. Post is decoding the outputs, with any NMS. "
            yield tag("p", note + "Peak memory is that of a Python process that holds only this model.", "note")

    @_section("Thread scaling")
    def thread_scaling(self, panel: Panel) -> Parts:
        if panel.measured.threads.nunique() > 1:
            yield figure_html(detail_plots.plot_thread_scaling(panel.measured).figure, "Bars are 95% intervals.")

    @_section("Where the time goes")
    def profile(self, panel: Panel) -> Parts:
        runs = panel.measured[panel.measured.precision == FULL]
        runs = runs[[bool(record_of(row).profile) for row in runs.itertuples()]] if len(runs) else runs
        if runs.empty:
            return
        best = panel.advice.best
        model = best.model if best is not None and best.model in set(runs.model) else runs.model.iloc[0]
        runs = runs[runs.model == model].sort_values("threads", kind="stable").drop_duplicates("runtime", keep="last")
        groups = {row.runtime: group_shares(record_of(row)) * row.latency_ms for row in runs.itertuples()}
        caption = f"{model}: its measured latency, divided as in a separate profiling run."
        if any(runtime.startswith("executorch") for runtime in groups):
            caption += " XNNPACK runs 1×1 convolutions as matmul, and a tuned layer norm as its plain arithmetic."
        if "openvino" in groups:
            caption += " OpenVINO fuses attention into subgraphs, which count as other."
        yield figure_html(detail_plots.plot_groups(pd.DataFrame(groups)).figure, caption)

    @_section("AP by object size and by class")
    def accuracy(self, panel: Panel) -> Parts:
        if (runs := _distinct_in_accuracy(panel)).empty:
            return
        headings = {"ap": "AP", "ap50": "AP50", "ap75": "AP75", "ap_small": "Small", "ap_medium": "Medium"}
        headings |= {"ap_large": "Large", "ar100": "AR100"}
        cells = runs[list(headings)].map(lambda value: "–" if pd.isna(value) else f"{value:.1f}")
        yield labelled_table(cells.rename(columns=headings), runs)
        yield tag("p", "Of the rows of one model with the same AP, one is shown. A dash: no such objects.", "note")
        caption = f"On {runs.data.iloc[0]}. A class with few objects has a very uncertain AP."
        yield figure_html(detail_plots.plot_classes(runs.head(ROWS_BY_CLASS)).figure, caption)

    @_section("Photos on which two rows disagree")
    def photos(self, panel: Panel) -> Parts:
        if not self.options.photos or len(pair := _distinct_in_accuracy(panel).head(2)) < 2:
            return
        galleries = [gallery for row in pair.itertuples() if (gallery := photos.gallery_of(row))]
        if len(galleries) < 2:
            yield tag("p", "The photos or their detections are not on this machine.", "note")
            return
        if not (positions := photos.disagreements(*galleries)):
            yield tag("p", f"None: {listing(row_label(row, pair) for row in pair.itertuples())} find the same objects.")
        for position in positions[: self.options.photos]:
            caption = (
                f"{galleries[0].photos[position].path.name}: scores of {photos.CONFIDENT} and up; truth is dashed."
            )
            yield figure_html(photos.photo_figure(pair, galleries, position), caption, "jpeg")

    @_section("Models, hosts and how to repeat this", by_panel=False)
    def provenance(self) -> Parts:
        models = self.runs[self.runs.artifact_sha256 != ""].drop_duplicates(["model", "weights"], ignore_index=True)
        if len(models):
            sizes = [f"{row.height:.0f} × {row.width:.0f}" for row in models.itertuples()]
            cells = models[["model", "family", "licence", "weights"]].assign(input=sizes).rename(columns=str.capitalize)
            yield table_html(tables.styled(cells, text_columns=5))
        records = [record_of(row) for row in self.runs.itertuples()]
        for host in {record.host.model_dump_json(): record.host for record in records}.values():
            cpu = f"{host.cpu.name} ({', '.join(host.cpu.features) or host.cpu.architecture})"
            yield tag("p", f"{host.name}: {cpu}, {host.cores} usable cores, {host.memory_gb:g} GB, {host.system}.")
            yield tag("p", ", ".join(f"{name} {version}" for name, version in host.versions.items()), "note")
        dates = " to ".join(dict.fromkeys(self.runs.measured_at.str[:10].agg(["min", "max"])))
        yield tag("p", f"Measured on {dates}, with:")
        for command in dict.fromkeys(record.command for record in records):
            yield tag("pre", command)

    def save_beside(self, folder: Path) -> None:
        save_files(self.runs, self.panels, self.options, folder)


def _unmatched(row: Any) -> list[str]:
    if not (accuracy := record_of(row).accuracy):
        return []
    sides = {
        "Classes of the data that the model lacks, whose objects count as missed": accuracy.unmatched_data_classes,
        "Classes of the model that the data lacks, which are ignored": accuracy.unmatched_model_classes,
    }
    return [f"{what}: {listing(names, 100)}." for what, names in sides.items() if names]


def _failure(row: Any) -> list[str]:
    return {"failed": [f"Failed at the {row.stage} stage: {row.cause}"], "ok": []}.get(
        row.status, [f"Unavailable: {row.cause}"]
    )


def _distinct_in_accuracy(panel: Panel) -> pd.DataFrame:
    """The recommended row, then the others by AP, without those that repeat the AP of another row of their model."""
    runs = panel.measured.dropna(subset="ap").sort_values("ap", ascending=False, kind="stable")
    if panel.advice.best is not None:
        runs = runs.sort_values("record", key=lambda paths: paths != panel.advice.best.record, kind="stable")
    kept: list[Any] = []
    for row in runs.itertuples():
        if not any(
            (other.model, other.precision) == (row.model, row.precision) and abs(other.ap - row.ap) <= AP_TIE
            for other in kept
        ):
            kept.append(row)
    return runs.loc[[row.Index for row in kept]]
