"""How a child process gets the cores to itself for a moment, while its siblings export beside it."""

import contextlib
from collections.abc import Callable, Iterator

tell_parent: Callable[[bool], None] | None = None  # set in a child process


@contextlib.contextmanager
def cores_to_myself() -> Iterator[None]:
    """The parent suspends its other children for the length of the block."""
    if tell_parent:
        tell_parent(True)
    try:
        yield
    finally:
        if tell_parent:
            tell_parent(False)
