"""The sections of the report, which notebooks/sweep.ipynb shows in turn. One without data shows nothing."""

import base64
import functools
import html
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt
import pandas as pd
from IPython.display import HTML, display
from matplotlib.figure import Figure

from workbench.analysis.comparison import AP_TIE
from workbench.analysis.frame import record_of, write_csv
from workbench.analysis.gaps import gap_sentences
from workbench.analysis.operators import group_shares
from workbench.analysis.panels import Panel, panels_of
from workbench.analysis.wording import listing, row_label, threads_label
from workbench.reporting import detail_plots, photos, published, tables
from workbench.reporting.main_plot import plot, plot_height
from workbench.reporting.style import WIDTH, image_bytes
from workbench.schema.options import ReportOptions
from workbench.system.storage import replacing, write_text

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
                    body += _tag("h3", panel.title) + content
            if body:
                display(HTML(f'<div class="tex2jax_ignore mathjax_ignore">{_tag("h2", heading)}{body}</div>'))

        return show

    return decorate


def _tag(name: str, text: str, kind: str = "") -> str:
    return f'<{name} class="{kind}">{html.escape(text)}</{name}>' if text else ""


def _figure(figure: Any, caption: str, kind: str = "png") -> str:
    content = base64.b64encode(image_bytes(figure, kind)).decode()
    plt.close(figure)
    image = f'<img alt="{html.escape(caption)}" width="850" src="data:image/{kind};base64,{content}">'
    return f"<figure>{image}{_tag('figcaption', caption)}</figure>"


def _table(styler: Any) -> str:
    return f'<div class="table">{styler.to_html()}</div>'


def _labelled(cells: pd.DataFrame, runs: pd.DataFrame) -> str:
    labels = pd.Series([row_label(row, runs) for row in runs.itertuples()], runs.index, name="Row")
    return _table(tables.styled(pd.concat([labels, cells], axis=1).reset_index(drop=True)))


