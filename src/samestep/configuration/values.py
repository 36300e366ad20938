"""A config as plain values: its paths, the settings that decide what is computed, their digest."""

import enum
import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pydantic_core
import xxhash

from samestep.settings import Config, Group, flatten


def plain(value: Any) -> Any:
    """As JSON would give it back, and the same in every process."""
    if isinstance(value, set | frozenset) and not all(isinstance(v, int | float) for v in value):
        return sorted(map(plain, value), key=json.dumps)  # Each process has its own order of text.
    if isinstance(value, dict):
        return {_plain_key(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple) and not isinstance(value, enum.Enum):
        return [plain(item) for item in value]
    return pydantic_core.to_jsonable_python(
        str(value) if isinstance(value, Path) else value, fallback=str
    )


def _plain_key(key: Any) -> str:
    """pydantic refuses a key, as it does a path, with the bytes of a name that is not UTF-8."""
    if type(key) is str:
        return key
    return next(iter(pydantic_core.to_jsonable_python({key: None}, fallback=str)))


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


def computed(config: Group) -> dict[str, Any]:
    """The settings that decide what is computed, by dotted key."""
    return {key: plain(value) for key, value in flatten(config, computed_only=True).items()}


def computed_changes(old: Group, new: Group) -> dict[str, Any]:
    """Those of `new`'s computed settings that differ from `old`'s."""
    was = computed(old)
    return {key: now for key, now in computed(new).items() if now != was.get(key)}


def config_digest(config: Config, base: type[Config]) -> str:
    """Names what is computed, by the settings that differ from the defaults of `base`.

    Defaults are left out so that a new setting in a new release does not rename old runs.
    """
    required = {name: None for name, field in base.model_fields.items() if field.is_required()}
    defaults = computed(base.model_construct(**required))
    return digest({k: v for k, v in computed(config).items() if v != defaults.get(k, ...)})


def digest(value: Any) -> str:
    """Eight hex digits for a JSON value. They are part of folder names, so they never change."""
    return xxhash.xxh3_64_hexdigest(json.dumps(value, sort_keys=True).encode())[:8]
