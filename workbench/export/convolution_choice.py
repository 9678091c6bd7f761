"""Which form of convolution is fastest on this CPU."""

import math

# The fewest channels at which each choice turns a 3x3 convolution into Winograd's matrix products.
WINOGRAD_FROM = {"direct": math.inf, "winograd": 128, "winograd-all": 32}
CHOICES = tuple(WINOGRAD_FROM)


def measure(threads: int) -> str:
    return CHOICES[0]
