"""A notebook's parameters: what its parameter cell and Papermill's set, and no other variable of the kernel.

A kernel knows only the text of the cells that it has run, so those two are known by their line `# Parameters`.
"""

import ast
import contextlib
import re
from collections.abc import Collection
from typing import Any

from IPython.core.inputtransformer2 import TransformerManager

from workbench.device.system.errors import unknown
from workbench.device.system.progress import in_batch, say_once

HEADING = re.compile(r"^# Parameters\b", re.MULTILINE)


def parameters_in(namespace: dict[str, Any], known: Collection[str]) -> dict[str, Any]:
    history = namespace.get("In", [])
    if not (places := _places(history, known)):
        return {name: namespace[name] for name in known if name in namespace}
    # Papermill only warns about a misspelt name.
    for name in (name for place in places if HEADING.search(history[place]) for name in assignments(history[place])):
        if name not in known:
            raise unknown("parameter", name, known)
    cells, later = [history[place] for place in places], history[places[-1] + 1 :]
    names = _names(cells, ast.Store) & {*known} & namespace.keys()
    values = {name: namespace[name] for name in names}
    if touched := names & _names(later, ast.expr_context):  # A later cell may have changed these.
        again = {name: value for name, value in namespace.items() if name not in names}
        for cell in cells:
            exec(cell, again)
        values |= {name: again[name] for name in touched & again.keys()}
    for name in sorted(_names(later, ast.Store) & {*known}):
        say_once(f"`{name}` is also set outside the parameter cell. That does not count as a parameter.")
    return values


def _places(history: list[str], known: Collection[str]) -> list[int]:
    """Of the notebook's own cell as it last ran, and of Papermill's if that came after it."""
    places: list[int] = []
    for place in (place for place, cell in enumerate(history) if HEADING.search(cell)):
        own = assignments(history[places[0]]).keys() & {*known} if places else set()
        # Papermill writes no comments. A cell that sets most of the same names is the notebook's own, corrected.
        is_other = 2 * len(own & assignments(history[place]).keys()) < len(own)
        if re.search(r"^\s*#(?! Parameters$)|\s\s#", history[place], re.MULTILINE):
            places = [place]
        elif places:
            places = [places[0], place] if is_other or (in_batch() and place == places[0] + 1) else [place]
        else:  # Papermill puts its cell after the notebook's own, which may lack the heading.
            places = [place - 1, place] if place and in_batch() else [place]
    return places


def _names(cells: list[str], use: type[ast.expr_context]) -> set[str]:
    nodes = [node for cell in cells for statement in _statements(cell) for node in ast.walk(statement)]
    return {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, use)}


def _statements(source: str) -> list[ast.stmt]:
    with contextlib.suppress(SyntaxError):  # such a cell does not run either
        return ast.parse(TransformerManager().transform_cell(source)).body
    return []


def assignments(source: str) -> dict[str, str]:
    """The names that a cell assigns at its top level, each with the code of its value."""
    found: dict[str, str] = {}
    for node in _statements(source):
        if isinstance(node, ast.Assign | ast.AnnAssign) and node.value:
            targets = node.targets if isinstance(node, ast.Assign) else [node.target]
            found |= {target.id: ast.unparse(node.value) for target in targets if isinstance(target, ast.Name)}
    return found
