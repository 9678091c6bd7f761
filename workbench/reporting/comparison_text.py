"""What `workbench compare` prints."""

from typing import Any

import pandas as pd

from workbench.analysis.wording import row_label
from workbench.system.markdown import markdown_text


def comparison_text(comparison: pd.DataFrame, form: str) -> str:
    """`form` is text, markdown or json."""
    if form == "json":
        return comparison.to_json(orient="records", indent=2)
    cells = pd.DataFrame(
        {
            "row": row_label(row, comparison),
            "latency, after / before": _interval(row, ["latency_ratio", "ratio_low", "ratio_high"], ".2f"),
            "speed": row.latency_verdict,
            "AP, after - before": _interval(row, ["ap_difference", "ap_difference_low", "ap_difference_high"], "+z.1f"),
            "accuracy": row.ap_verdict,
        }
        for row in comparison.itertuples()
    )
    changes = dict.fromkeys(change for changes in comparison.differences for change in changes.split("; ") if change)
    paired = comparison.paired[comparison.latency_ratio.notna()]
    timings = (
        "took turns, and are paired" if len(paired) and paired.all() else "come from separate runs, and are not paired"
    )
    notes = [
        f"Intervals are 95%. The timings {timings}.",
        f"What differs: {'; '.join(changes) or 'nothing in host, versions, files, manifests or data'}.",
    ]
    if form == "markdown":
        return "\n\n".join([cells.map(markdown_text).to_markdown(index=False), *map(markdown_text, notes)])
    return "\n".join([cells.to_markdown(index=False, tablefmt="simple"), "", *notes])


def _interval(row: Any, columns: list[str], spec: str) -> str:
    value, low, high = (format(getattr(row, column), spec) for column in columns)
    return "" if pd.isna(getattr(row, columns[0])) else f"{value} ({low} to {high})"
