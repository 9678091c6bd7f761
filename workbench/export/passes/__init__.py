"""Graph rewrites that make a model faster under XNNPACK. Each returns how many times it fired."""

from collections import Counter
from collections.abc import Callable, Collection

from workbench.export.convolution_choice import ON_PATCHES, WINOGRAD_FROM
from workbench.export.passes.affine import fold_affine
from workbench.export.passes.attention import plain_attention
from workbench.export.passes.constants import fold_constants
from workbench.export.passes.copies import remove_copies
from workbench.export.passes.graph import Graph
from workbench.export.passes.normalization import expand_layer_norm
from workbench.export.passes.patches import multiply_patches
from workbench.export.passes.sampling import gather_rows
from workbench.export.passes.synonyms import restate_operators
from workbench.export.passes.winograd import winograd

STEPS: tuple[Callable[..., int], ...] = (
    fold_constants,
    remove_copies,
    restate_operators,
    fold_constants,
    expand_layer_norm,
    fold_affine,
    plain_attention,
    gather_rows,
    winograd,
    multiply_patches,
    fold_constants,
    remove_copies,
)
NAMES = tuple(dict.fromkeys(step.__name__ for step in STEPS))


def tune(graph: Graph, convolution: str, skip: Collection[str] = ()) -> Counter[str]:
    """Run the passes that `skip` does not name, and count their rewrites."""
    fired: Counter[str] = Counter()
    for step in STEPS:
        if step.__name__ not in skip and (step is not multiply_patches or convolution == ON_PATCHES):
            fired[step.__name__] += winograd(graph, WINOGRAD_FROM[convolution]) if step is winograd else step(graph)
    return fired
