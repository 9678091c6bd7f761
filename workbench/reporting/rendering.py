"""Execute a notebook on stored records, and save it as one HTML file that needs no network."""

import ast
import contextlib
import copy
import os
import re
import tempfile
from pathlib import Path
from typing import Any

import nbformat
from IPython.core.inputtransformer2 import TransformerManager
from jupyter_client.kernelspec import KernelSpecManager
from jupyter_client.manager import AsyncKernelManager
from nbclient import NotebookClient
from nbclient.exceptions import CellExecutionError, DeadKernelError
from nbconvert import HTMLExporter
from nbconvert.preprocessors import TagRemovePreprocessor
from papermill.iorw import load_notebook_node
from papermill.parameterize import parameterize_notebook

import workbench
from workbench.analysis.frame import load
from workbench.reporting.commands import STARTED_IN
from workbench.schema.options import ReportOptions
from workbench.schema.results_folder import ResultsFolder
from workbench.system.errors import InputError
from workbench.system.progress import say
from workbench.system.storage import NOTEBOOKS, file_sha256, home_expanded, key_of, write_text
from workbench.system.validation import documented_by, validated

NOTEBOOK_ONLY = "notebook-only"  # the tag of cells that a report neither runs nor shows
UNEDITED = "workbench_sources"  # in a notebook's metadata, the digest of its cells as a report wrote them
INLINE_PLOTS = "module://matplotlib_inline.backend_inline"
BARE_OBJECT = re.compile(r"\[?<[^\n]*>\]?")  # such as the <Axes: ...> after a plot
WIDGET = "application/vnd.jupyter.widget-view+json"


class _ThisPython(AsyncKernelManager):
    """Ignores installed kernels: the user's `python3` may belong to an environment without the workbench."""

    def __init__(self, **arguments: Any) -> None:
        super().__init__(**arguments, kernel_spec_manager=KernelSpecManager(kernel_dirs=[]))


@documented_by(ReportOptions)
def report(
    *folders: str | Path, out: str | Path | None = None, notebook: str | Path | None = None, **options: Any
) -> Path:
    """Render the records of one or more folders, measuring nothing, and return the path of report.html.

    Options that are not given are as edited in `notebook`, or else as in the first folder's sweep.

    out: Where to write. The default is the folder itself or, for several, results/merged.
    notebook: One of your own, to render in place of the standard one. It finds the folders in `results`.
    """
    paths = [home_expanded(folder).resolve() for folder in folders]
    load(paths)  # so that a bad folder gives its own message, and not a notebook's traceback
    source = home_expanded(notebook) if notebook else NOTEBOOKS / "sweep.ipynb"
    cells = _read(source)
    chosen = validated(ReportOptions, ResultsFolder(paths[0]).options().model_dump() | options)
    target = home_expanded(out) if out else home_expanded(folders[0]) if len(paths) == 1 else Path("results/merged")
    target.mkdir(parents=True, exist_ok=True)
    # A user's notebook runs in its own folder, as in Jupyter. Relative paths do not show where that is.
    cwd = (source.parent if notebook else target).resolve()
    parameters = chosen.model_dump(exclude=_edited(cells) - options.keys())
    parameters |= {
        "results": [os.path.relpath(path, cwd) for path in paths],
        "out": os.path.relpath(target.resolve(), cwd),
    }
    cells = parameterize_notebook(cells, parameters, kernel_name="python3", language="python")
    try:
        _execute(cells, cwd, paths, target.resolve() / "report.html")
    except (CellExecutionError, DeadKernelError) as error:
        if not notebook:
            raise
        raise InputError(f"{source.name} stopped, so the report is as it was. {_cause(cells, error)}") from None
    page = _as_html(cells, cwd)
    _save_notebook(cells, target / "report.ipynb", source)
    write_text(target / "report.html", page)
    return target / "report.html"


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


def measure_nothing(folders: list[str], page: str) -> None:
    """In the rendering kernel: the notebook's sweep gives the stored rows, and its own report is this one."""
    asked: set[str] = set()

    def stored_sweep(*models: Any, **settings: Any) -> Any:
        asked.add(repr((models, settings)))
        if len(asked) > 1:
            raise InputError("A report measures nothing, so it has rows for one sweep only. Read others with wb.load.")
        return load(folders)

    vars(workbench).update(sweep=stored_sweep, report=lambda *_, **__: Path(os.path.relpath(page)))


