"""What each precision gains and loses, at 2 threads. Run on a quiet machine.

python -m tests.benchmarks.precisions OUT --coco COCO                   DETR-R50; COCO has val2017 and train2017
python -m tests.benchmarks.precisions OUT --yolo MODEL.onnx DATA.yaml   a user's own file: AP at 128 px, speed at 640
python -m tests.benchmarks.precisions OUT --nncf COCO                   our .pte against plain `nncf.quantize`
python -m tests.benchmarks.precisions OUT --rfdetr                      a .pte from rfdetr's ONNX file against ours
"""

import argparse
import tempfile
from pathlib import Path

import workbench as wb
from workbench.analysis.frame import record_of, rows_of
from workbench.datasets.dataset import open_calibration
from workbench.device.schema import latency
from workbench.device.system.host import describe_host
from workbench.device.system.storage import file_sha256
from workbench.device.system.worker import Worker
from workbench.device.timing import jobs
from workbench.device.timing.machines import ThisMachine
from workbench.device.timing.side_by_side import Until
from workbench.processing.photos import PhotoFile

THREADS = 2
RUNTIMES = "onnxruntime,executorch,openvino"
COMMON = {"threads": THREADS, "precisions": "fp32,bf16,int8", "profile": False}


def show(runs):
    runs = runs[runs.status == "ok"]
    records = [record_of(row) for row in runs.itertuples()]
    [base] = (each for each in records if (each.runtime, each.precision) == ("onnxruntime", "fp32"))
    notes = [each.artifact.manifest.export for each in records]
    table = runs[["model", "runtime", "precision", "latency_ms", "ap", "ap_loss", "ap_loss_low", "ap_loss_high"]].copy()
    table[["over_ort_fp32", "low", "high"]] = [latency.paired_ratio(each.timing, base.timing) for each in records]
    table["size"] = [each.artifact.size_bytes / base.artifact.size_bytes for each in records]
    table["float_layers"] = [len(each.get("float_layers", [])) for each in notes]
    for name in ("expected_ap_loss", "seconds"):
        table[name] = [each.get(name) for each in notes]
    print(table.round(3).to_string(index=False))


def write_plain_nncf(source, samples, path):
    """As OpenVINO's guide has it, on OpenVINO's own form of the model."""
    from workbench.export.int8.for_openvino import nncf  # with its usage statistics off
    from workbench.runtimes.openvino import openvino

    model = openvino.Core().read_model(source)
    options = {"model_type": nncf.ModelType.TRANSFORMER, "subset_size": len(samples)}
    openvino.save_model(nncf.quantize(model, nncf.Dataset(samples), **options), path, compress_to_fp16=False)


def against_nncf(out, coco, budget):
    photos = [PhotoFile(photo.path, photo.sha256, "apply") for photo in open_calibration(coco).photos]
    for model, data in {"detr-r50@480": {"data": coco, **budget}, "rfdetr-nano": {"untrained": True}}.items():
        runs = wb.sweep(model, calibration=coco, out=out / model, **COMMON, **data)
        by_option = {(row.runtime, row.precision): row for row in rows_of(runs)}
        ours, source = by_option["executorch", "int8"], by_option["onnxruntime", "fp32"].file
        with tempfile.TemporaryDirectory() as folder, Worker() as worker:
            samples = [jobs.inputs_for(photo, source.manifest)[0] for photo in photos]
            worker.call(precisions.write_plain_nncf, source.path, samples, path := Path(folder, "plain.xml"))
            plain = source.model_copy(update={"path": path, "sha256": file_sha256(path)})
            rows = [ours, ours.having(runtime="openvino", file=plain)]
            timings = [row.timing for row in ThisMachine().take_turns(rows, photos[0], Until(20, 600), lambda *_: None)]
        print(
            "{}: ExecuTorch's int8 over plain NNCF's {:.3f} ({:.3f} to {:.3f})".format(
                model, *latency.paired_ratio(*timings)
            )
        )


def export_rfdetr(folder):
    import rfdetr

    from workbench.models.loading import perturb

    perturb((detector := rfdetr.RFDETRNano(pretrain_weights=None, device="cpu")).model.model)
    detector.export(output_dir=folder)


def from_rfdetrs_onnx(out):
    if not (out / "vendor").exists():
        with Worker() as worker:
            worker.call(precisions.export_rfdetr, str(out / "vendor"))
    models = ["rfdetr-nano", f"converted={out / 'vendor'}"]
    runs = wb.sweep(models, runtimes="executorch", untrained=True, threads=THREADS, profile=False, out=out / "rfdetr")
    print(wb.compare(runs, baseline="rfdetr-nano")[["model", "latency_ratio", "ratio_low", "ratio_high"]].round(3))


if __name__ == "__main__":
    from tests.benchmarks import precisions  # by its own name, so that a child process can find its functions

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("out", type=Path)
    parser.add_argument("--coco")
    parser.add_argument("--yolo", nargs=2)
    parser.add_argument("--nncf")
    parser.add_argument("--rfdetr", action="store_true")
    parser.add_argument("--max-ap-loss", type=float, default=0.5, help="DETR's budget (default: %(default)s)")
    options = parser.parse_args()
    budget = {"max_ap_loss": options.max_ap_loss}
    print(describe_host().cpu)
    if coco := options.coco:
        show(wb.sweep("detr-r50@480", runtimes=RUNTIMES, data=coco, out=options.out / "detr", **COMMON, **budget))
    if options.yolo:
        file, data = options.yolo
        for size in (128, 640):
            show(wb.sweep(f"{file}@{size}", runtimes=RUNTIMES, data=data, out=options.out / str(size), **COMMON))
    if options.nncf:
        against_nncf(options.out, options.nncf, budget)
    if options.rfdetr:
        from_rfdetrs_onnx(options.out)
