"""How do the hosts compare?"""

import pandas as pd

from workbench.analysis.comparison import contrast
from workbench.analysis.options import ReportOptions
from workbench.analysis.wording import counted, rounded, row_label, span
from workbench.device.schema.row import VARIANT
from workbench.reporting.markup import Parts, table_html, tag


def between_hosts(runs: pd.DataFrame, options: ReportOptions) -> Parts:
    """Each further host against the first, at the same thread count or, failing that, at the most of each."""
    runs = runs[(runs.status == "ok") & ~runs.stale.astype(bool)]
    if runs.host.nunique() < 2:
        return
    first, *others = runs.host.unique()
    column = "end_to_end_ms" if options.end_to_end else "latency_ms"
    for host in others:
        lines, ratios = [], []
        for _, twins in runs.groupby(VARIANT, sort=False):
            bases = list(twins[twins.host == first].itertuples())
            for row in twins[twins.host == host].itertuples() if bases else []:
                base = max(bases, key=lambda base: (base.threads == row.threads, base.threads))
                ratios.append((against := contrast(row, base, options.end_to_end)).latency_ratio)
                times = [f"{rounded(getattr(each, column))}\n{counted(each.threads, 'thread')}" for each in (base, row)]
                ratio = f"{against.latency_ratio:.2f}\n{against.ratio_low:.2f}–{against.ratio_high:.2f}"
                lines.append([row_label(row, runs[runs.host == host]), *times, ratio])
        if lines:
            yield tag("p", f"{host} takes {span(ratios)} times as long as {first}.")
            cells = pd.DataFrame(lines, columns=["Row", f"{first}, ms", f"{host}, ms", "Ratio"])
            yield table_html(
                cells, "Ranges are 95% intervals. Hosts cannot take turns, so these ratios are not paired."
            )
