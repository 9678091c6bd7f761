"""Which form of convolution is fastest on this CPU. Importing this module does not import torch."""

import math
import time
from collections.abc import Mapping

ON_PATCHES = "matmul"  # the choice that also turns the remaining convolutions into linear layers
# The fewest channels at which each choice turns a 3x3 convolution into Winograd's matrix products.
WINOGRAD_FROM = {"direct": math.inf, "winograd": 128, "winograd-all": 32, ON_PATCHES: 32}
CHOICES = tuple(WINOGRAD_FROM)

# Channels, side and stride in a ResNet at 480 px.
STAGES = ((64, 120, 1), (128, 60, 1), (256, 60, 2), (256, 30, 1))
ROUNDS = 30
MARGIN = 0.95  # Later choices take more memory, so they have to win by more than noise.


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
    from executorch.extension.pybindings import portable_lib
    from executorch.runtime import Runtime

    from workbench.lowering.program import lower

    class Stages(torch.nn.ModuleList):
        def forward(self, *maps: torch.Tensor) -> list[torch.Tensor]:
            # Channels come last, as they do between the layers of a delegate.
            return [layer(x.permute(0, 3, 1, 2)).permute(0, 2, 3, 1) for layer, x in zip(self, maps, strict=True)]

    module = Stages(torch.nn.Conv2d(channels, channels, 3, stride, padding=1) for channels, _, stride in STAGES).eval()
    maps = tuple(torch.randn(1, side, side, channels) for channels, side, _ in STAGES)
    buffers = {choice: lower({"forward": (module, maps)}, "tuned", convolution=choice).buffer for choice in CHOICES}
    portable_lib._unsafe_reset_threadpool(threads)
    programs = {choice: Runtime.get().load_program(buffer) for choice, buffer in buffers.items()}
    methods = {choice: program.load_method("forward")._method for choice, program in programs.items()}
    seconds = dict.fromkeys(CHOICES, math.inf)
    for _ in range(ROUNDS):
        for choice, method in methods.items():
            method.set_inputs(maps)
            start = time.perf_counter()
            method.execute()
            seconds[choice] = min(seconds[choice], time.perf_counter() - start)
    return seconds
