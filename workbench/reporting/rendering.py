"""`wb.report`: a verdict on stored records, and a notebook that shows it, as one HTML file that needs no network."""

import ast
import logging
from pathlib import Path
from typing import Any

import nbformat
from IPython.core.inputtransformer2 import TransformerManager
from papermill.iorw import load_notebook_node
from papermill.parameterize import parameterize_notebook

from workbench.analysis.class_thresholds import Target
from workbench.analysis.folder import NOTEBOOK, RECORDS, check_is_ours, options_of, write_output
from workbench.analysis.options import ReportOptions
from workbench.device.system.errors import InputError, stoppable
from workbench.device.system.storage import NOTEBOOKS, home_expanded
from workbench.device.system.validation import documented_by, validated
from workbench.device.system.worker import Worker, WorkerError
from workbench.reporting.sections import Report
from workbench.system.written import Written


@documented_by(ReportOptions)
@stoppable()
def report(
    *folders: str | Path, out: str | Path | None = None, notebook: str | Path | None = None, **options: Any
) -> Path:
    """Render the records of one or more folders, measuring nothing, and return the path of report.html.

    Options that are not given are as edited in `notebook`, or else the first folder's. None lifts one.
    The limits then hold for the folder that is written to.

    out: Where to write. The default is the folder itself or, for several, results/merged.
    notebook: One of your own, to render in place of the standard one. It finds the folders in `results`.
    """
    if not (paths := list(map(home_expanded, folders))):
        raise InputError("Give at least one results folder.")
    source = home_expanded(notebook) if notebook else None
    edited = _edited_options(source, options) if source else {}
    chosen = validated(ReportOptions, options_of(paths[0], **edited).overridden(options))
    target = home_expanded(out) if out else paths[0] if len(paths) == 1 else Path("results/merged")
    return write_report(Report(paths, chosen, target), source)


def write_report(report: Report, source: Path | None = None) -> Path:
    """The page, by the notebook `source` or the standard one, and the files beside it."""
    out, options = report.out, report.options
    check_is_ours(out)
    if any(out.glob(RECORDS)) and out.resolve() not in report.places:
        raise InputError(f"{out} holds other results, whose verdict this would replace. Give another `out`.")
    if Target.of(options) and not any(row.accuracy and row.accuracy.class_curves for row in report.rows):
        raise InputError("These records have no curves by class, which each class's threshold needs. Sweep with data.")
    out.mkdir(parents=True, exist_ok=True)
    cwd = source.parent if source else out  # A user's notebook runs in its own folder, as in Jupyter.
    source = source or NOTEBOOKS / "sweep.ipynb"
    # These are for whoever opens report.ipynb where it is saved. The kernel is told the real folders.
    parameters = options.limits_in_full | {"photos": options.photos, "results": ["."], "out": "."}
    logging.getLogger("papermill").setLevel(logging.ERROR)  # a notebook needs no parameter cell to be a report
    cells = parameterize_notebook(_read(source), parameters, kernel_name="python3", language="python")
    try:
        with Worker() as worker:  # nbclient would take Ctrl-C for itself, and end in a page of errors
            cells, page = worker.call(_rendered, cells, cwd.resolve(), report, out.resolve())
    except (InputError, WorkerError) as error:
        raise InputError(f"{source.name} stopped, so the report is as it was. {error}") from None
    report.save_verdict()
    write_output(out, NOTEBOOK, nbformat.writes(cells))
    write_output(out, "report.html", page)
    report.save_side_files()
    return Written.at(out / "report.html", "Report")


def _rendered(*arguments: Any) -> tuple[Any, str]:
    from workbench.reporting.execution import render  # here, so that only the child loads nbclient and nbconvert

    return render(*arguments)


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


def _edited_options(path: Path, given: dict[str, Any]) -> dict[str, Any]:
    """Those that are not `given`, and that the cell with the tag `parameters` sets to other than their default."""
    fields, values = ReportOptions.model_fields, dict[str, Any]()
    source = "\n".join(cell.source for cell in _read(path).cells if "parameters" in cell.metadata.tags)
    try:
        for node in ast.parse(TransformerManager().transform_cell(source)).body:
            if isinstance(node, ast.Assign | ast.AnnAssign) and node.value:
                names = set(map(ast.unparse, node.targets if isinstance(node, ast.Assign) else [node.target]))
                values |= {name: ast.literal_eval(node.value) for name in (names & fields.keys()) - given.keys()}
    except (SyntaxError, ValueError):
        raise InputError(
            f"The verdict is made before {path.name} runs, so the limits in its parameter cell must be plain numbers."
        ) from None
    return {name: value for name, value in values.items() if value != fields[name].default}
