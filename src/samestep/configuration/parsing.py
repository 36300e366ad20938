"""Reads settings as people type them: `key=value` words and YAML files.

Unquoted text is read by the type of its setting, so `1e-3` is a number where one is wanted and
`007` stays as it is where text is.
"""

import difflib
import os
import re
import types
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Union, get_args, get_origin

import pydantic
import yaml

from samestep.data.text import read_text
from samestep.errors import InputError
from samestep.settings import Group, merge

MAX_FILE_BYTES = 4_000_000
MAX_VALUES = 200_000  # Counted after aliases are expanded, which could otherwise fill the memory.
MAX_DEPTH = 32

_NUMBER = re.compile(r"[-+]?(\d[\d_]*\.?\d*|\.\d+)([eE][-+]?\d+)?")
_BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_SEQUENCES = (list, tuple, set, frozenset)


class Text(str):
    """Unquoted text, whose type is not known yet."""


def from_words(words: Iterable[str]) -> list[dict[str, Any]]:
    """A layer for each `key=value`, since their order matters."""
    layers = []
    for word in words:
        key, equals, value = str(word).partition("=")
        if not equals or not key or key.startswith("-"):
            raise InputError(
                f"{word!r} is neither an option nor a setting. Write a setting as key=value, "
                "as in optimizer.lr=1e-3."
            )
        layers.append({key: Text(value)})
    return layers


def from_file(path: Path) -> dict[str, Any]:
    values = _parse_yaml(_with_plain_spaces(read_text(path, limit=MAX_FILE_BYTES)), str(path))
    if not isinstance(values, dict):
        raise InputError(f"{path} holds no settings. Write one on each line, as `key: value`.")
    return values


def _with_plain_spaces(text: str) -> str:
    """YAML takes neither the tabs of an editor nor the no-break spaces of a web page."""
    gaps = re.compile(r"(?m)^[ \t\xa0]+|(?<=:)[\t\xa0]+")
    text = gaps.sub(lambda gap: gap[0].replace("\xa0", " "), text)
    level = min(map(len, re.findall(r"(?m)^ +(?=[^\s#])", text)), default=4)
    return gaps.sub(lambda gap: gap[0].expandtabs(min(level, 8)), text)


def _parse_yaml(text: str, name: str) -> Any:
    """From the parser's events, so that the limits hold before anything is built."""
    anchors: dict[str, tuple[Any, int]] = {}
    count = 0

    def fail(event: Any, problem: str) -> InputError:
        return InputError(f"{name}, line {event.start_mark.line + 1}: {problem}.")

    def children(events: Iterator[Any], depth: int) -> Iterator[tuple[Any, Any]]:
        while not isinstance(event := next(events), yaml.CollectionEndEvent):
            yield event, build(event, events, depth + 1)

    def mapping(events: Iterator[Any], depth: int) -> dict[str, Any]:
        items = list(children(events, depth))
        inherited: dict[str, Any] = {}
        own: dict[str, Any] = {}
        for (event, key), (_, value) in zip(items[::2], items[1::2], strict=True):
            if key == "<<" and isinstance(value, dict):
                inherited |= value
            elif not isinstance(key, str) or key in own:
                raise fail(event, f"the key {key!r} is given twice, or is not a name; keep one")
            else:
                own[str(key)] = value
        return inherited | own

    def build(event: Any, events: Iterator[Any], depth: int) -> Any:
        nonlocal count
        first = count = count + 1
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in anchors:
                raise fail(event, f"*{event.anchor} names nothing; quote it if it is text")
            count += anchors[event.anchor][1]
        if count > MAX_VALUES or depth > MAX_DEPTH:
            raise fail(
                event, f"settings are limited to {MAX_VALUES:,} values, {MAX_DEPTH} levels deep"
            )
        if isinstance(event, yaml.AliasEvent):
            return anchors[str(event.anchor)][0]
        if event.tag not in (None, "!"):
            raise fail(event, "tags such as !!python are not read; write plain values")
        if isinstance(event, yaml.ScalarEvent):
            value: Any = event.value if event.style else Text(event.value)
        elif isinstance(event, yaml.SequenceStartEvent):
            value = [item for _, item in children(events, depth)]
        else:
            value = mapping(events, depth)
        if event.anchor:
            anchors[event.anchor] = value, count - first
        return value

    try:
        events = yaml.parse(str(text), getattr(yaml, "CSafeLoader", yaml.SafeLoader))
        documents = [build(e, events, 0) for e in events if isinstance(e, yaml.NodeEvent)]
    except yaml.YAMLError as error:
        mark, problem = getattr(error, "problem_mark", None), getattr(error, "problem", error)
        where = f"{name}, line {mark.line + 1}" if mark else name
        raise InputError(
            f"{where} is not valid YAML: {problem}. Mend it, or quote the value."
        ) from None
    documents = [document for document in documents if document != ""]
    if len(documents) > 1:
        raise InputError(f"{name} holds several YAML documents. Remove the --- between them.")
    return documents[0] if documents else None


