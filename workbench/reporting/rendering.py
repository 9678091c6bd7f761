"""Execute the sweep notebook on stored records, and save it as one HTML file that needs no network."""

import os
import tempfile
from pathlib import Path
from typing import Any

import nbformat
from jupyter_client.kernelspec import KernelSpecManager
from jupyter_client.manager import AsyncKernelManager
from nbclient import NotebookClient
from nbconvert import HTMLExporter
from nbconvert.preprocessors import TagRemovePreprocessor
from papermill.iorw import load_notebook_node
from papermill.parameterize import parameterize_notebook

from workbench.analysis.frame import load
from workbench.schema.options import ReportOptions
from workbench.sweeps.folder import ResultsFolder
from workbench.system.storage import NOTEBOOKS, home_expanded, write_text
from workbench.system.validation import validated


class _ThisPython(AsyncKernelManager):
    """Ignores installed kernels: the user's `python3` may belong to an environment without the workbench."""

    def __init__(self, **arguments: Any) -> None:
        super().__init__(**arguments, kernel_spec_manager=KernelSpecManager(kernel_dirs=[]))


def report(*folders: str | Path, out: str | Path | None = None, **options: Any) -> Path:
    """Render the records of one or more folders, measuring nothing, and return the path of report.html.

    The options are the limits of `recommend`, and `photos`. Those not given are as in the first folder's sweep.
    """
    paths = [home_expanded(folder).resolve() for folder in folders]
    load(paths)  # so that a bad folder gives its own message, and not a notebook's traceback
    stored = ResultsFolder(paths[0]).options().model_dump()
    chosen = validated(ReportOptions, stored | options)
    target = home_expanded(out) if out else home_expanded(folders[0]) if len(paths) == 1 else Path("results/merged")
    target.mkdir(parents=True, exist_ok=True)
    # Relative, so that a shared notebook does not show where it was made.
    results = [os.path.relpath(path, target.resolve()) for path in paths]
    notebook = _execute({"results": results, "out": ".", **chosen.model_dump()}, target)
    write_text(target / "report.ipynb", nbformat.writes(notebook))
    write_text(target / "report.html", _as_html(notebook))
    return target / "report.html"


def _execute(parameters: dict[str, Any], folder: Path) -> Any:
    notebook = parameterize_notebook(load_notebook_node(str(NOTEBOOKS / "sweep.ipynb")), parameters)
    client = NotebookClient(notebook, kernel_manager_class=_ThisPython, record_timing=False, timeout=None)
    with tempfile.TemporaryFile() as kernel_log:
        client.execute(cwd=folder, stderr=kernel_log)
    for cell in notebook.cells:  # warnings name the files of this machine
        if "outputs" in cell:
            cell.outputs = [output for output in cell.outputs if output.output_type != "stream"]
    return notebook


def _as_html(notebook: Any) -> str:
    template = Path(__file__).with_name("page.html.j2")
    exporter = HTMLExporter(template_name="base", template_file=str(template), exclude_anchor_links=True)
    exporter.register_preprocessor(TagRemovePreprocessor(remove_cell_tags={"notebook-only"}), enabled=True)
    return exporter.from_notebook_node(notebook)[0]
