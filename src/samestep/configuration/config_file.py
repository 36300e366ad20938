"""Settings files, a run's config.yaml among them: written as commented YAML, and read back."""

import re
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from samestep.configuration.layers import validated
from samestep.configuration.parsing import InRun, typed
from samestep.configuration.values import map_paths, plain
from samestep.configuration.yaml_reader import read_yaml
from samestep.data.text import read_text
from samestep.run.folder import RunFolder
from samestep.settings import Config, Group, Unasked

_RUN = "${run}"  # Stands for the run folder in a path inside it, so that the folder can move.
_UNASKED = "  # the default"  # Only with this mark is a value read back as `Unasked`.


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
            yield _line(name, values[name]) + _UNASKED * isinstance(inner, Unasked)


class _OneLine(yaml.SafeDumper):
    """A dumper that quotes all but the plainest text, which another type could misread."""

    def represent_str(self, text: str) -> yaml.ScalarNode:
        plain = re.fullmatch(r"[a-z_][a-z0-9_]*", text) and text != "none"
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


def read_file(path: Path) -> tuple[Any, dict[str, Any]]:
    """What a settings file gives as `task`, and its settings."""

    def in_place(value: Any) -> Any:
        if isinstance(value, str) and value.startswith(f"{_RUN}/"):
            return InRun(path.parent / value.removeprefix(f"{_RUN}/"), written=value)
        if isinstance(value, dict):
            return {key: in_place(item) for key, item in value.items()}
        return [in_place(item) for item in value] if isinstance(value, list) else value

    settings, folder = read_yaml(path), RunFolder(path.parent)
    task, evaluation = settings.pop("task", None), settings.get("evaluate")
    best = Config.model_fields["evaluate"].default.best
    is_default = isinstance(evaluation, dict) and evaluation.get("best") == best
    if is_default and _line("best", best) + _UNASKED in read_text(path):
        settings["evaluate"]["best"] = best
    return task, in_place(settings) if path == folder.config and folder.exists() else settings


def saved_config(folder: RunFolder, kind: type[Config]) -> Config:
    """A run's settings as they stand in its config.yaml."""
    return validated(kind, typed(read_file(folder.config)[1], kind))
