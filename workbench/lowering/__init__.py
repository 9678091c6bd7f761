"""A PyTorch module or an ONNX graph as a tuned `.pte`. It stands alone, and importing this file imports no torch."""

import difflib
from collections.abc import Collection, Iterable


class RefusedError(ValueError):
    """The model or an option is wrong. The message names the cause and the fix."""


class UnsupportedError(RuntimeError):
    """The request is sound, and the converter or this ExecuTorch cannot serve it."""


def check_names(kind: str, names: Iterable[str], known: Collection[str]) -> None:
    for name in set(names) - set(known):
        nearest = difflib.get_close_matches(name, known, n=1)
        hint = f"Did you mean {nearest[0]!r}?" if nearest else f"Choose from: {', '.join(known)}."
        raise RefusedError(f"Unknown {kind} {name!r}. {hint}")
