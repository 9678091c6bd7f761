"""Which form of convolution is fastest on this CPU."""

CHOICES: tuple[str, ...] = ("direct",)


def measure(threads: int) -> str:
    return CHOICES[0]
