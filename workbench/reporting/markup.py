"""The pieces of HTML that sections are made of. All text is escaped here."""

import base64
import html
from collections.abc import Callable, Iterator
from typing import Any

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from workbench.reporting import tables
from workbench.reporting.style import PHONE_WIDTH, WIDTH, image_bytes, new_figure

Parts = Iterator[str]  # of HTML


def tag(name: str, text: str, kind: str = "") -> str:
    return f'<{name} class="{kind}">{html.escape(text)}</{name}>\n' if text else ""


def plot_html(draw: Callable[[Axes], Any], caption: str) -> str:
    def figure_at(width: float) -> Figure:
        draw((figure := new_figure(width)).subplots())
        return figure

    return figure_html(figure_at, caption, "png")


def figure_html(figure_at: Callable[[float], Figure], caption: str, kind: str) -> str:
    """Drawn twice, because a figure that is only shrunk to a phone's width cannot be read."""
    wide, narrow = (
        f"data:image/{kind};base64,{base64.b64encode(image_bytes(figure_at(width), kind)).decode()}"
        for width in (WIDTH, PHONE_WIDTH)
    )
    source = f'<source media="screen and (max-width: 640px)" srcset="{narrow}" width="440">'
    image = f'<img class="{kind}" alt="{html.escape(caption)}" width="850" src="{wide}">'
    return f"<figure><picture>{source}{image}</picture>{tag('figcaption', caption)}</figure>"


def table_html(lines: list[dict[str, str]], caption: str = "") -> str:
    """A name and at most six short cells to a line, which is what fits a phone. Nothing, without any line."""
    if not lines:
        return ""
    return (
        f'<div class="table">{tables.styled(pd.DataFrame(lines).fillna("")).to_html()}</div>{tag("p", caption, "note")}'
    )
