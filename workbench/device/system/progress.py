"""Progress bars and passing remarks. tqdm is imported late, because a device does without it."""

import functools
import sys
from collections.abc import Iterable
from typing import Any


def progress(
    items: Iterable[Any] | None, desc: str, total: float | None = None, *, minor: bool = False, **look: Any
) -> Any:
    """tqdm's bar where a person watches: a widget in a notebook, and text in a terminal. A log gets one line.

    A `minor` bar, for a part of a stage, shows only if it takes a while, and never in a log.
    """
    import tqdm

    look |= {"delay": 2, "leave": False} if minor else {}
    if in_notebook():
        import tqdm.notebook

        return tqdm.notebook.tqdm(items, desc, total, **look)
    if not (minor or sys.stderr.isatty()):
        say(f"{desc}.")
    return tqdm.tqdm(items, desc, total, disable=not sys.stderr.isatty(), **look)


def in_notebook() -> bool:
    """Whether a person is running one. Papermill, unlike them, does not offer to answer `input()`."""
    shell = getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()
    kernel = getattr(shell, "kernel", None)
    return bool(kernel and kernel.get_parent().get("content", {}).get("allow_stdin"))


def say(text: str) -> None:
    """On a line of its own, above any bar."""
    stream = sys.stdout if in_notebook() else sys.stderr  # JupyterLab shows stderr in the colour of an error
    if tqdm := sys.modules.get("tqdm"):
        tqdm.tqdm.write(text, stream)
    else:
        print(text, file=stream)


say_once = functools.cache(say)
