"""YAML as people type it."""

from typing import Any, ClassVar

import yaml

from workbench.system.errors import InputError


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
        pasted = b":\xc2\xa0" in (content.encode() if isinstance(content, str) else content)
        cause = "a colon is followed by a no-break space, as in text from a web page." if pasted else error
        raise InputError(f"{source} is not valid YAML in UTF-8 or UTF-16: {cause}") from None
