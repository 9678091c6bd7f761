"""Operators in groups that mean the same on every runtime."""

import re

import pandas as pd

from workbench.device.schema.row import Row

# The first pattern that matches an operator's name decides.
GROUPS = {
    "attention": r"softmax|attention|sdpa|batch matrix|bmm|\(batched\)|grid_?sampl",
    "normalisation": r"norm|^mvn",
    "copies": r"transpose|permute|reshape|reorder|copy|clone|concat|^cat\b|slice|split|view|expand|squeeze|gather"
    r"|index|pad\b|tile|repeat|flatten|concatenate|select",
    "convolution": r"conv(?!ert)|pool",
    "matmul": r"fully ?connected|matmul|gemm|linear(?<!quantizelinear)$|linear\.|addmm|^mm\b",
    "elementwise and other": "",
}
# For readers who do not know a runtime's insides.
PLAIN = {
    "copies": "moving data",
    "convolution": "convolutions",
    "matmul": "matrix products",
    "elementwise and other": "small operations",
    "convolution and matmul": "convolutions and matrix products",
    "normalisation and elementwise work": "normalisation and small operations",
}


def group_of(operator: str) -> str:
    return next(group for group, pattern in GROUPS.items() if re.search(pattern, operator.lower()))


def operator_table(record: Row) -> pd.DataFrame:
    """The profile, slowest operator first, with each one's group and its share of the total."""
    operators = pd.DataFrame(
        [dict(entry) for entry in record.profile or []], columns=["operator", "provider", "calls", "ms"]
    )
    operators.insert(1, "group", operators.operator.map(group_of))
    operators["share"] = operators.ms / operators.ms.sum()
    return operators.sort_values("ms", ascending=False, ignore_index=True)


def group_shares(record: Row) -> pd.Series:
    return operator_table(record).groupby("group").share.sum().reindex(list(GROUPS), fill_value=0)
