"""Graph rewrites that make a model faster under XNNPACK. Each returns how many times it fired."""

from collections import Counter
from collections.abc import Callable, Collection, Mapping

from torch import fx

from workbench.lowering.convolution_forms import ON_PATCHES, WINOGRAD
from workbench.lowering.passes.affine import fold_affine
from workbench.lowering.passes.attention import plain_attention
from workbench.lowering.passes.constants import fold_constants
from workbench.lowering.passes.copies import remove_copies
from workbench.lowering.passes.graph import Graph
from workbench.lowering.passes.idioms import recognise_idioms
from workbench.lowering.passes.normalization import expand_layer_norm
from workbench.lowering.passes.patches import multiply_patches
from workbench.lowering.passes.sampling import gather_rows
from workbench.lowering.passes.synonyms import restate_operators
from workbench.lowering.passes.winograd import winograd

BEFORE_FORMS: tuple[Callable[[Graph], int], ...] = (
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
FORMS = {WINOGRAD: winograd, ON_PATCHES: multiply_patches}
AFTER_FORMS = (fold_constants, remove_copies)
NAMES = tuple(dict.fromkeys(step.__name__ for step in (*BEFORE_FORMS, *FORMS.values(), *AFTER_FORMS)))


def tune(
    graph: Graph, choose_forms: Callable[[Graph], Mapping[fx.Node, str]], skip: Collection[str] = ()
) -> Counter[str]:
    """Run the passes that `skip` does not name, and count their rewrites. Each layer keeps its form in its `meta`."""
    fired: Counter[str] = Counter()

    def run(step: Callable[..., int], *more: object) -> None:
        if step.__name__ not in skip:
            fired[step.__name__] += step(graph, *more)

    for step in BEFORE_FORMS:
        run(step)
    forms = choose_forms(graph)
    for node, form in forms.items():
        node.meta["form"] = form
    for form, rewrite in FORMS.items():
        run(rewrite, {node for node in forms if forms[node] == form})
    for step in AFTER_FORMS:
        run(step)
    return fired
