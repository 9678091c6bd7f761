"""Turn what users typed into checked values, or into one message that names the cause."""

import inspect
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, BeforeValidator, ValidationError

from workbench.system.errors import InputError, unknown

MAX_YAML_BYTES = 1_000_000
MAX_PROBLEMS = 10  # in one message

Function = TypeVar("Function", bound=Callable[..., Any])
Checked = TypeVar("Checked", bound=BaseModel)


def parse_yaml(content: str | bytes, source: str) -> Any:
    from workbench.system import yaml_text  # late, because a device does without PyYAML

    return yaml_text.parse_yaml(content, source)


def read_yaml(path: Path) -> dict[str, Any]:
    if not path.is_file():
        raise InputError(f"There is no file {path}.")
    if path.stat().st_size > MAX_YAML_BYTES:
        raise InputError(f"{path} is larger than the limit of {MAX_YAML_BYTES:,} bytes for a YAML file.")
    fields = parse_yaml(path.read_bytes(), str(path))
    if not isinstance(fields, dict):
        raise InputError(f"{path} must hold lines of the form `name: value`.")
    return {str(name): value for name, value in fields.items()}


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


def check_names(kind: type[BaseModel], fields: dict[str, Any], source: str = "") -> None:
    for name in fields:
        if name not in kind.model_fields:
            raise InputError(": ".join(filter(None, [source, str(unknown("parameter", name, kind.model_fields))])))


def validated(kind: type[Checked], fields: dict[str, Any], source: str = "") -> Checked:
    check_names(kind, fields, source)
    prefix = f"{source}: " if source else ""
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
