"""Progress bars and passing remarks. tqdm is imported late, because a device does without it."""

import sys
from typing import Any


def progress(*arguments: Any, **options: Any) -> Any:
    """tqdm's bar: a widget where a person runs a notebook, and text elsewhere, as in Papermill's saved output."""
    import tqdm

    shell = getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()
    # Only a front end with a person at it offers to answer `input()`.
    if (kernel := getattr(shell, "kernel", None)) and kernel.get_parent().get("content", {}).get("allow_stdin"):
        import tqdm.notebook

        return tqdm.notebook.tqdm(*arguments, **options)
    return tqdm.tqdm(*arguments, **options)


def say(text: str) -> None:
    """On a line of its own, above any bar."""
    if tqdm := sys.modules.get("tqdm"):
        tqdm.tqdm.write(text, sys.stderr)
    else:
        print(text, file=sys.stderr)
