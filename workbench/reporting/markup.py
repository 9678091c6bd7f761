"""The pieces of HTML that sections are made of. All text is escaped here."""

import base64
import html
from typing import Any

import matplotlib.pyplot as plt
import pandas as pd

from workbench.analysis.wording import row_label
from workbench.reporting import tables
from workbench.reporting.style import image_bytes


def tag(name: str, text: str, kind: str = "") -> str:
    return f'<{name} class="{kind}">{html.escape(text)}</{name}>' if text else ""


def figure_html(figure: Any, caption: str, kind: str = "png") -> str:
    content = base64.b64encode(image_bytes(figure, kind)).decode()
    plt.close(figure)
    image = f'<img alt="{html.escape(caption)}" width="850" src="data:image/{kind};base64,{content}">'
    return f"<figure>{image}{tag('figcaption', caption)}</figure>"


def table_html(styler: Any) -> str:
    return f'<div class="table">{styler.to_html()}</div>'


def labelled_table(cells: pd.DataFrame, runs: pd.DataFrame) -> str:
    labels = pd.Series([row_label(row, runs) for row in runs.itertuples()], runs.index, name="Row")
    return table_html(tables.styled(pd.concat([labels, cells], axis=1).reset_index(drop=True)))
