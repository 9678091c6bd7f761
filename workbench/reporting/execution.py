"""Run a report's notebook in a kernel that measures nothing, and turn what it shows into a page."""

import copy
import os
import pickle
import re
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jinja2
import nbformat
from jupyter_client.kernelspec import KernelSpecManager
from jupyter_client.manager import AsyncKernelManager
from latex2mathml.converter import convert
from nbclient import NotebookClient
from nbclient.exceptions import CellExecutionError, DeadKernelError
from nbconvert import HTMLExporter
from nbconvert.filters.markdown_mistune import IPythonRenderer, MarkdownWithMath
from nbconvert.preprocessors import TagRemovePreprocessor

from workbench.device.system.errors import InputError

NOTEBOOK_ONLY = "notebook-only"  # the tag of cells that a report neither runs nor shows
INLINE_PLOTS = "module://matplotlib_inline.backend_inline"
BARE_OBJECT = re.compile(r"\[?<[^\n]*>\]?|\w+Path\(.*\)")  # such as the <Axes: ...> after a plot
WIDGET = "application/vnd.jupyter.widget-view+json"


class _ThisPython(AsyncKernelManager):
    """Ignores installed kernels: the user's `python3` may belong to an environment without the workbench."""

    def __init__(self, **arguments: Any) -> None:
        super().__init__(**arguments, kernel_spec_manager=KernelSpecManager(kernel_dirs=[]))


def render(notebook: Any, cwd: Path, report: Any, out: Path) -> tuple[Any, str]:
    """The executed notebook, and its HTML."""
    try:
        with tempfile.TemporaryDirectory() as scratch:
            (pickled := Path(scratch, "report")).write_bytes(pickle.dumps(report))
            _execute(notebook, cwd, pickled, out)
    except (CellExecutionError, DeadKernelError) as error:
        raise InputError(_cause(notebook, error)) from None
    return notebook, _as_html(notebook, cwd)


def _execute(notebook: Any, cwd: Path, pickled: Path, out: Path) -> None:
    own, code = list(notebook.cells), nbformat.v4.new_code_cell
    split = max(number for number, cell in enumerate(own, 1) if "injected-parameters" in cell.metadata.get("tags", []))
    start = "from workbench.reporting.report_kernel import ReportKernel as _Kernel\n"
    start += f"_kernel = _Kernel({str(pickled)!r}, {str(out)!r})"
    notebook.cells = [code(start), *own[:split], code("globals().update(_kernel.parameters())"), *own[split:]]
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
    environment = os.environ | {"MPLBACKEND": INLINE_PLOTS}
    try:
        with tempfile.TemporaryFile() as kernel_log:
            client.execute(cwd=cwd, env=environment, stdout=kernel_log, stderr=kernel_log)
    finally:
        notebook.cells = own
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
    exporter = HTMLExporter(template_name="base", template_file=str(template))
    exporter.register_filter("with_math", _markdown_html)
    notebook = copy.deepcopy(notebook)
    for output in (output for cell in notebook.cells for output in cell.get("outputs", [])):
        if output.output_type == "execute_result":  # the template then needs only one kind
            output.output_type = "display_data"
            del output["execution_count"]
    exporter.register_preprocessor(TagRemovePreprocessor(remove_cell_tags={NOTEBOOK_ONLY}), enabled=True)
    return exporter.from_notebook_node(notebook, {"metadata": {"path": str(folder)}})[0]


class _Renderer(IPythonRenderer):
    """Formulas become MathML, which a browser shows without a script."""

    def inline_math(self, body: str) -> str:
        return _mathml(body, "inline", super().inline_math)

    def block_math(self, body: str) -> str:
        return _mathml(body, "block", super().block_math)

    def latex_environment(self, name: str, body: str) -> str:
        return self.block_math(f"\\begin{{{name}}}{body}\\end{{{name}}}")


def _mathml(latex: str, display: str, as_typed: Callable[[str], str]) -> str:
    if display == "inline" and latex != latex.rstrip():  # as in "from $5 to $10"
        return as_typed(latex)
    try:
        return convert(latex, display=display)
    except Exception:  # Its errors share no base class.
        return as_typed(latex)


@jinja2.pass_context
def _markdown_html(context: Any, source: str) -> str:
    attachments, folder = context.get("cell", {}).get("attachments", {}), context["resources"]["metadata"]["path"]
    renderer = _Renderer(
        escape=False, attachments=attachments, embed_images=True, path=folder, exclude_anchor_links=True
    )
    return MarkdownWithMath(renderer=renderer).render(source)
