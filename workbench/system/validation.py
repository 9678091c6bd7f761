"""Turn what users typed into checked values, or into one message that names the cause."""

import inspect
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any, ClassVar, TypeVar

import yaml
from pydantic import BaseModel, BeforeValidator, ValidationError

from workbench.system.errors import InputError, unknown

MAX_YAML_BYTES = 1_000_000

Function = TypeVar("Function", bound=Callable[..., Any])
Checked = TypeVar("Checked", bound=BaseModel)


class _TextLoader(yaml.SafeLoader):
    """Leaves plain values as text for pydantic to type, so that classes named `no` or `007` keep their names."""

    yaml_implicit_resolvers: ClassVar[dict] = {  # type: ignore[misc]
        first: [rule for rule in rules if rule[0].endswith(":null")]
        for first, rules in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict:
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                raise yaml.MarkedYAMLError(problem=f"{key.value!r} is given twice", problem_mark=key.start_mark)
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)


def parse_yaml(content: str | bytes, source: str) -> Any:
    try:
        # A few nested aliases can stand for gigabytes.
        if sum(isinstance(token, yaml.AliasToken) for token in yaml.scan(content)) > 20:
            raise InputError(f"{source} has more than 20 YAML aliases.")
        return yaml.load(content, _TextLoader)
    except (yaml.YAMLError, RecursionError) as error:
        raise InputError(f"{source} is not valid YAML in UTF-8 or UTF-16: {error}") from None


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
        raise InputError(prefix + " ".join(dict.fromkeys(map(_sentence, error.errors())))) from None


def _sentence(problem: Any) -> str:
    if isinstance(cause := problem.get("ctx", {}).get("error"), InputError):
        return str(cause)
    if problem["type"] == "missing" and len(problem["loc"]) == 1:
        return f"{problem['loc'][0]} is missing."
    return f"{problem['loc'][0]}: {problem['msg']}, not {problem['input']!r:.80}."
