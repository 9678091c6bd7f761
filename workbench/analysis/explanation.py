"""Where a row's time goes, beside ONNX Runtime's on the same model."""

import html
from dataclasses import dataclass
from typing import Any

import pandas as pd

from workbench.analysis.comparison import TOO_CLOSE, contrast, pairs_along
from workbench.analysis.operators import group_shares, operator_table
from workbench.analysis.wording import figure, listing
from workbench.artifact import locate
from workbench.errors import InputError
from workbench.frame import as_row, folder_of, load, record_of
from workbench.records import Record
from workbench.runtimes.protocol import OUTSIDE

BASELINE = "onnxruntime"
CONVOLUTIONAL = 0.25  # of the time; XNNPACK runs 1×1 convolutions as matmul
MASK_GUARD = {"where", "eq", "logical_not", "any"}  # how torch spells that guard out


@dataclass(frozen=True)
class Explanation:
    summary: str
    operators: pd.DataFrame  # milliseconds as profiled
    providers: pd.DataFrame
    groups: pd.DataFrame  # a column for each runtime: its measured latency, divided as its profile is
    baseline_operators: pd.DataFrame | None
    partitions: int | None
    arena_bytes: int | None

    def plot(self, ax: Any = None) -> Any:
        from workbench.reporting.detail_plots import plot_groups

        return plot_groups(self.groups, ax)

    def __repr__(self) -> str:
        return "\n\n".join([self.summary, self.groups.round(1).to_string(), self.providers.round(2).to_string()])

    def _repr_html_(self) -> str:
        tables = [self.groups.round(1), self.providers.round(2), self.operators.head(12).round(2)]
        body = "".join(table.to_html() for table in tables)
        return f'<div class="tex2jax_ignore mathjax_ignore"><p>{html.escape(self.summary)}</p>{body}</div>'


def explain(row: Any) -> Explanation:
    """Time by operator, provider and group. A row whose sweep did not profile it is profiled now."""
    if (row := as_row(row)).status != "ok":
        raise InputError(f"{row.model} on {row.runtime} is {row.status}, so it has no profile: {row.cause}")
    record = _profiled(row)
    if not record.profile or not record.artifact:
        raise InputError(f"{row.runtime} does not report the time of its operators.")
    operators = operator_table(record)
    groups = {row.runtime: group_shares(record) * row.latency_ms}
    shares = group_shares(record)
    takes = f"{row.model} on {row.runtime} takes {figure(row.latency_ms)} ms"
    sentences = [f"{takes}, of which the largest part is {shares.idxmax()}, at {shares.max():.0%}."]
    delegates, arena = record.artifact.delegates, record.artifact.arena_bytes
    if delegates is not None:
        sentences.append(
            f"It has {len(delegates)} delegate partition{'s' * (len(delegates) != 1)}, spends {_outside(record):.0%} "
            f"of its time outside them, and plans an arena of {figure((arena or 0) / 1e6)} MB."
        )
    baseline_operators = None
    pairs = pairs_along(load(folder_of(row)), "runtime", BASELINE)
    if base := next((base for own, base in pairs if own.record == row.record), None):
        base_record = _profiled(base)
        baseline_operators = operator_table(base_record)
        groups[BASELINE] = group_shares(base_record) * base.latency_ms
        sentences.append(_gap_sentence([(row, base)], [(record, base_record)]))
    elif row.runtime != BASELINE:
        sentences.append(f"Add {BASELINE} to the sweep's runtimes to see its profile beside this one.")
    return Explanation(
        summary=" ".join(sentences),
        operators=operators,
        providers=operators.groupby("provider")[["calls", "ms", "share"]].sum(),
        groups=pd.DataFrame(groups).rename_axis(columns="ms"),
        baseline_operators=baseline_operators,
        partitions=None if delegates is None else len(delegates),
        arena_bytes=arena,
    )


def gap_sentences(runs: pd.DataFrame) -> list[str]:
    """One sentence for each ExecuTorch lowering in float: how it stands to ONNX Runtime, and why."""
    by_runtime: dict[str, list[tuple[Any, Any]]] = {}
    for row, base in pairs_along(runs[runs.precision != "int8"], "runtime", BASELINE):
        if row.runtime.startswith("executorch") and row.threads == runs.threads.max():
            by_runtime.setdefault(row.runtime, []).append((row, base))
    return [
        _gap_sentence(pairs, [(record_of(row), record_of(base)) for row, base in pairs])
        for pairs in by_runtime.values()
    ]


def _gap_sentence(pairs: list[tuple[Any, Any]], records: list[tuple[Record, Record]]) -> str:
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
    return f"{cause}, and {sum(_outside(own) for own, _ in records) / len(records):.0%} of its own is spent {OUTSIDE}."


def _chief(operators: pd.DataFrame) -> str:
    shares = operators.share.groupby(operators.operator.str.replace(r" \(.*|\..*", "", regex=True).to_numpy()).sum()
    chief = list(shares.nlargest(2).index)
    guard = set(chief) <= MASK_GUARD <= set(shares.index)
    return listing(chief) + ", from attention's guard against fully masked rows" * guard


def _outside(record: Record) -> float:
    operators = operator_table(record)
    return float(operators.share[operators.provider == OUTSIDE].sum())


def _profiled(row: Any) -> Record:
    record = record_of(row)
    if record.profile is not None or record.artifact is None:
        return record
    from workbench.measure.machines import ThisMachine, profile_alone
    from workbench.runner import STAGE_SECONDS, first_shot

    machine = ThisMachine()
    if machine.hosts[0] != record.host:
        raise InputError("This row was not profiled, and was timed on another host or with other versions.")
    try:
        arguments = ([locate(record.artifact)], record.runtime, record.threads, first_shot(), STAGE_SECONDS)
        return record.model_copy(update={"profile": machine.call(record.host, profile_alone, *arguments)})
    finally:
        machine.close()
