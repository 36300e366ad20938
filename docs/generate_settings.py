"""Prints docs/settings.md from the code. `make docs` writes it, and a test keeps it current."""

import json
from collections.abc import Iterable, Iterator
from importlib.metadata import distribution
from typing import Any

import pydantic_core

from samestep import Config, Free, Group
from samestep.configuration.yaml_reader import MAX_DEPTH, MAX_FILE_BYTES, MAX_VALUES

INTRODUCTION = f"""\
# Settings

<!-- Written by `make docs`. Edit generate_settings.py or the settings' docstrings. -->

The task's defaults come first, then the preset, then a YAML file, then `key=value` words. Groups
merge key by key. An unknown key is refused, with the nearest valid one.

```bash
samestep config examples/digits.py:Digits optimizer.lr=3e-3 > digits.yaml
samestep train digits.yaml schedule.warmup=10%
```

| Kind | Written as |
| --- | --- |
| A duration | `500` (steps), `3ep` (epochs) or `10%` (of the run) |
| A time | `90s`, `10min`, `1h30min` |
| A list | `[0.9,0.95]`, or for numbers `0.9,0.95` |
| Nothing | `null` |

A value is parsed by the type of its setting, so `1e-3` is a number in a numeric setting and `007`
stays `007` in a text one. Relative paths start from the working folder, also in a YAML file.

A file may use anchors and `<<`, but no tags. An alias counts as all that it stands for, towards the
limits of {MAX_FILE_BYTES // 10**6} MB, {MAX_VALUES:,} values and {MAX_DEPTH} levels.

The defaults below are the engine's. A task or a preset may have others: `samestep config TARGET`
prints the ones that apply."""


def page() -> str:
    fields = Config.model_fields
    parts = [INTRODUCTION]
    for title, text, free in (
        ("What is computed", "A run keeps these. Only its length may grow.", False),
        ("How it is run", "These may change at a resume.", True),
    ):
        names = [name for name in fields if (Free in fields[name].metadata) == free]
        groups = [name for name in names if isinstance(fields[name].default, Group)]
        parts += [f"## {title}", text, table(Config, [n for n in names if n not in groups])]
        for name in groups:
            parts += [f"### {name}", table(Config, [name])]
    parts += ["## The recipes' own settings", "Those marked † may change at a resume."]
    listed: dict[str, dict[str, list[str]]] = {}
    for entry in distribution("samestep").entry_points.select(group="samestep.tasks"):
        task = entry.load()
        own = [name for name in task.Config.model_fields if name not in fields]
        presets = ", ".join(f"`{name}`" for name in task.presets)
        parts += [f"### {entry.name}", f"Presets: {presets}."]
        # A later stage, such as audio.classify, shares many settings with the first.
        first = entry.name.partition(".")[0]
        lines = {name: list(rows(task.Config, [name], None, "", True)) for name in own}
        shared = [name for name in own if lines[name] == listed.get(first, {}).get(name)]
        if shared:
            parts += [f"As in [{first}](#{first}): {', '.join(f'`{name}`' for name in shared)}."]
        parts += [table(task.Config, [name for name in own if name not in shared], mark=True)]
        listed[entry.name] = lines
    return "\n\n".join(parts) + "\n"


def table(kind: type[Group], names: Iterable[str], mark: bool = False) -> str:
    head = ["| Setting | Default | |", "| --- | --- | --- |"]
    return "\n".join([*head, *rows(kind, names, None, "", mark)])


def rows(
    kind: type[Group], names: Iterable[str], values: Group | None, prefix: str, mark: bool
) -> Iterator[str]:
    for name in names:
        field = kind.model_fields[name]
        value = getattr(values, name) if values else field.get_default(call_default_factory=True)
        if isinstance(value, Group):
            yield from rows(type(value), type(value).model_fields, value, f"{prefix}{name}.", mark)
            continue
        default = "required" if field.is_required() else f"`{shown(value)}`"
        text = " ".join((field.description or "").split()).replace("|", "\\|").replace("<", "\\<")
        dagger = " †" if mark and Free in field.metadata else ""
        yield f"| `{prefix}{name}`{dagger} | {default} | {text} |"


def shown(value: Any) -> str:
    return json.dumps(pydantic_core.to_jsonable_python(value)).replace('"', "")


if __name__ == "__main__":
    print(page(), end="")
