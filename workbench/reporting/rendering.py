"""`wb.report`: a notebook, given stored records and limits, as one HTML file that needs no network."""

import logging
import os
from pathlib import Path
from typing import Any

import nbformat
from papermill.iorw import load_notebook_node
from papermill.parameterize import parameterize_notebook

from workbench.analysis import stored_verdict
from workbench.analysis.class_thresholds import Target
from workbench.analysis.frame import load, record_of
from workbench.analysis.options import ReportOptions, stored_options
from workbench.device.system.errors import InputError, stoppable
from workbench.device.system.progress import say
from workbench.device.system.storage import NOTEBOOKS, file_sha256, home_expanded, key_of, write_text
from workbench.device.system.validation import documented_by, validated
from workbench.device.system.worker import Worker, WorkerError
from workbench.reporting.parameter_cells import assignments
from workbench.system.written import Written

RELEASED_DEFAULT = "ap_tolerance = 0.1  # AP points to give up for a faster row\n"  # an unedited line, in older copies
UNEDITED = "workbench_sources"  # in a notebook's metadata, the digest of its cells as a report wrote them


@documented_by(ReportOptions)
@stoppable()
def report(
    *folders: str | Path, out: str | Path | None = None, notebook: str | Path | None = None, **options: Any
) -> Path:
    """Render the records of one or more folders, measuring nothing, and return the path of report.html.

    Options that are not given are as edited in `notebook`, or else as in the first folder's sweep.

    out: Where to write. The default is the folder itself or, for several, results/merged.
    notebook: One of your own, to render in place of the standard one. It finds the folders in `results`.
    """
    paths = [home_expanded(folder).resolve() for folder in folders]
    runs = load(paths)  # so that a bad folder gives its own message, and not a notebook's traceback
    source = home_expanded(notebook) if notebook else NOTEBOOKS / "sweep.ipynb"
    cells = _read(source)
    chosen = validated(ReportOptions, stored_options(paths[0]).overridden(options))
    if Target.of(chosen) and not any(
        (accuracy := record_of(row).accuracy) and accuracy.class_curves for row in runs.itertuples()
    ):
        raise InputError(
            "These records have no curves by class, which thresholds for each need. Sweep again, with data."
        )
    target = home_expanded(out) if out else home_expanded(folders[0]) if len(paths) == 1 else Path("results/merged")
    target.mkdir(parents=True, exist_ok=True)
    # A user's notebook runs in its own folder, as in Jupyter. Relative paths do not show where that is.
    cwd = (source.parent if notebook else target).resolve()
    values, edited = ReportOptions.model_validate({}).model_dump() | chosen.given, _edited(cells)
    parameters = {name: value for name, value in values.items() if name in options or name not in edited}
    parameters |= {
        "results": [os.path.relpath(path, cwd) for path in paths],
        "out": os.path.relpath(target.resolve(), cwd),
    }
    logging.getLogger("papermill").setLevel(logging.ERROR)  # a notebook needs no parameter cell to be a report
    cells = parameterize_notebook(cells, parameters, kernel_name="python3", language="python")
    try:
        with Worker() as worker:  # nbclient would take Ctrl-C for itself, and end in a page of errors
            cells, page, verdict = worker.call(_rendered, cells, cwd, paths, target.resolve() / "report.html")
    except (InputError, WorkerError) as error:
        raise InputError(f"{source.name} stopped, so the report is as it was. {error}") from None
    _save_notebook(cells, target / "report.ipynb", source)
    write_text(target / "report.html", page)
    write_text(target / stored_verdict.FILE, verdict)
    return Written.at(target / "report.html", "Report")


def _rendered(*arguments: Any) -> tuple[Any, str, str]:
    from workbench.reporting.execution import render  # here, so that only the child loads nbclient and nbconvert

    return render(*arguments)


def _save_notebook(notebook: Any, path: Path, source: Path) -> None:
    """What a user wrote into the last report's notebook is moved aside, and never overwritten."""
    notebook.metadata.pop(UNEDITED, None)
    if not (path.exists() and path.samefile(source)):
        notebook.metadata[UNEDITED] = _digest(notebook)
        if path.exists() and not _is_unedited(path):
            kept = path.replace(path.with_stem(f"report-{file_sha256(path)[:8]}"))
            say(f"{path} may hold your edits, so it is kept as {kept.name}.")
    write_text(path, nbformat.writes(notebook))


def _is_unedited(path: Path) -> bool:
    try:
        notebook = _read(path)
    except InputError:
        return False
    return notebook.metadata.get(UNEDITED) == _digest(notebook)


def _digest(notebook: Any) -> str:
    return key_of([cell.source for cell in notebook.cells])


def _read(path: Path) -> Any:
    if not path.is_file():
        raise InputError(f"There is no notebook {path}.")
    try:
        notebook = load_notebook_node(str(path.absolute()))
    except Exception:  # nbformat and Papermill take the form for granted, and fail wherever it differs
        raise InputError(f"{path} is not a Jupyter notebook, or is damaged.") from None
    notebook.metadata.pop("widgets", None)
    for number, cell in enumerate(notebook.cells, start=1):
        if not (isinstance(cell.get("source"), str) and cell.get("cell_type") in ("code", "markdown", "raw")):
            raise InputError(f"{path} is damaged: its cell {number} has no `source`, or no known `cell_type`.")
        if cell.cell_type == "code":
            cell.update(outputs=[], execution_count=None)
    return notebook


def _edited(notebook: Any) -> set[str]:
    """The options to which the parameter cell gives a value other than the default."""
    edited = set()
    for cell in (cell for cell in notebook.cells if "parameters" in cell.metadata.tags):
        for name, value in assignments(cell.source.replace(RELEASED_DEFAULT, "")).items():
            if name in ReportOptions.model_fields and value != repr(ReportOptions.model_fields[name].default):
                edited.add(name)
    return edited
