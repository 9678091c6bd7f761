"""Tables for a paper."""

import re
from typing import Any

from pandas.io.formats.style import Styler

SPELLINGS = {each: f"\\{each}" for each in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",  # after a line's end, these two would be read as its options
    "*": "{*}",
    "–": "--",
    "≈": r"$\approx$",
    "⚠": r"$\dagger$",
}


class TextTable(Styler):
    """Cells of text that are styled and escaped for HTML, and that also give LaTeX which needs no package."""

    def to_latex(self, *arguments: Any, **options: Any) -> Any:
        shown = [position for position in range(self.data.shape[1]) if position not in self.hidden_columns]
        plain = self.data.iloc[:, shown].style.hide().format(_latex).format_index(_latex, axis="columns")
        if self.caption:
            plain.set_caption(_latex(self.caption))
        return plain.to_latex(*arguments, **{"multicol_align": "c"} | options)


def _latex(text: Any) -> str:
    """A cell's further lines go in brackets."""
    return re.sub(r"\n(.+)", r" (\1)", str(text)).translate(str.maketrans(SPELLINGS))
