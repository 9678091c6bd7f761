"""A 1080p photo prepared with antialiasing on two threads, over torch's way of it, which release b45fdf4 used.

python -m tests.benchmarks.preparing
"""

import time
import timeit

import numpy as np
import torch

from workbench.device.schema.manifest import Manifest
from workbench.models.catalogue import IMAGENET
from workbench.processing.inputs import preprocess


def with_torch(photo, manifest):
    pixels = torch.tensor(photo).permute(2, 0, 1)[None]
    pixels = torch.nn.functional.interpolate(pixels, manifest.size, mode="bilinear", antialias=True).float()
    mean, std = (torch.tensor(values).view(3, 1, 1) for values in (manifest.mean, manifest.std))
    return pixels.contiguous().mul_(manifest.scale).sub_(mean).div_(std)


def median_ms(function, *arguments):
    time.sleep(0.1)  # until the other's threads have stopped spinning
    return 1000 * np.median(timeit.repeat(lambda: function(*arguments), number=1, repeat=10))


if __name__ == "__main__":
    torch.set_num_threads(2)
    photo = np.random.default_rng(0).integers(0, 256, (1080, 1920, 3), np.uint8)
    for side in (480, 640):
        manifest = Manifest(size=side, decoder="sigmoid", **IMAGENET)
        turns = [(median_ms(preprocess, photo, manifest, 2), median_ms(with_torch, photo, manifest)) for _ in range(20)]
        ours, theirs = np.transpose(turns)
        print(f"To {side} px: {np.median(ours):.1f} ms, or {np.median(ours / theirs):.2f} times torch's")
