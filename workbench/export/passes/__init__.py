"""Graph rewrites that make a model faster under XNNPACK. Each returns how many times it fired."""

from collections import Counter
from collections.abc import Callable, Collection

from workbench.export.passes.affine import fold_affine
from workbench.export.passes.attention import plain_attention
from workbench.export.passes.constants import fold_constants
from workbench.export.passes.copies import remove_copies
from workbench.export.passes.graph import Graph


def tune(graph: Graph, convolution: str, skip: Collection[str] = ()) -> Counter[str]:
    """Run the passes that `skip` does not name, and count their rewrites."""
    steps: list[Callable[[Graph], int]] = [fold_constants, remove_copies, fold_affine, plain_attention, remove_copies]
    names = {step.__name__ for step in steps}
    if unknown := set(skip) - names:
        raise ValueError(f"No pass is named {', '.join(sorted(unknown))}. The passes are {', '.join(sorted(names))}.")
    fired: Counter[str] = Counter()
    for step in steps:
        if step.__name__ not in skip:
            fired[step.__name__] += step(graph)
    return fired