def _read(path: Path) -> Any:
    if not path.is_file():
        raise InputError(f"There is no notebook {path}.")
    try:
        notebook = load_notebook_node(str(path.absolute()))
    except (ValueError, AttributeError, TypeError, nbformat.ValidationError):
        raise InputError(f"{path} is not a Jupyter notebook, or is damaged.") from None
    notebook.metadata.pop("widgets", None)
    for cell in notebook.cells:
        if cell.cell_type == "code":
            cell.update(outputs=[], execution_count=None)
    return notebook


def _edited(notebook: Any) -> set[str]:
    """The options to which the parameter cell gives a value other than the default."""
    edited = set()
    for cell in (cell for cell in notebook.cells if "parameters" in cell.metadata.tags):
        for name, value in assignments(cell.source).items():
            if name in ReportOptions.model_fields and value != repr(ReportOptions.model_fields[name].default):
                edited.add(name)
    return edited


def assignments(source: str) -> dict[str, str]:
    """The names that a cell assigns at its top level, each with the code of its value."""
    found: dict[str, str] = {}
    with contextlib.suppress(SyntaxError):  # such a cell does not run either
        for node in ast.parse(TransformerManager().transform_cell(source)).body:
            if isinstance(node, ast.Assign | ast.AnnAssign) and node.value:
                targets = node.targets if isinstance(node, ast.Assign) else [node.target]
                found |= {target.id: ast.unparse(node.value) for target in targets if isinstance(target, ast.Name)}
    return found


def _execute(notebook: Any, cwd: Path, folders: list[Path], page: Path) -> None:
    call = f"measure_nothing({list(map(str, folders))!r}, {str(page)!r})"
    notebook.cells.insert(0, nbformat.v4.new_code_cell(f"from {__name__} import measure_nothing\n{call}"))
    client = NotebookClient(
        notebook,
        kernel_name="python3",
        kernel_manager_class=_ThisPython,
        skip_cells_with_tag=NOTEBOOK_ONLY,
        record_timing=False,
        store_widget_state=False,
        coalesce_streams=True,
        timeout=None,
    )
    environment = os.environ | {STARTED_IN: str(Path.cwd()), "MPLBACKEND": INLINE_PLOTS}
    try:
        with tempfile.TemporaryFile() as kernel_log:
            client.execute(cwd=cwd, env=environment, stdout=kernel_log, stderr=kernel_log)
    finally:
        del notebook.cells[0]
    for cell in notebook.cells:
        if "outputs" in cell:
            cell.outputs = list(filter(_is_for_readers, cell.outputs))


def _is_for_readers(output: Any) -> bool:
    if output.output_type == "stream":
        return output.name == "stdout"  # warnings name the files of this machine
    data = output.get("data", {})
    return WIDGET not in data and not (set(data) == {"text/plain"} and BARE_OBJECT.fullmatch(data["text/plain"]))


def _cause(notebook: Any, error: Exception) -> str:
    if not isinstance(error, CellExecutionError):
        return "Its kernel died."
    last = [cell for cell in notebook.cells if cell.get("execution_count")][-1:]
    where = f"The cell that begins {last[0].source.strip().splitlines()[0]!r}" if last else "It"
    return f"{where} raised {error.ename}: {error.evalue}"


def _as_html(notebook: Any, folder: Path) -> str:
    template = Path(__file__).with_name("page.html.j2")
    exporter = HTMLExporter(
        template_name="base", template_file=str(template), exclude_anchor_links=True, embed_images=True
    )
    notebook = copy.deepcopy(notebook)
    for output in (output for cell in notebook.cells for output in cell.get("outputs", [])):
        if output.output_type == "execute_result":  # the template then needs only one kind
            output.output_type = "display_data"
            del output["execution_count"]
    exporter.register_preprocessor(TagRemovePreprocessor(remove_cell_tags={NOTEBOOK_ONLY}), enabled=True)
    return exporter.from_notebook_node(notebook, {"metadata": {"path": str(folder)}})[0]
