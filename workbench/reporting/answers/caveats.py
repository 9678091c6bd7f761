"""What else should I know? Each thing once, with the rows that it concerns."""

from collections import defaultdict
from typing import Any

import pandas as pd

from workbench.analysis.breakdown import lacking_classes
from workbench.analysis.frame import notices_of, record_of
from workbench.analysis.wording import counted, listing, row_label, span
from workbench.device.schema.notice import Kind
from workbench.reporting.commands import shareable
from workbench.reporting.markup import Parts, tag


def caveats(runs: pd.DataFrame) -> Parts:
    if lost := runs.attrs.get("damaged_records"):
        yield tag(
            "p", f"{counted(lost, 'damaged record')} could not be read, and the report lacks those rows.", "problem"
        )
    affected, costs = defaultdict(list), defaultdict(list)
    lacks = {row.record: lacking_classes(own) for row in runs.itertuples() if (own := record_of(row).accuracy)}
    for lacking, cost in lacks.values():
        costs[tuple(lacking)].append(cost)
    for row in runs.itertuples():
        problems = _problems(row)
        if row.ap > 0 and (lacking := lacks[row.record][0]):  # said once, though its cost differs by row
            said = [notice.text for notice in notices_of(row, Kind.LACKING_CLASSES)]
            problems = [problem for problem in problems if problem not in said]
            problems.append(
                f"The model lacks classes of the data, which costs {span(costs[tuple(lacking)], '.1f')} AP: "
                f"{listing(lacking, 100)}. If it has other names for them, give class_map."
            )
        for problem in dict.fromkeys(problems):
            affected[shareable(problem)].append(row_label(row, runs))
    measured = runs[runs.status == "ok"]
    everyone = [row_label(row, runs) for row in measured.itertuples()]
    for problem, rows in affected.items():
        whom = "All measured rows" if rows == everyone and len(rows) > 1 else listing(rows, 6)
        yield f'<p class="problem">{tag("span", problem)}<br>{tag("span", whom, "note")}</p>'
    sessions = {(row.host, timing.session) for row in measured.itertuples() if (timing := record_of(row).timing)}
    if len(sessions) > measured.host.nunique():
        yield tag("p", "The rows come from several runs, so not all were timed side by side.", "problem")


def _problems(row: Any) -> list[str]:
    problems = row.warnings.splitlines()
    if row.status != "ok":
        return [
            *problems,
            f"Failed at the {row.stage} stage: {row.cause}" if row.status == "failed" else f"Unavailable: {row.cause}",
        ]
    if accuracy := record_of(row).accuracy:
        if ignored := accuracy.unmatched_model_classes:
            problems.append(f"Classes of the model that the data lacks are ignored: {listing(ignored, 100)}.")
        problems += accuracy.notes
    return problems
