"""Which form of convolution, and of int8, is fastest on this CPU. Importing this module does not import torch."""

import math
import time
from collections.abc import Mapping
from typing import Any, NamedTuple

from workbench.lowering.convolution_forms import CHOICES

# Channels, side and stride in a ResNet at 480 px.
STAGES = ((64, 120, 1), (128, 60, 1), (256, 60, 2), (256, 30, 1))
ROUNDS = 30
MARGIN = 0.95  # Later choices take more memory, so they have to win by more than noise.


class Tuning(NamedTuple):
    convolution: str
    weights_only: bool = False  # int8 computes in float, because the integer kernels are slower, as on x86 without VNNI


def measure_tuning(threads: int) -> Tuning:
    convolution = measure(threads)
    seconds = int8_timings(threads, convolution)
    return Tuning(convolution, seconds["integers"] > seconds["float"])


def measure(threads: int) -> str:
    """The choice to export with on this host. Resets ExecuTorch's thread pool, so call it in a process of its own."""
    return fastest(timings(threads))


def fastest(seconds: Mapping[str, float]) -> str:
    best = CHOICES[0]
    for choice in CHOICES[1:]:
        if seconds[choice] < MARGIN * seconds[best]:
            best = choice
    return best


def timings(threads: int) -> dict[str, float]:
    """The best time of one convolution from each stage, in seconds, under each choice in turn."""
    import torch

    layers = [(torch.nn.Conv2d(channels, channels, 3, stride, padding=1), side) for channels, side, stride in STAGES]
    maps = [torch.randn(1, side, side, layer.in_channels) for layer, side in layers]
    return _best_times([layer for layer, _ in layers], maps, {name: {"convolution": name} for name in CHOICES}, threads)


def int8_timings(threads: int, convolution: str) -> dict[str, float]:
    """Likewise for one of a ResNet's blocks, in float and in integers."""
    import torch
    from torch.nn import Conv2d, ReLU

    block = torch.nn.Sequential(
        Conv2d(512, 128, 1), ReLU(), Conv2d(128, 128, 3, padding=1), ReLU(), Conv2d(128, 512, 1)
    )
    maps = [torch.randn(1, 60, 60, 512)]
    return _best_times(
        [block], maps, {"float": {"convolution": convolution}, "integers": {"calibration": maps}}, threads
    )


def _best_times(layers: list[Any], maps: list[Any], options: Mapping[str, Any], threads: int) -> dict[str, float]:
    import torch
    from executorch.extension.pybindings import portable_lib
    from executorch.runtime import Runtime

    from workbench.lowering.program import lower

    class Stages(torch.nn.ModuleList):
        def forward(self, *maps: torch.Tensor) -> list[torch.Tensor]:
            # Channels come last, as they do between the layers of a delegate.
            return [layer(x.permute(0, 3, 1, 2)).permute(0, 2, 3, 1) for layer, x in zip(self, maps, strict=True)]

    model = {"forward": (Stages(layers).eval(), tuple(maps))}
    buffers = {name: lower(model, "tuned", **each).buffer for name, each in options.items()}
    portable_lib._unsafe_reset_threadpool(threads)
    programs = {name: Runtime.get().load_program(buffer) for name, buffer in buffers.items()}
    methods = {name: program.load_method("forward")._method for name, program in programs.items()}
    seconds = dict.fromkeys(options, math.inf)
    for _ in range(ROUNDS):
        for name, method in methods.items():
            method.set_inputs(maps)
            start = time.perf_counter()
            method.execute()
            seconds[name] = min(seconds[name], time.perf_counter() - start)
    return seconds
