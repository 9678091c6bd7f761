"""Why one runtime is slower than another, from their profiles."""

from typing import Any

import pandas as pd

from workbench.analysis.comparison import TOO_CLOSE, contrast, pairs_along
from workbench.analysis.frame import record_of
from workbench.analysis.operators import group_shares, operator_table
from workbench.analysis.wording import listing
from workbench.runtimes.protocol import OUTSIDE
from workbench.schema.precision import FULL
from workbench.schema.record import Record

BASELINE = "onnxruntime"
CONVOLUTIONAL = 0.25  # of the time; XNNPACK runs 1×1 convolutions as matmul
MASK_GUARD = {"where", "eq", "logical_not", "any"}  # how torch spells that guard out


def gap_sentences(runs: pd.DataFrame) -> list[str]:
    """One sentence for each ExecuTorch lowering in float: how it stands to ONNX Runtime, and why."""
    by_runtime: dict[str, list[tuple[Any, Any]]] = {}
    for row, base in pairs_along(runs[runs.precision == FULL], "runtime", BASELINE):
        if row.runtime.startswith("executorch") and row.threads == runs.threads.max():
            by_runtime.setdefault(row.runtime, []).append((row, base))
    return [
        gap_sentence(pairs, [(record_of(row), record_of(base)) for row, base in pairs]) for pairs in by_runtime.values()
    ]


def gap_sentence(pairs: list[tuple[Any, Any]], records: list[tuple[Record, Record]]) -> str:
    contrasts = pd.DataFrame([contrast(row, base) for row, base in pairs])
    span = " to ".join(dict.fromkeys(f"{ratio:.2f}" for ratio in contrasts.latency_ratio.agg(["min", "max"])))
    opening = f"{pairs[0][0].runtime} takes {span} times as long as {BASELINE}"
    if (contrasts.latency_verdict == TOO_CLOSE).all():
        return f"{opening}, which is too close to call."
    if not all(own.profile and base.profile for own, base in records):
        return f"{opening}."
    # In units of the baseline's latency, so that every model weighs the same.
    excess: pd.Series = sum(
        group_shares(own) * ratio - group_shares(base)
        for (own, base), ratio in zip(records, contrasts.latency_ratio, strict=True)
    ) / len(records)
    # Where one kind of work shows up as another, only their sum can be compared.
    merged: dict[str, str] = {}
    if max(group_shares(base)["convolution"] for _, base in records) > CONVOLUTIONAL:
        merged |= dict.fromkeys(["convolution", "matmul"], "convolution and matmul")
    if any(
        own.artifact and own.artifact.manifest.export.get("passes", {}).get("expand_layer_norm") for own, _ in records
    ):
        merged |= dict.fromkeys(["normalisation", "elementwise and other"], "normalisation and elementwise work")
    excess = excess.rename(merged).groupby(level=0).sum()
    if slower := excess.sum() > 0:
        operators = pd.concat(operator_table(own) for own, _ in records)
        chief = _chief(operators[operators.group.replace(merged) == excess.idxmax()])
        effect = f"loses most in {excess.idxmax()} (chiefly {chief}), which adds"
    else:
        effect = f"gains most in {excess.idxmin()}, which saves"
    cause = f"{opening}: it {effect} {excess.max() if slower else -excess.min():.0%} of {BASELINE}'s time"
    if not pairs[0][0].runtime.startswith("executorch"):
        return f"{cause}."
    outside = sum(share_outside(own) for own, _ in records) / len(records)
    return f"{cause}, and {outside:.0%} of its own is spent {OUTSIDE}."


def _chief(operators: pd.DataFrame) -> str:
    shares = operators.share.groupby(operators.operator.str.replace(r" \(.*|\..*", "", regex=True).to_numpy()).sum()
    chief = list(shares.nlargest(2).index)
    guard = set(chief) <= MASK_GUARD <= set(shares.index)
    return listing(chief) + ", from attention's guard against fully masked rows" * guard


def share_outside(record: Record) -> float:
    operators = operator_table(record)
    return float(operators.share[operators.provider == OUTSIDE].sum())
