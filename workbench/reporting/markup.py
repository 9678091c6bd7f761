"""The parts of a section. Plain text becomes a paragraph, and only what is `Markup` stays unescaped."""

import base64
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import pandas as pd
from markupsafe import Markup
from matplotlib.figure import Figure

from workbench.reporting import tables
from workbench.reporting.style import PHONE_WIDTH, WIDTH, image_bytes, new_figure

Parts = Iterator[str]
FIGURE = Markup(
    '<figure><picture><source media="screen and (max-width: 640px)" srcset="{narrow}" width="440">'
    '<img class="{kind}" alt="{caption}" width="850" src="{wide}"></picture><figcaption>{caption}</figcaption></figure>'
)


def tag(name: str, text: str, kind: str = "") -> Markup:
    return Markup('<{0} class="{1}">{2}</{0}>\n').format(name, kind, text) if text else Markup()


note = functools.partial(tag, "p", kind="note")
problem = functools.partial(tag, "p", kind="problem")
command = functools.partial(tag, "pre", kind="command")


def html_of(parts: Iterable[str]) -> Markup:
    return Markup().join(part if isinstance(part, Markup) else tag("p", part) for part in parts)


def plot_html(plot: Callable[..., Any], *arguments: Any, caption: str) -> Markup:
    """`plot` gets the arguments, and then the Axes."""

    def figure_at(width: float) -> Figure:
        figure = new_figure(width)
        plot(*arguments, figure.subplots())
        return figure

    return figure_html(figure_at, caption, "png")


def figure_html(figure_at: Callable[[float], Figure], caption: str, kind: str) -> Markup:
    """Drawn twice, because a figure that is only shrunk to a phone's width cannot be read."""
    images = (image_bytes(figure_at(width), kind) for width in (WIDTH, PHONE_WIDTH))
    wide, narrow = (f"data:image/{kind};base64,{base64.b64encode(image).decode()}" for image in images)
    return FIGURE.format(wide=wide, narrow=narrow, kind=kind, caption=caption)


def table_html(lines: list[dict[str, str]], caption: str = "") -> Markup:
    """A name and at most six short cells to a line, which is what fits a phone. Nothing, without any line."""
    if not lines:
        return Markup()
    return Markup(f'<div class="table">{tables.styled(pd.DataFrame(lines).fillna("")).to_html()}</div>') + note(caption)
