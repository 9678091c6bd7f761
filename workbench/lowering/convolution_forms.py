"""The forms that the tuned lowering can give a layer, and the named rules that choose one without measuring."""

import math

DIRECT, WINOGRAD, ON_PATCHES = "direct", "winograd", "matmul"  # in float
INTEGERS, WEIGHTS_ONLY = "integers", "weights only"

AUTO = "auto"  # no rule: time each of the model's layers in each form, on this CPU
# The fewest channels at which each rule turns a 3x3 convolution into Winograd's matrix products.
WINOGRAD_FROM = {DIRECT: math.inf, WINOGRAD: 128, "winograd-all": 32, ON_PATCHES: 32}
CHOICES = tuple(WINOGRAD_FROM)