class Report:
    def __init__(self, runs: pd.DataFrame, options: ReportOptions) -> None:
        self.runs, self.options = runs, options
        self.panels = panels_of(runs, options)

    @_section("Verdict")
    def verdict(self, panel: Panel) -> Parts:
        yield panel.advice._repr_html_()
        if panel.measured.empty:
            return
        yield from (_tag("p", sentence) for sentence in gap_sentences(panel.measured))
        accuracies = [accuracy for row in panel.measured.itertuples() if (accuracy := record_of(row).accuracy)]
        threads = listing(map(threads_label, sorted(panel.measured.threads.unique())))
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
        yield _tag("p", " ".join(notes), "note")

    @_section("", by_panel=False)
    def main_plot(self) -> Parts:
        if figure := self._main_figure():
            caption = "Bars are 95% intervals."
            if self.runs.ap.notna().any():
                caption += " AP on few photos runs high, so its bar lies mostly below it. "
                caption += "Rows share their photos, so a difference is much surer than their bars suggest."
            yield _figure(figure, caption)

    @_section("Runtimes side by side")
    def table(self, panel: Panel) -> Parts:
        cells = tables.side_by_side(panel.runs, self.options.end_to_end)
        *upper, last = map(tables.styled, tables.fitting_a_page(cells))
        yield from map(_table, [*upper, last.set_caption(tables.table_legend(cells))])

    @_section("Beside the published table")
    def published(self, panel: Panel) -> Parts:
        if (cells := published.beside_published(panel.measured)) is not None:
            yield _table(tables.styled(cells).set_caption(published.SOURCE))

    @_section("Warnings, and rows without a result", by_panel=False)
    def problems(self) -> Parts:
        affected = defaultdict(list)
        for row in self.runs.itertuples():
            for problem in row.warnings.splitlines() + _unmatched(row) + _failure(row):
                affected[problem].append(row_label(row, self.runs))
        if lost := self.runs.attrs.get("damaged_records"):
            yield _tag("p", f"{lost} damaged record(s) could not be read, and are missing from this report.")
        measured = [row_label(row, self.runs) for row in self.runs.itertuples() if row.status == "ok"]
        for problem, rows in affected.items():
            whom = "All measured rows" if rows == measured and len(rows) > 1 else listing(rows, 6)
            yield f'<p class="problem">{_tag("span", problem)}<br>{_tag("span", whom, "note")}</p>'

    @_section("Latency distributions")
    def distributions(self, panel: Panel) -> Parts:
        for start in range(0, len(panel.measured), ROWS_IN_FIGURE):
            ax = detail_plots.plot_distributions(panel.measured.iloc[start : start + ROWS_IN_FIGURE])
            yield _figure(ax.figure, "Each dot is one call, from all rounds and processes.")

    @_section("The whole cost")
    def costs(self, panel: Panel) -> Parts:
        if not panel.measured.empty:
            yield _labelled(tables.costs(panel.measured), panel.measured)
            note = "Pre is resizing and normalising the first photo. Post is decoding the outputs, with any NMS. "
            yield _tag("p", note + "Peak memory is that of a Python process that holds only this model.", "note")

    @_section("Thread scaling")
    def thread_scaling(self, panel: Panel) -> Parts:
        if panel.measured.threads.nunique() > 1:
            yield _figure(detail_plots.plot_thread_scaling(panel.measured).figure, "Bars are 95% intervals.")

    @_section("Where the time goes")
    def profile(self, panel: Panel) -> Parts:
        runs = panel.measured[panel.measured.precision != "int8"]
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
        yield _figure(detail_plots.plot_groups(pd.DataFrame(groups)).figure, caption)

    @_section("AP by object size and by class")
    def accuracy(self, panel: Panel) -> Parts:
        if (runs := _distinct_in_accuracy(panel)).empty:
            return
        headings = {"ap": "AP", "ap50": "AP50", "ap75": "AP75", "ap_small": "Small", "ap_medium": "Medium"}
        headings |= {"ap_large": "Large", "ar100": "AR100"}
        cells = runs[list(headings)].map(lambda value: "–" if pd.isna(value) else f"{value:.1f}")
        yield _labelled(cells.rename(columns=headings), runs)
        yield _tag("p", "Of the rows of one model with the same AP, one is shown. A dash: no such objects.", "note")
        caption = f"On {runs.data.iloc[0]}. A class with few objects has a very uncertain AP."
        yield _figure(detail_plots.plot_classes(runs.head(ROWS_BY_CLASS)).figure, caption)

    @_section("Photos on which two rows disagree")
    def photos(self, panel: Panel) -> Parts:
        if not self.options.photos or len(pair := _distinct_in_accuracy(panel).head(2)) < 2:
            return
        galleries = [gallery for row in pair.itertuples() if (gallery := photos.gallery_of(row))]
        if len(galleries) < 2:
            yield _tag("p", "The photos or their detections are not on this machine.", "note")
            return
        if not (positions := photos.disagreements(*galleries)):
            yield _tag(
                "p", f"None: {listing(row_label(row, pair) for row in pair.itertuples())} find the same objects."
            )
        for position in positions[: self.options.photos]:
            caption = (
                f"{galleries[0].exhibits[position].path.name}: scores of {photos.CONFIDENT} and up; truth is dashed."
            )
            yield _figure(photos.photo_figure(pair, galleries, position), caption, "jpeg")

    @_section("Models, hosts and how to repeat this", by_panel=False)
    def provenance(self) -> Parts:
        models = self.runs[self.runs.artifact_sha256 != ""].drop_duplicates(["model", "weights"], ignore_index=True)
        if len(models):
            sizes = [f"{row.height:.0f} × {row.width:.0f}" for row in models.itertuples()]
            cells = models[["model", "family", "licence", "weights"]].assign(input=sizes).rename(columns=str.capitalize)
            yield _table(tables.styled(cells, text_columns=5))
        records = [record_of(row) for row in self.runs.itertuples()]
        for host in {record.host.model_dump_json(): record.host for record in records}.values():
            cpu = f"{host.cpu.name} ({', '.join(host.cpu.features) or host.cpu.architecture})"
            yield _tag("p", f"{host.name}: {cpu}, {host.cores} usable cores, {host.memory_gb:g} GB, {host.system}.")
            yield _tag("p", ", ".join(f"{name} {version}" for name, version in host.versions.items()), "note")
        dates = " to ".join(dict.fromkeys(self.runs.measured_at.str[:10].agg(["min", "max"])))
        yield _tag("p", f"Measured on {dates}, with:")
        for command in dict.fromkeys(record.command for record in records):
            yield _tag("pre", command)

    def save_beside(self, folder: Path) -> None:
        """The CSV, the table as Markdown, and the main plot as PNG and SVG."""
        write_csv(self.runs, folder / "results.csv")
        blocks = []
        for panel in self.panels:
            cells = tables.side_by_side(panel.runs, self.options.end_to_end)
            words = [f"{panel.title or panel.runs.host.iloc[0]}. {panel.advice}", tables.table_legend(cells)]
            blocks += [tables.markdown_text(words[0]), tables.markdown(cells), tables.markdown_text(words[1])]
        write_text(folder / "table.md", "\n\n".join(blocks) + "\n")
        figure = self._main_figure()
        for kind in ("png", "svg"):
            if figure is None:
                (folder / f"plot.{kind}").unlink(missing_ok=True)
                continue
            with replacing(folder / f"plot.{kind}") as scratch:
                scratch.write_bytes(image_bytes(figure, kind))

    def _main_figure(self) -> Figure | None:
        if not (panels := [panel for panel in self.panels if not panel.measured.empty]):
            return None
        heights = [plot_height(panel.measured) for panel in panels]
        figure = Figure((WIDTH, sum(heights)), layout="constrained")
        limits = self.options.model_dump(include={"end_to_end", "max_latency_ms", "min_ap"})
        # Subfigures are laid out apart, so a later panel cannot move the labels of an earlier one.
        for part, panel in zip(
            figure.subfigures(len(panels), squeeze=False, height_ratios=heights).flat, panels, strict=True
        ):
            plot(panel.measured, part.subplots(), highlight=panel.advice.best, title=panel.title, **limits)
        return figure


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
