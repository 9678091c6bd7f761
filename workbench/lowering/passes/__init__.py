"""Graph rewrites that make a model faster under XNNPACK. Each returns how many times it fired."""

from collections import Counter
from collections.abc import Callable, Collection

from workbench.lowering.convolution_forms import ON_PATCHES, WINOGRAD_FROM
from workbench.lowering.passes.affine import fold_affine
from workbench.lowering.passes.attention import plain_attention
from workbench.lowering.passes.constants import fold_constants
from workbench.lowering.passes.copies import remove_copies
from workbench.lowering.passes.graph import Graph
from workbench.lowering.passes.normalization import expand_layer_norm
from workbench.lowering.passes.patches import multiply_patches
from workbench.lowering.passes.sampling import gather_rows
from workbench.lowering.passes.synonyms import restate_operators
from workbench.lowering.passes.winograd import winograd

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