def typed(layer: Mapping[str, Any], group: type[Group], prefix: str = "") -> dict[str, Any]:
    """The layer with dotted keys nested, text given its types, and unknown keys refused."""
    result: dict[str, Any] = {}
    for written, value in layer.items():
        head, _, rest = str(written).partition(".")
        key = _field_name(head, group, prefix, rest)
        annotation = group.model_fields[key].annotation
        inner = next((kind for kind in _options(annotation) if _is_group(kind)), None)
        if inner is not None and isinstance(value, Text) and not rest:
            value = _parse_yaml(value, prefix + key) or {}
        if inner is not None and isinstance(value, Group):
            value = value.model_dump(exclude_unset=True)
        if rest:
            value = {rest: value}
        if inner is not None and isinstance(value, Mapping):
            value = typed(value, inner, f"{prefix}{key}.")
        elif inner is not None and type(None) not in _options(annotation):
            example = f"{prefix}{key}.{next(iter(inner.model_fields))}"
            raise InputError(
                f"{prefix}{key} is a group of settings. Set one of them, as in {example}={value}."
            )
        elif rest and not any(
            (get_origin(kind) or kind) in (dict, Mapping) for kind in _options(annotation)
        ):
            raise InputError(
                f"{prefix}{key} is one setting, not a group, so {prefix}{written} means nothing."
            )
        else:
            value = _value(value, annotation, prefix + key)
        result = merge(result, {key: value}, lengths=not prefix)
    return result


def _field_name(written: str, group: type[Group], prefix: str, rest: str) -> str:
    plain = re.sub(r"[\s-]+", "_", written.strip()).lower()
    for name in (written, plain):
        if name in group.model_fields:
            return name
    keys = list(_all_keys(group))
    wanted = f"{plain}.{rest}".rstrip(".").replace("learning_rate", "lr")
    last = wanted.rpartition(".")[2]
    close = [key for key in keys if key.endswith(f".{last}")]
    close = difflib.get_close_matches(wanted, close or keys, 1, cutoff=0)
    full = f"{prefix}{written}.{rest}".rstrip(".")
    raise InputError(
        f"There is no setting {full!r}. Did you mean {prefix}{close[0]}? `samestep config TARGET` "
        "lists them all."
    )


def _all_keys(group: type[Group]) -> Iterator[str]:
    for name, field in group.model_fields.items():
        if _is_group(field.annotation):
            yield from (f"{name}.{key}" for key in _all_keys(field.annotation))  # type: ignore[arg-type]
        else:
            yield name


def _is_group(kind: Any) -> bool:
    return isinstance(kind, type) and get_origin(kind) is None and issubclass(kind, Group)


def _options(annotation: Any) -> list[Any]:
    """The members of a union, without their constraints."""
    if get_origin(annotation) is Annotated:
        return _options(get_args(annotation)[0])
    if get_origin(annotation) in (Union, types.UnionType):
        return [option for member in get_args(annotation) for option in _options(member)]
    return [annotation]


