"""Reads YAML within limits, and leaves the types of its values to the settings."""

import re
from pathlib import Path
from typing import Any, NamedTuple

import yaml
from yaml.composer import Composer

from samestep.data.text import read_text
from samestep.errors import InputError

MAX_FILE_BYTES = 4_000_000
MAX_VALUES = 200_000
MAX_DEPTH = 32

# libyaml parses where it is installed. Its composer cannot be extended, so PyYAML's goes first.
_LIBYAML: Any = yaml.CBaseLoader if yaml.__with_libyaml__ else yaml.BaseLoader

_GAPS = r"(?m)^[ \t\xa0]+|(?<=:)[\t\xa0]+"
_QUOTED = r"""(?<![^\s\[{,])(?:"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')"""


class Unquoted(str):
    """Text that was written without quotes, whose type is not known yet."""


def read_yaml(path: Path) -> dict[str, Any]:
    text = read_text(path, limit=MAX_FILE_BYTES)
    try:
        values = parse_yaml(text, str(path))
        is_sound = not _has_pasted_spaces(values)
    except InputError:
        is_sound = False
    if not is_sound:
        values = parse_yaml(_with_plain_spaces(text), str(path))
    if not isinstance(values, dict):
        raise InputError(f"{path} holds no settings. Write one on each line, as `key: value`.")
    return values


def _has_pasted_spaces(value: Any) -> bool:
    if isinstance(value, dict):
        return "\xa0" in "".join(value) or _has_pasted_spaces(list(value.values()))
    if isinstance(value, list):
        return any(map(_has_pasted_spaces, value))
    return isinstance(value, Unquoted) and "\xa0" in value


def _with_plain_spaces(text: str) -> str:
    """YAML takes neither the tabs of an editor nor the no-break spaces of a web page."""
    gaps = re.compile(f"{_GAPS}|({_QUOTED})")
    text = gaps.sub(lambda gap: gap[1] or gap[0].replace("\xa0", " "), text)
    level = min(map(len, re.findall(r"(?m)^ +(?=[^\s#])", text)), default=4)
    return gaps.sub(lambda gap: gap[1] or gap[0].expandtabs(min(level, 8)), text)


def parse_yaml(text: str, name: str) -> Any:
    """The one document in `text`. `name` says in messages where the text is from."""
    # libyaml refuses the surrogates that stand for the bytes of a name that is not UTF-8.
    loader = _PythonLoader if re.search(r"\\uDC[89A-F]|[\udc80-\udcff]", text) else _FastLoader
    try:
        documents = [found for found in yaml.load_all(str(text), loader) if found != ""]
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


class _Size(NamedTuple):
    """What a node holds once its aliases are expanded, which could fill the memory or the stack."""

    values: int
    characters: int
    depth: int


class _Loader(Composer):
    """Gives PyYAML's untyped loaders the limits and `<<`, and refuses tags and repeated keys."""

    parser: Any
    peek_event: Any
    construct_pairs: Any

    def __init__(self, text: str) -> None:
        self.parser.__init__(self, text)
        self.anchors: dict[Any, yaml.Node] = {}
        self._sizes: dict[str | None, _Size] = {}
        self._values = self._characters = self._depth = self._deepest = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        event = self.peek_event()
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self._sizes:
                raise _Refused(event, f"*{event.anchor} names nothing; quote it if it is text")
            self._count(event, self._sizes[event.anchor])
            return super().compose_node(parent, index)
        if event.tag not in (None, "!"):
            raise _Refused(event, "tags such as !!python are not read; write plain values")
        for named in self.anchors, self._sizes:
            named.pop(event.anchor, None)  # YAML lets a name be used again.
        values, characters, deepest = self._values, self._characters, self._deepest
        self._deepest = 0
        self._count(event, _Size(1, len(getattr(event, "value", "")), 0))
        self._depth += 1
        node = super().compose_node(parent, index)
        self._depth -= 1
        self._sizes[event.anchor] = _Size(
            self._values - values, self._characters - characters, self._deepest - self._depth
        )
        self._deepest = max(self._deepest, deepest)
        return node

    def _count(self, event: Any, size: _Size) -> None:
        self._values += size.values
        self._characters += size.characters
        self._deepest = max(self._deepest, self._depth + size.depth)
        for count, limit, unit in (
            (self._values, MAX_VALUES, "values"),
            (self._characters, MAX_FILE_BYTES, "characters"),
            (self._deepest, MAX_DEPTH, "levels deep"),
        ):
            if count > limit:
                raise _Refused(
                    event,
                    f"settings are limited to {limit:,} {unit}, where an alias counts as all that "
                    "it stands for; keep large data in a file of its own",
                )

    def construct_scalar(self, node: yaml.ScalarNode) -> str:
        return node.value if node.style else Unquoted(node.value)

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[str, Any]:
        inherited: dict[str, Any] = {}
        own: dict[str, Any] = {}
        for (at, _), (key, value) in zip(node.value, self.construct_pairs(node), strict=True):
            if key == "<<" and isinstance(key, Unquoted):
                # Of several mappings, the earlier wins.
                for mapping in reversed(value) if isinstance(value, list) else [value]:
                    if not isinstance(mapping, dict):
                        raise _Refused(at, "<< takes a mapping or a list of them, as in <<: *name")
                    inherited |= mapping
            elif not isinstance(key, str) or key in own:
                raise _Refused(at, f"the key {key!r} is given twice, or is not a name; keep one")
            else:
                own[str(key)] = value
        return inherited | own


class _PythonLoader(_Loader, yaml.BaseLoader):  # type: ignore[misc]
    parser = yaml.BaseLoader


class _FastLoader(_Loader, _LIBYAML):  # type: ignore[misc]
    parser = _LIBYAML
