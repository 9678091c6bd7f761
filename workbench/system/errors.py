"""The ways in which a request can fail that are not bugs."""

import contextlib
import difflib
import signal
from collections.abc import Iterable, Iterator
from typing import Literal


class InputError(ValueError):
    """Something that the user gave is wrong. The message names the cause and, where there is one, the fix."""


class UnusableModelError(InputError):
    """A model file is damaged, or cannot be run. Its rows fail, and the other rows go on."""


class UnavailableError(RuntimeError):
    """A model or runtime cannot be had on this machine. The message says what it needs."""


class SweepError(RuntimeError):
    """A sweep ran to its end and saved its rows, and they are not what was asked for."""


def status_of(error: Exception) -> Literal["failed", "unavailable"]:
    return "unavailable" if isinstance(error, UnavailableError) else "failed"


def unknown(kind: str, name: str, known: Iterable[str]) -> InputError:
    """The error for a misspelt name, with the nearest right one."""
    known, name = list(known), name[:200]
    nearest = difflib.get_close_matches(name.lower(), known, n=1, cutoff=0.55)
    hint = f"Did you mean {nearest[0]!r}?" if nearest else f"Choose from: {', '.join(known)}."
    return InputError(f"Unknown {kind} {name!r}. {hint}")


@contextlib.contextmanager
def interruptible() -> Iterator[None]:
    """Ctrl-C or `kill` ends the block in KeyboardInterrupt, whatever a library makes of it on the way out."""
    received = []

    def interrupt(number: int, frame: object) -> None:
        received.append(number)
        raise KeyboardInterrupt

    before = {number: signal.signal(number, interrupt) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield
    except Exception:
        if received:
            raise KeyboardInterrupt from None
        raise
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
