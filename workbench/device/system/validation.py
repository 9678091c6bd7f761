"""Turn what users typed into checked values, or into one message that names the cause."""

import inspect
from collections.abc import Callable, Collection
from typing import Any, TypeVar

from pydantic import BaseModel, BeforeValidator, ValidationError

from workbench.device.system.errors import InputError, unknown

MAX_PROBLEMS = 10  # in one message

Function = TypeVar("Function", bound=Callable[..., Any])
Checked = TypeVar("Checked", bound=BaseModel)


def one_of(kind: str, known: Collection[str]) -> BeforeValidator:
    """For a field that takes one of these names, in any case."""

    def check(name: Any) -> str:
        if str(name).lower() not in known:
            raise unknown(kind, str(name), known)
        return str(name).lower()

    return BeforeValidator(check)


def documented_by(options: type[BaseModel]) -> Callable[[Function], Function]:
    """Shows a function's `**options` as that model's fields, with their meanings, to `help` and to Shift-Tab."""

    def decorate(function: Any) -> Any:
        signature = inspect.signature(function)
        fields = sorted(options.model_fields.items(), key=lambda item: item[0] not in options.__annotations__)
        own = [each.replace(annotation=each.empty) for each in signature.parameters.values()][:-1]
        named = [
            inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=field.default)
            for name, field in fields
            if name not in signature.parameters
        ]
        function.__signature__ = signature.replace(parameters=own + named)
        meanings = "\n".join(f"{name}: {field.description}" for name, field in fields)
        function.__doc__ = f"{inspect.getdoc(function)}\n\n{meanings}"
        return function

    return decorate


def validated(kind: type[Checked], fields: dict[str, Any], source: str = "") -> Checked:
    prefix = f"{source}: " if source else ""
    for name in fields:
        if name not in kind.model_fields:
            raise InputError(f"{prefix}{unknown('parameter', name, kind.model_fields)}")
    try:
        return kind.model_validate(fields)
    except ValidationError as error:
        raise InputError(prefix + " ".join(dict.fromkeys(map(_sentence, error.errors()[:MAX_PROBLEMS])))) from None


def _sentence(problem: Any) -> str:
    if isinstance(cause := problem.get("ctx", {}).get("error"), InputError):
        return str(cause)
    if problem["type"] == "missing" and len(problem["loc"]) == 1:
        return f"{problem['loc'][0]} is missing."
    return f"{problem['loc'][0]}: {problem['msg']}, not {problem['input']!r:.80}."
