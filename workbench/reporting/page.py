"""A report's notebook, as plain JSON, and its page. The standard one needs no kernel, and none of Jupyter's imports."""

import base64
import json
import re
import warnings
from collections.abc import Callable
from typing import Any

import jinja2
import mistune

from workbench.device.system.storage import NOTEBOOKS
from workbench.reporting.sections import Report

NOTEBOOK_ONLY = "notebook-only"  # the tag of cells that a report neither runs nor shows
INJECTED = "injected-parameters"  # Papermill's tag, so that it replaces this cell with its own
REPORT = "_report"  # the variable in which a notebook finds the report that it is to show
FORMS = ["text/html", "text/markdown", "image/svg+xml", "text/latex", "image/png", "image/jpeg", "text/plain"]

Cell = dict[str, Any]


def has_tag(cell: Cell, tag: str) -> bool:
    return tag in cell["metadata"].get("tags", [])


def with_parameters(cells: list[Cell], report: Report) -> list[Cell]:
    """For whoever opens report.ipynb where it is saved: its limits, below the parameter cell or else at the top."""
    values = report.options.limits_in_full | {"photos": report.options.photos, "results": ["."], "out": "."}
    source = "".join(f"{name} = {value!r}\n" for name, value in values.items())
    injected = {"cell_type": "code", "id": INJECTED, "metadata": {"tags": [INJECTED]}, "source": source}
    cells = [cell for cell in cells if not has_tag(cell, INJECTED)]
    place = next((number for number, cell in enumerate(cells, 1) if has_tag(cell, "parameters")), 0)
    return [*cells[:place], injected | {"outputs": [], "execution_count": None}, *cells[place:]]


def standard_page(report: Report) -> tuple[dict[str, Any], str]:
    """sweep.ipynb, executed in this process, and its HTML. Its cells show nothing but the report's sections."""
    notebook = json.loads((NOTEBOOKS / "sweep.ipynb").read_bytes())
    cells = [cell | {"source": "".join(cell["source"])} for cell in notebook["cells"]]
    cells = with_parameters(cells, report)
    code = [cell for cell in cells if cell["cell_type"] == "code" and not has_tag(cell, NOTEBOOK_ONLY)]
    variables: dict[str, Any] = {REPORT: report}
    for count, cell in enumerate(code, 1):
        report.collected = []
        with warnings.catch_warnings(action="ignore"):  # Loading the rows has given its warnings once already.
            exec(cell["source"], variables)
        if has_tag(cell, INJECTED):
            variables["results"] = list(report.places)
        outputs = [_as_output(section) for section in report.collected]
        cell.update(outputs=outputs, execution_count=count)
    return notebook | {"cells": cells}, page_of(cells, lambda text, _: str(mistune.html(text)))


def _as_output(html: str) -> dict[str, Any]:
    return {"output_type": "display_data", "metadata": {}, "data": {"text/html": html}}


def page_of(cells: list[Cell], markdown: Callable[[str, Cell], str]) -> str:
    """`markdown` turns a text of a cell into HTML."""
    templates = jinja2.Environment(loader=jinja2.PackageLoader(__package__, "."), trim_blocks=True, lstrip_blocks=True)
    templates.filters["without_colours"] = lambda text: re.sub(r"\x1b\[.*?[@-~]", "", text)
    templates.filters["base64"] = lambda text: base64.b64encode(text.encode()).decode()
    shown = [cell for cell in cells if not has_tag(cell, NOTEBOOK_ONLY)]
    return templates.get_template("page.html.j2").render(cells=shown, markdown=markdown, forms=FORMS)
