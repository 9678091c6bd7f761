"""The pieces of HTML that sections are made of. All text is escaped here."""

import base64
import html
from collections.abc import Callable, Iterator
from typing import Any

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from workbench.analysis.wording import row_label
from workbench.reporting import tables
from workbench.reporting.style import PHONE_WIDTH, WIDTH, PageFigure, image_bytes

Parts = Iterator[str]  # of HTML


def tag(name: str, text: str, kind: str = "") -> str:
    return f'<{name} class="{kind}">{html.escape(text)}</{name}>\n' if text else ""


def plot_html(draw: Callable[[Axes], Any], caption: str) -> str:
    def figure_at(width: float) -> Figure:
        draw((figure := PageFigure((width, 4), layout="constrained")).subplots())
        return figure

    return figure_html(figure_at, caption, "png")


def figure_html(figure_at: Callable[[float], Figure], caption: str, kind: str) -> str:
    """Drawn twice, because a figure that is only shrunk to a phone's width cannot be read."""
    wide, narrow = (
        f"data:image/{kind};base64,{base64.b64encode(image_bytes(figure_at(width), kind, dpi)).decode()}"
        for width, dpi in ((WIDTH, 170), (PHONE_WIDTH, 220))
    )
    source = f'<source media="screen and (max-width: 640px)" srcset="{narrow}" width="440">'
    image = f'<img class="{kind}" alt="{html.escape(caption)}" width="850" src="{wide}">'
    return f"<figure><picture>{source}{image}</picture>{tag('figcaption', caption)}</figure>"


def table_html(cells: pd.DataFrame, caption: str = "") -> str:
    """A name and at most six short cells to a line, which is what fits a phone."""
    return (
        f'<div class="table">{tables.styled(cells.reset_index(drop=True)).to_html()}</div>{tag("p", caption, "note")}'
    )


def labelled(cells: pd.DataFrame, runs: pd.DataFrame) -> pd.DataFrame:
    """The cells, which share the index of `runs`, after each row's name."""
    labels = pd.Series({row.Index: row_label(row, runs) for row in runs.itertuples()}, name="Row")
    return pd.concat([labels[cells.index], cells], axis=1)
