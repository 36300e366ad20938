"""Reads settings as people type them, in `key=value` words and in YAML.

Unquoted text is read by the type of its setting, so `1e-3` is a number where one is wanted and
`007` stays as it is where text is.
"""

import difflib
import enum
import os
import re
import types
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from samestep.configuration.yaml_reader import Unquoted, parse_yaml
from samestep.errors import InputError
from samestep.settings import Group, merge

SettingsLayer = Mapping[str, Any]

_NUMBER = re.compile(r"[-+]?(\d[\d_]*\.?\d*|\.\d+)([eE][-+]?\d+)?")
_BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_SEQUENCES = (list, tuple, set, frozenset)


class InRun(str):
    """A path that config.yaml gives from the run's folder, unless its setting is one of text."""

    written: str

    def __new__(cls, path: Path, written: str) -> "InRun":
        text = super().__new__(cls, path)
        text.written = written
        return text


def from_words(words: Iterable[str]) -> list[SettingsLayer]:
    """A layer for each `key=value`, since their order matters."""
    layers: list[SettingsLayer] = []
    for word in words:
        key, equals, value = str(word).partition("=")
        if not equals or not key or key.startswith("-"):
            raise InputError(
                f"{word!r} is neither an option nor a setting. Write a setting as key=value, "
                "as in optimizer.lr=1e-3."
            )
        layers.append({key: Unquoted(value)})
    return layers


def typed(layer: SettingsLayer, group: type[Group], prefix: str = "") -> dict[str, Any]:
    """The layer with dotted keys nested, text given its types, and unknown keys refused."""
    result: dict[str, Any] = {}
    for written, value in layer.items():
        head, _, rest = str(written).partition(".")
        key = _field_name(head, group, prefix, rest)
        annotation = group.model_fields[key].annotation
        inner = next((kind for kind in _options(annotation) if _is_group(kind)), None)
        if inner is not None and isinstance(value, Unquoted) and not rest:
            value = parse_yaml(value, prefix + key) or {}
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


def guess_types(layer: SettingsLayer) -> dict[str, Any]:
    """Without the task's settings to go by, text that reads as a number, boolean or null is one."""
    return {key: _value(value, Any, key) for key, value in layer.items()}


def _field_name(written: str, group: type[Group], prefix: str, rest: str) -> str:
    plain = re.sub(r"[\s-]+", "_", written.strip()).lower()
    for name in (written, plain):
        if name in group.model_fields:
            return name
    keys = list(all_keys(group))
    wanted = f"{plain}.{rest}".rstrip(".").replace("learning_rate", "lr")
    last = wanted.rpartition(".")[2]
    close = [key for key in keys if key.endswith(f".{last}")]
    close = difflib.get_close_matches(wanted, close or keys, 1, cutoff=0)
    full = f"{prefix}{written}.{rest}".rstrip(".")
    raise InputError(
        f"There is no setting {full!r}. Did you mean {prefix}{close[0]}? `samestep config TARGET` "
        "lists them all."
    )


def all_keys(group: type[Group]) -> Iterator[str]:
    for name, field in group.model_fields.items():
        if _is_group(field.annotation):
            yield from (f"{name}.{key}" for key in all_keys(field.annotation))  # type: ignore[arg-type]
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
    if isinstance(value, InRun):
        return value.written if str in kinds and Path not in kinds else str(value)
    if isinstance(value, Unquoted):
        text = value.strip()
        if text.startswith(("[", "{")) and str not in kinds and Path not in kinds:
            value = parse_yaml(text, key)
        elif sequence is None or _is_null(text, options) or set(kinds) - {*_SEQUENCES, type(None)}:
            return _scalar(value, options, key)
        else:  # One item of text, or several numbers with commas between.
            one = _options((get_args(sequence) or (Any,))[0]) in ([str], [Path])
            value = [value] if one else [Unquoted(item) for item in text.split(",")]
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


def _choices(option: Any) -> list[Any]:
    if isinstance(option, enum.EnumType):
        return [member.value for member in option]  # type: ignore[var-annotated]
    return list(get_args(option)) if get_origin(option) is Literal else []


def _spells(text: str, choice: Any) -> bool:
    if isinstance(choice, float) and _NUMBER.fullmatch(text):
        return float(text.replace("_", "")) == choice
    return str(choice).lower() == text.lower()


def _scalar(value: Unquoted, options: list[Any], key: str) -> Any:
    text = value.strip()
    if _is_null(text, options):
        return None
    choices = [choice for option in options for choice in _choices(option)]
    if matching := [choice for choice in choices if _spells(text, choice)]:
        return text if text in matching else matching[0]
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
    if re.fullmatch(r"[-+]?\.inf|\.nan", text) and {float, Any} & set(options):
        return float(text.replace(".", ""))
    if Path in options and "\\" in text and not os.path.exists(text):
        return text.replace("\\", "/")  # Typed on Windows.
    return str(value)
