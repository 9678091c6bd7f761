"""Notebooks as their users change them."""

import inspect
import re

import nbformat
import pytest

import workbench as wb
from tests.invented import record, saved
from tests.test_commands import invoke, papermill
from workbench.notebook import conclude, read_parameters
from workbench.sweeps.run import check_outcome
from workbench.sweeps.settings import Settings
from workbench.system.storage import NOTEBOOKS

code, markdown = nbformat.v4.new_code_cell, nbformat.v4.new_markdown_cell


@pytest.fixture
def results(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return saved(tmp_path / "results", record("quick", 10, 30), record("slow", 100, 40))


def written(path, *cells):
    nbformat.write(nbformat.v4.new_notebook(cells=list(cells)), path)
    return path


def test_a_copy_of_the_sweep_notebook_keeps_its_limits_notes_prints_and_plots(results, tmp_path):
    invoke("init", "mine")
    notebook = nbformat.read(path := tmp_path / "mine/sweep.ipynb", 4)
    notebook.cells[2].source = notebook.cells[2].source.replace("max_latency_ms = None", "max_latency_ms = 50")
    notebook.cells[4:] = [
        code("report.verdict()"),
        markdown("Our **own** note. ![](https://example.invalid/a.png)"),
        code("print('<b>', len(runs), 'rows')\nruns.plot.bar(x='model', y='ap')"),
        notebook.cells[-1],
    ]
    nbformat.write(notebook, path)
    before = {file: file.read_bytes() for file in [path, *results.glob("records/*")]}
    assert invoke("report", results, "--notebook", path).exit_code == 0
    page = (results / "report.html").read_text()
    for words in ("Ship quick", "<strong>own</strong>", "&lt;b&gt; 2 rows", "data:image/png", "default-src 'none'"):
        assert words in page
    assert "<script" not in page and "Axes" not in page
    assert before == {file: file.read_bytes() for file in [path, *results.glob("records/*")]}


def test_a_sweep_in_a_notebook_gives_the_stored_rows_and_a_fault_names_its_cell(results, tmp_path):
    cells = [code("import workbench as wb\nruns = wb.sweep('absent.onnx')\nprint(*runs.model)")]
    page = wb.report(results, notebook=written(tmp_path / "a.ipynb", *cells))
    assert "quick slow" in (before := page.read_text())
    with pytest.raises(wb.InputError, match="'1 / 0' raised ZeroDivisionError"):
        wb.report(results, notebook=written(tmp_path / "a.ipynb", code("1 / 0")))
    assert page.read_text() == before


@pytest.mark.parametrize("content", [None, "", "print(1)", "{}", "[1]"])
def test_what_is_no_notebook_is_refused(results, tmp_path, content):
    if content is not None:
        (tmp_path / "a.ipynb").write_text(content)
    with pytest.raises(wb.InputError, match=r"no notebook|not a Jupyter notebook"):
        wb.report(results, notebook="a.ipynb")


def test_a_corrected_parameter_runs_on_in_the_same_kernel():
    namespace = {"In": []}

    def run(source):
        namespace["In"].append(f"# Parameters\nthreads = 1\n{source}")
        exec(source, namespace)
        return read_parameters(namespace)[0]

    with pytest.raises(wb.InputError, match="Did you mean 'images'"):
        run("imgaes = 5")
    assert run("images = 5").images == 5


def test_limits_that_were_edited_after_the_sweep_reach_the_report(results, tmp_path):
    (results / "options.json").write_text('{"min_ap": 35}')
    source = "from workbench.notebook import read_parameters as r\nprint(r(globals())[0].command())"
    settings = Settings(max_latency_ms=50, out=str(results))
    conclude(wb.load(results), settings, [], written(tmp_path / "a.ipynb", code(source)))
    assert re.search(r"workbench run --out results --max-latency-ms 50\s*<", (results / "report.html").read_text())


@pytest.mark.parametrize(
    ("statuses", "settings", "message"),
    [
        ("failed unavailable", {}, "1 of 2 rows failed"),
        ("ok failed", {}, None),
        ("ok failed", {"strict": True}, "It broke"),
        ("ok unavailable", {"strict": True}, None),
        ("ok", {"max_latency_ms": 1}, None),
        ("ok", {"max_latency_ms": 1, "strict": True}, "Nothing fits"),
    ],
)
def test_when_a_sweep_counts_as_failed(tmp_path, statuses, settings, message):
    runs = wb.load(
        saved(tmp_path, *(record(each, 10, 30, status=each, cause="It broke.") for each in statuses.split()))
    )
    if message:
        with pytest.raises(wb.SweepError, match=message):
            check_outcome(runs, Settings(**settings))
    else:
        check_outcome(runs, Settings(**settings))


def test_papermill_fails_when_every_row_does_and_has_saved_the_report(tmp_path):
    (tmp_path / "cut.onnx").write_bytes(b"\x08")
    result = papermill("sweep.ipynb", tmp_path, "-p", "models", "cut.onnx", "-p", "out", "out")
    assert (result.returncode, "1 of 1 rows failed" in result.stderr) == (1, True)
    for name in ("out.ipynb", "out/report.html"):
        assert re.search("Failed at the .* cut.onnx is truncated", (tmp_path / name).read_text())


def test_by_hand_runs_to_its_end_without_noise(tmp_path, blobs_onnx, blobs_pte, blobs_data):
    words = ["-p", "model", f"pair={blobs_onnx}+{blobs_pte}", "-p", "data", blobs_data, "-p", "time_budget", 0.001]
    assert (result := papermill("by_hand.ipynb", tmp_path, *words)).returncode == 0, result.stderr
    outputs = [output for cell in nbformat.read(tmp_path / "out.ipynb", 4).cells for output in cell.get("outputs", [])]
    assert sum("image/png" in output.get("data", {}) for output in outputs) == 2
    assert re.search(r"AP by the manifest: [89]\d", str(outputs)) and "ssdlite" in outputs[-1].data["text/plain"]
    lines = [line for output in outputs if output.get("name") == "stderr" for line in output.text.splitlines()]
    # Progress bars are no noise, and nor is a wait while another test times something.
    assert [line for line in lines if line.strip() and not re.search(r"\||^Waiting for another sweep", line)] == []


def test_init_copies_every_notebook(tmp_path):
    invoke("init", tmp_path)
    assert {path.stem for path in tmp_path.glob("*.ipynb")} == {"sweep", "explore", "explain", "by_hand"}
    assert (tmp_path / "by_hand.ipynb").read_bytes() == (NOTEBOOKS / "by_hand.ipynb").read_bytes()


def test_shift_tab_shows_real_parameters_with_their_meaning():
    for function, name in ((wb.sweep, "max_ap_loss"), (wb.recommend, "ap_tolerance"), (wb.report, "photos")):
        assert name in inspect.signature(function).parameters
        assert f"{name}: {Settings.model_fields[name].description}" in function.__doc__
    assert [name for name in wb.__all__ if not getattr(wb, name).__doc__] == []
