"""`@auto` against a full grid of sizes, each from a cold cache and with `ap_tolerance` 0. Run on a quiet machine.

python -m tests.benchmarks.search OUT MODEL DATA --runtimes A,B --sizes 96:320:32 --budgets-ms 2 3.5 20 [--again 10]

A budget is on the end-to-end time. Winners are compared by the AP of their size in fp32. A grid that OUT holds already
is not measured again.
"""

import argparse
import json
import os
import tempfile
import time
from pathlib import Path

import workbench as wb


def fp32_ap(runs, row):
    return runs[(runs.model == row.model) & (runs.precision == "fp32")].ap.max()


def describe(runs, row):
    return (
        f"{row.model} on {row.runtime} in {row.precision}, {row.end_to_end_ms:.2f} ms, fp32 AP {fp32_ap(runs, row):.2f}"
    )


def timed_again(best, budget, count, data, time_budget):
    with tempfile.TemporaryDirectory() as scratch:
        asked = {"runtimes": best.runtime, "data": data, "images": 1, "profile": False, "time_budget": time_budget}
        runs = [wb.sweep(best.file, out=f"{scratch}/{number}", **asked) for number in range(count)]
    times = [each.end_to_end_ms[0] for each in runs]
    fitting = sum(ms <= budget for ms in times)
    print(f"  Timed again by itself, it fits in {fitting} of {count}: {min(times):.2f} to {max(times):.2f} ms")


def main(options):
    first, last, step = map(int, options.sizes.split(":"))
    shared = {"data": options.data, "runtimes": options.runtimes, "precisions": "fp32,int8", "ap_tolerance": 0}
    shared |= {"time_budget": options.time_budget, "max_ap_loss": options.max_ap_loss, "profile": False}
    found = []
    for budget in options.budgets_ms:
        with tempfile.TemporaryDirectory() as os.environ["WORKBENCH_CACHE"]:
            started = time.perf_counter()
            runs = wb.sweep(f"{options.model}@auto", min_fps=1000 / budget, out=options.out / f"{budget:g}", **shared)
            seconds, advice = time.perf_counter() - started, wb.recommend(runs, min_fps=1000 / budget, ap_tolerance=0)
            print(f"{budget:g} ms, @auto, {seconds:.0f} s: {advice}", flush=True)
            if advice.best is not None:
                found.append((budget, seconds, fp32_ap(runs, advice.best), describe(runs, advice.best)))
            if advice.best is not None and options.again:
                timed_again(advice.best, budget, options.again, options.data, options.time_budget)
    if not (note := options.out / "grid/seconds.json").exists():
        with tempfile.TemporaryDirectory() as os.environ["WORKBENCH_CACHE"]:
            started = time.perf_counter()
            wb.sweep([f"{options.model}@{side}" for side in range(first, last + 1, step)], out=note.parent, **shared)
            note.write_text(json.dumps(time.perf_counter() - started))
    grid, grid_seconds = wb.load(note.parent), json.loads(note.read_text())
    for budget, seconds, ap, winner in found:
        best = wb.recommend(grid, min_fps=1000 / budget, ap_tolerance=0).best
        print(
            f"{budget:g} ms: @auto gives {winner}, in {seconds / grid_seconds:.2f} of the grid's {grid_seconds:.0f} s."
        )
        print(
            "  Nothing in the grid fits."
            if best is None
            else f"  The grid gives {describe(grid, best)}: {ap - fp32_ap(grid, best):+.2f}."
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("out", type=Path)
    parser.add_argument("model")
    parser.add_argument("data")
    parser.add_argument("--runtimes", required=True)
    parser.add_argument("--sizes", required=True, help="FIRST:LAST:STEP")
    parser.add_argument("--budgets-ms", type=float, nargs="*", default=[])
    parser.add_argument("--time-budget", type=float, default=20)
    parser.add_argument("--max-ap-loss", type=float, default=0.5)
    parser.add_argument("--again", type=int, default=0, help="how often to time each winner again")
    main(parser.parse_args())
