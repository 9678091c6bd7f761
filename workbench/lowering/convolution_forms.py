"""The forms that the tuned lowering can give convolutions."""

import math

ON_PATCHES = "matmul"  # the choice that also turns the remaining convolutions into linear layers
# The fewest channels at which each choice turns a 3x3 convolution into Winograd's matrix products.
WINOGRAD_FROM = {"direct": math.inf, "winograd": 128, "winograd-all": 32, ON_PATCHES: 32}
CHOICES = tuple(WINOGRAD_FROM)
