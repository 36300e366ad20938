"""Layers of settings in, one frozen config out."""

from collections.abc import Mapping, Sequence
from typing import Any

import pydantic

from samestep.configuration.parsing import SettingsLayer, all_keys, typed
from samestep.configuration.values import absolute, map_paths
from samestep.errors import InputError
from samestep.settings import Config, Group, merge


def build(
    kind: type[Config],
    layers: Sequence[SettingsLayer],
    *,
    task: str,
    presets: Mapping[str, SettingsLayer],
    saved: SettingsLayer | None = None,
    complete: bool = True,
) -> Config:
    """The defaults of `kind`, then a run's `saved` settings, then the preset, then `layers`.

    task: its name, for messages.
    complete: if false, required settings may be missing, and are None.
    """
    given: dict[str, Any] = {}
    for layer in layers:
        given = merge(given, typed(layer, kind))
    # Saved settings have their preset in them already.
    name = given.get("preset", None if saved else kind.model_fields["preset"].default)
    if name is not None and name not in presets:
        known = ", ".join(presets) or "none"
        raise InputError(f"{task} has no preset {name!r}. Its presets: {known}.")
    preset = {} if name is None else presets[name]
    values = merge(merge(typed(saved or {}, kind), typed(preset, kind)), given)
    if not complete:
        kind = _allowing_missing(kind, values)
    return with_absolute_paths(kind, validated(kind, values))


def _allowing_missing(kind: type[Config], values: SettingsLayer) -> type[Config]:
    optional: Any = {
        key: (Any, pydantic.Field(None, description=field.description))
        for key, field in kind.model_fields.items()
        if field.is_required() and values.get(key) is None
    }
    if not optional:
        return kind
    lenient: Any = pydantic.create_model(kind.__name__, __base__=kind, **optional)
    # A data worker that is spawned cannot import this class.
    lenient.__reduce__ = lambda config: (_incomplete, (kind, dict(config)))
    return lenient


def _incomplete(kind: type[Config], values: SettingsLayer) -> Config:
    return _allowing_missing(kind, values).model_validate(values)


def with_absolute_paths(kind: type[Config], config: Config) -> Config:
    """A step of its own, because only validation tells which values are paths."""
    return validated(kind, map_paths(config, absolute))


def validated(group: type[Group], values: SettingsLayer) -> Any:
    try:
        return group.model_validate(values)
    except pydantic.ValidationError as error:
        raise explained(error, group) from None


def explained(error: pydantic.ValidationError, group: type[Group]) -> InputError:
    keys = set(all_keys(group))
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
