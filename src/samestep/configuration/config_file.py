"""Writes settings as commented YAML, and reads a run's config.yaml back."""

import enum
import os
import textwrap
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import pydantic_core
import yaml

from samestep.configuration.parsing import from_file
from samestep.run.folder import RunFolder
from samestep.settings import Config, Group

_RUN = "${run}"  # Stands for the run folder in a path inside it, so that the folder can move.


def to_yaml(config: Config, task: str, inside: Path | None = None) -> str:
    def portable(path: Path) -> str:
        if inside is not None and path.is_relative_to(inside):
            return f"{_RUN}/{path.relative_to(inside).as_posix()}"
        return str(path)

    return "\n".join([_line("task", task), *_lines(map_paths(config, portable), config)]) + "\n"


def _lines(values: dict[str, Any], group: Group) -> Iterator[str]:
    fields = type(group).model_fields
    own_first = sorted(
        fields, key=lambda name: isinstance(group, Config) and name in Config.model_fields
    )
    for name in own_first:
        yield from (f"# {line}" for line in textwrap.wrap(fields[name].description or "", 96))
        if isinstance(inner := getattr(group, name), Group):
            yield f"{name}:"
            yield from (f"  {line}" for line in _lines(values[name], inner))
        else:
            yield _line(name, values[name])


class _OneLine(yaml.SafeDumper):
    """Quotes all but the plainest text, which a setting of another type could misread."""

    def represent_str(self, text: str) -> yaml.ScalarNode:
        plain = text.isidentifier() and text.isascii() and text.lower() != "none"
        return self.represent_scalar("tag:yaml.org,2002:str", text, style=None if plain else '"')


_OneLine.add_representer(str, _OneLine.represent_str)


def _line(name: str, value: Any) -> str:
    flow = yaml.dump(
        [plain(value)],
        Dumper=_OneLine,
        default_flow_style=True,
        width=2**30,
        allow_unicode=True,
        sort_keys=False,
    )
    return f"{name}: {flow.strip()[1:-1]}"


def plain(value: Any) -> Any:
    """As JSON would give it back."""
    return pydantic_core.to_jsonable_python(value, fallback=str)


def map_paths(value: Any, change: Callable[[Path], Any]) -> Any:
    """Settings as nested dicts, with `change` applied to every path in them."""
    if isinstance(value, Path):
        return change(value)
    if isinstance(value, Group | dict):
        return {key: map_paths(item, change) for key, item in dict(value).items()}
    if isinstance(value, list | tuple) and not isinstance(value, enum.Enum):
        return [map_paths(item, change) for item in value]
    return value


def absolute(path: Path) -> Path:
    """Without following links, which may lead elsewhere on another node."""
    return Path(os.path.abspath(path.expanduser()))


def read_saved(folder: RunFolder) -> dict[str, Any]:
    def in_place(value: Any) -> Any:
        if isinstance(value, str) and value.startswith(f"{_RUN}/"):
            return str(folder.path / value.removeprefix(f"{_RUN}/"))
        if isinstance(value, dict):
            return {key: in_place(item) for key, item in value.items()}
        return [in_place(item) for item in value] if isinstance(value, list) else value

    saved = in_place(from_file(folder.config))
    saved.pop("task", None)
    return saved
