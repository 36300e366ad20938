"""Reads YAML within limits, and leaves the types of its values to the settings."""

import re
from pathlib import Path
from typing import Any

import yaml

from samestep.data.text import read_text
from samestep.errors import InputError

MAX_FILE_BYTES = 4_000_000
MAX_VALUES = 200_000  # Counted after aliases are expanded, which could otherwise fill the memory.
MAX_DEPTH = 32

# libyaml parses where it is installed. Its composer cannot be extended, so PyYAML's goes first.
_BASES: Any = (
    (yaml.composer.Composer, yaml.CBaseLoader) if yaml.__with_libyaml__ else (yaml.BaseLoader,)
)


class Unquoted(str):
    """Text that was written without quotes, whose type is not known yet."""


def read_yaml(path: Path) -> dict[str, Any]:
    values = parse_yaml(_with_plain_spaces(read_text(path, limit=MAX_FILE_BYTES)), str(path))
    if not isinstance(values, dict):
        raise InputError(f"{path} holds no settings. Write one on each line, as `key: value`.")
    return values


def _with_plain_spaces(text: str) -> str:
    """YAML takes neither the tabs of an editor nor the no-break spaces of a web page."""
    gaps = re.compile(r"(?m)^[ \t\xa0]+|(?<=:)[\t\xa0]+")
    text = gaps.sub(lambda gap: gap[0].replace("\xa0", " "), text)
    level = min(map(len, re.findall(r"(?m)^ +(?=[^\s#])", text)), default=4)
    return gaps.sub(lambda gap: gap[0].expandtabs(min(level, 8)), text)


def parse_yaml(text: str, name: str) -> Any:
    """The one document in `text`. `name` says in messages where the text is from."""
    try:
        documents = [found for found in yaml.load_all(str(text), _Loader) if found != ""]
    except yaml.YAMLError as error:
        mark, problem = getattr(error, "problem_mark", None), getattr(error, "problem", error)
        where = f"{name}, line {mark.line + 1}" if mark else name
        if isinstance(error, _Refused):
            raise InputError(f"{where}: {problem}.") from None
        raise InputError(
            f"{where} is not valid YAML: {problem}. Fix it, or quote the value."
        ) from None
    if len(documents) > 1:
        raise InputError(f"{name} holds several YAML documents. Remove the --- between them.")
    return documents[0] if documents else None


class _Refused(yaml.MarkedYAMLError):
    """The error for YAML that may be valid, but is not taken as settings."""

    def __init__(self, at: Any, problem: str) -> None:
        """`at` is the event or node at fault."""
        super().__init__(problem=problem, problem_mark=at.start_mark)


class _Loader(*_BASES):  # type: ignore[misc]
    """PyYAML's untyped loader, with the limits and `<<`, and without tags or repeated keys."""

    def __init__(self, text: str) -> None:
        _BASES[-1].__init__(self, text)
        self.anchors: dict[str, yaml.Node] = {}
        self._sizes: dict[str | None, int] = {}
        self._values = self._depth = 0

    def compose_node(self, parent: Any, index: Any) -> yaml.Node:
        event, before = self.peek_event(), self._values
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self._sizes:
                raise _Refused(event, f"*{event.anchor} names nothing; quote it if it is text")
            self._values += self._sizes[event.anchor]
        elif event.tag in (None, "!"):
            self._values += 1
            self.anchors.pop(event.anchor, None)  # YAML lets a name be used again.
        else:
            raise _Refused(event, "tags such as !!python are not read; write plain values")
        if self._values > MAX_VALUES or self._depth > MAX_DEPTH:
            raise _Refused(
                event, f"settings are limited to {MAX_VALUES:,} values, {MAX_DEPTH} levels deep"
            )
        self._depth += 1
        node = super().compose_node(parent, index)
        self._depth -= 1
        self._sizes[event.anchor] = self._values - before
        return node

    def construct_scalar(self, node: yaml.ScalarNode) -> str:
        return node.value if node.style else Unquoted(node.value)

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[str, Any]:
        inherited: dict[str, Any] = {}
        own: dict[str, Any] = {}
        for (at, _), (key, value) in zip(node.value, self.construct_pairs(node), strict=True):
            if key == "<<" and isinstance(value, dict):
                inherited |= value
            elif not isinstance(key, str) or key in own:
                raise _Refused(at, f"the key {key!r} is given twice, or is not a name; keep one")
            else:
                own[str(key)] = value
        return inherited | own