def _value(value: Any, annotation: Any, key: str) -> Any:
    options = _options(annotation)
    kinds = [get_origin(option) or option for option in options]
    sequence = next((o for o, kind in zip(options, kinds, strict=True) if kind in _SEQUENCES), None)
    if isinstance(value, Text):
        text = value.strip()
        if text.startswith(("[", "{")) and str not in kinds and Path not in kinds:
            value = _parse_yaml(text, key)
        elif sequence is None or _is_null(text, options) or set(kinds) - {*_SEQUENCES, type(None)}:
            return _scalar(value, options, key)
        else:  # One item of text, or several numbers with commas between.
            one = _options((get_args(sequence) or (Any,))[0]) in ([str], [Path])
            value = [value] if one else [Text(item) for item in text.split(",")]
    if isinstance(value, list | tuple):
        items = [item for item in get_args(sequence) if item is not ...] or [Any]
        converted = [_value(v, items[min(i, len(items) - 1)], key) for i, v in enumerate(value)]
        return tuple(converted) if isinstance(value, tuple) else converted
    if isinstance(value, dict):
        item = next(
            (get_args(o)[1] for o in options if len(get_args(o)) == 2 and o is not sequence), Any
        )
        return {name: _value(v, item, key) for name, v in value.items()}
    return value


def _is_null(text: str, options: list[Any]) -> bool:
    literal = any(text in get_args(option) for option in options if get_origin(option) is Literal)
    words = ("null", "~", "") if str in options else ("null", "~", "", "none")
    return not literal and text.lower() in words and (type(None) in options or Any in options)


def _scalar(value: Text, options: list[Any], key: str) -> Any:
    text = value.strip()
    if _is_null(text, options):
        return None
    choices = [c for option in options if get_origin(option) is Literal for c in get_args(option)]
    if matching := [choice for choice in choices if str(choice).lower() == text.lower()]:
        return matching[0]
    if text.lower() in _BOOLEANS and (bool in options or Any in options):
        return _BOOLEANS[text.lower()]
    if float in options and re.fullmatch(r"[-+]?\d+,\d+([eE][-+]?\d+)?", text):
        if re.fullmatch(r"[-+]?[1-9]\d{0,2},\d{3}", text):
            raise InputError(
                f"{key}={text} could have a decimal comma or a thousands mark. Use a point."
            )
        text = text.replace(",", ".")
    if _NUMBER.fullmatch(text) and len(text) < 100 and {int, float, Any} & set(options):
        digits = text.replace("_", "")
        return int(digits) if re.fullmatch(r"[-+]?\d+", digits) else float(digits)
    if Path in options and "\\" in text and not os.path.exists(text):
        return text.replace("\\", "/")  # Typed on Windows.
    return str(value)


def validated(group: type[Group], values: Mapping[str, Any]) -> Any:
    try:
        return group.model_validate(values)
    except pydantic.ValidationError as error:
        raise explained(error, group) from None


def explained(error: pydantic.ValidationError, group: type[Group]) -> InputError:
    keys = set(_all_keys(group))
    problems: dict[str, tuple[str, list[str]]] = {}
    for problem in error.errors():
        path = [str(part) for part in problem["loc"]]
        known = (".".join(path[:n]) for n in range(len(path), 0, -1))
        key = next((name for name in known if name in keys), ".".join(path))
        message = problem["msg"].removeprefix("Value error, ").replace("Input should", "it should")
        if problem["type"] == "missing" and key == ".".join(path):
            head, message = f"The setting {key} is required", f"add {key}=…"
        else:
            head = f"{key}={problem['input']!r:.80} is wrong" if key else "The settings are wrong"
        problems.setdefault(key, (head, []))[1].append(message)
    lines = (f"{head}: {', or '.join(dict.fromkeys(texts))}." for head, texts in problems.values())
    return InputError("\n".join(lines))
