"""The forms that the tuned lowering can give a layer, and the named rules that choose one without measuring."""

import math

DIRECT, WINOGRAD, ON_PATCHES = "direct", "winograd", "matmul"  # in float
INTEGERS, WEIGHTS_ONLY = "integers", "weights only"

AUTO = "auto"  # no rule: time each of the model's layers in each form, on this CPU
# The fewest channels at which each rule turns a 3x3 convolution into Winograd's matrix products.
WINOGRAD_FROM = {DIRECT: math.inf, WINOGRAD: 128, "winograd-all": 32, ON_PATCHES: 32}
CHOICES = tuple(WINOGRAD_FROM)


def rule_for(features: list[str]) -> str:
    """For a CPU on which the layers cannot be timed. Arm is untested, and keeps XNNPACK's own convolution."""
    if "avx512f" in features:
        return WINOGRAD
    return ON_PATCHES if "avx2" in features else DIRECT
