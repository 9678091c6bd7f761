"""Lower random networks, run them and compare them with eager. Exits 1 unless all agree.

python -m tests.benchmarks.random_graphs --count 300
python -m tests.benchmarks.random_graphs --count 100 --int8
"""

import argparse
import gc
import multiprocessing
import sys

import torch
from executorch.extension.pybindings import portable_lib

from tests.lowering.random_graphs import FLOAT_TOLERANCE, INT8_TOLERANCE, error, network


def agrees(seed, int8):
    """Runs in a process of its own, since a fault of the runtime may be a crash."""
    process = multiprocessing.get_context("fork").Process(target=compare, args=(seed, int8))
    process.start()
    process.join()
    if process.exitcode:
        print("Seed {} failed with code {}: {} on {}".format(seed, process.exitcode, *network(seed)), flush=True)
    return process.exitcode == 0


def compare(seed, int8):
    found = error(seed, int8)
    assert found < (INT8_TOLERANCE if int8 else FLOAT_TOLERANCE), f"The error is {found}."


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--count", type=int, default=300)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--int8", action="store_true")
    options = parser.parse_args()
    torch.set_num_threads(1)
    portable_lib._unsafe_reset_threadpool(1)
    error(0)  # so that every fork finds the exporter's caches warm
    gc.freeze()  # or each fork's collector copies the whole heap
    passed = sum(agrees(seed, options.int8) for seed in range(options.first, options.first + options.count))
    print(f"{passed} of {options.count} agree with eager")
    sys.exit(passed < options.count)
