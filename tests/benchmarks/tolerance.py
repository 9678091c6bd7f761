"""How often the rule picks the faster of two rows, over 200 random halves of their photos.

python -m tests.benchmarks.tolerance RESULTS

It takes each row of a results folder against each slower fp32 row on ONNX Runtime, with the halves that the records
store. `before` is a tolerance of 0.1, and `after` the default.
"""

import sys

import pandas as pd

import workbench as wb
from workbench.analysis.frame import rows_of
from workbench.analysis.options import Limits
from workbench.analysis.rule import Contest
from workbench.analysis.wording import row_label

HALVES = 200


def share_picked(pair, tolerance):
    """Of the second row."""
    rows = rows_of(pair)
    contest, picked = Contest(rows, Limits(ap_tolerance=tolerance)), 0
    for half in range(HALVES):
        metrics = [{"metrics": {"ap": row.accuracy.resamples.values[half]}} for row in rows]
        halved = [
            row.having(accuracy=row.accuracy.model_copy(update=own)) for row, own in zip(rows, metrics, strict=True)
        ]
        picked += contest.pick(halved) is halved[1]
    return picked / HALVES


def main(folder):
    runs, lines = wb.load(folder).query("status == 'ok'"), []
    for base in runs.query("runtime == 'onnxruntime' and precision == 'fp32'").itertuples():
        for row in runs[runs.latency_ms < 0.8 * base.latency_ms].itertuples():
            own_int8 = row.model == base.model and row.precision == "int8"
            if own_int8 or (row.runtime == base.runtime and row.precision == "fp32"):
                pair = runs.loc[[base.Index, row.Index]]
                shares = {"before": share_picked(pair, 0.1), "after": share_picked(pair, None)}
                lines.append(
                    {"row": row_label(row, list(runs.itertuples())), "against": base.model, "loses": base.ap - row.ap}
                    | shares
                )
    print(pd.DataFrame(lines).round(3).to_markdown(index=False))


if __name__ == "__main__":
    main(sys.argv[1])
