"""Graph rewrites that make a model faster under XNNPACK, in the order in which they run."""

from collections import Counter
from collections.abc import Collection, Sequence

from workbench.lowering.passes.affine import fold_affine
from workbench.lowering.passes.convolutions import multiply_patches, winograd
from workbench.lowering.passes.graph import Graph, Pass
from workbench.lowering.passes.idioms import recognise_idioms
from workbench.lowering.passes.needless import fold_constants, remove_copies
from workbench.lowering.passes.sampling import gather_rows
from workbench.lowering.passes.synonyms import expand_layer_norm, plain_attention, restate_operators

BEFORE_FORMS = (
    fold_constants,
    remove_copies,
    recognise_idioms,
    restate_operators,
    fold_constants,
    expand_layer_norm,
    fold_affine,
    plain_attention,
    gather_rows,
)
AFTER_FORMS = (winograd, multiply_patches, fold_constants, remove_copies)  # once each layer's `meta` has its form
NAMES = tuple(dict.fromkeys(step.__name__ for step in (*BEFORE_FORMS, *AFTER_FORMS)))


def run(graph: Graph, steps: Sequence[Pass], skip: Collection[str]) -> Counter[str]:
    """Run the passes that `skip` does not name, and count their rewrites."""
    fired = Counter[str]()
    for step in steps:
        if step.__name__ not in skip:
            fired[step.__name__] += step(graph)
    return fired
