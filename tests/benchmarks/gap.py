"""ExecuTorch against ONNX Runtime, and tuned against stock. Run on a quiet machine.

python -m tests.benchmarks.gap DETR_RESULTS RFDETR_RESULTS    from two sweeps made here (see results/README.md)
python -m tests.benchmarks.gap vendor FOLDER                  our RF-DETR nano files against rfdetr's own, kept there
"""

import sys
import tempfile
from pathlib import Path

import pandas as pd

import workbench as wb
from workbench.analysis.frame import record_of
from workbench.datasets.dataset import open_dataset
from workbench.device.detector import detect
from workbench.device.schema.artifact import locate
from workbench.device.system.host import describe_host
from workbench.device.system.worker import Worker
from workbench.processing.photos import PhotoFile
from workbench.scoring.scores import share_reproduced

SHOWN = ["model", "runtime", "latency_ratio", "ratio_low", "ratio_high", "ap_difference"]


def show(title, table):
    print(f"\n{title}\n{table.round(3).to_string(index=False)}")


def tuned_against_stock(tuned, stock):
    photos = [PhotoFile(photo.path, photo.sha256, "apply") for photo in open_dataset("sample", 3).photos]
    artifacts, found = [locate(record_of(row).artifact) for row in (tuned, stock)], []
    with Worker() as worker:
        for artifact in artifacts:
            found.append([boxes for boxes, _ in worker.stream(detect, artifact, "executorch", 2, photos)])
    seconds = [artifact.manifest.export["seconds"] for artifact in artifacts]
    return {
        "model": tuned.model,
        "same detections": min(share_reproduced(old, new, best=300) for new, old in zip(*found, strict=True)),
        "AP difference": tuned.ap - stock.ap,
        "export, s": seconds[0],
        "over stock's": seconds[0] / seconds[1],
    }


def gaps(folder):
    runs = wb.load(folder)
    runs = runs[(runs.status == "ok") & (runs.host == describe_host().name)]
    floats = runs.query("precision == 'fp32'")
    show("Over onnxruntime, fp32", wb.compare(floats, baseline="onnxruntime")[SHOWN])
    floats = floats[floats.model.isin(floats.model[floats.runtime == "executorch-stock"])]
    pairs = zip(
        *(floats[floats.runtime == name].itertuples() for name in ("executorch", "executorch-stock")), strict=True
    )
    show("Tuned against stock", pd.DataFrame(tuned_against_stock(*pair) for pair in pairs))


def export_vendor(folder):
    import rfdetr

    for options in ({}, {"format": "executorch", "backend": "xnnpack"}):
        rfdetr.RFDETRNano(pretrain_weights=None, device="cpu").export(output_dir=folder, **options)


def vendor(folder):
    if not Path(folder).exists():
        with Worker() as worker:
            worker.call(gap.export_vendor, folder)
    with tempfile.TemporaryDirectory() as out:
        runtimes = "onnxruntime,executorch-stock"
        runs = wb.sweep(["rfdetr-nano", f"vendor={folder}"], runtimes=runtimes, untrained=True, profile=False, out=out)
        show("Ours over the vendor's file", wb.compare(runs, baseline="vendor")[SHOWN])


if __name__ == "__main__":
    from tests.benchmarks import gap  # by its own name, so that a child process can find its functions

    if sys.argv[1] == "vendor":
        vendor(sys.argv[2])
    else:
        for results in sys.argv[1:]:
            gaps(results)
