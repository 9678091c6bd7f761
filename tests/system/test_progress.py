from jupyter_client.manager import run_kernel


def test_a_sweep_that_goes_well_shows_nothing_red_in_jupyterlab(blobs_onnx, blobs_data, tmp_path):
    source = f"""
import workbench as wb
from workbench.device.timing import side_by_side
from workbench.device.system.errors import say

side_by_side.MAX_GENERATIONS = 2  # so that timing ends well within its budget
say("A remark.")
wb.sweep({str(blobs_onnx)!r}, runtimes="onnxruntime", data={blobs_data!r}, time_budget=100, profile=False)
"""
    messages = []
    with run_kernel(cwd=str(tmp_path)) as client:  # JupyterLab, unlike Papermill, allows stdin
        reply = client.execute_interactive(source, allow_stdin=True, output_hook=messages.append, timeout=300)
    assert reply["content"]["status"] == "ok"
    contents = [message["content"] for message in messages]
    assert [each["name"] for each in contents if "A remark." in each.get("text", "")] == ["stdout"]
    styles = {each.get("data", {}).get("state", {}).get("bar_style") for each in contents}
    assert "success" in styles
    assert "danger" not in styles
