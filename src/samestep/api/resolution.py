"""From a target and what the user gave to a task's class and its settings."""

import json
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import pydantic
import xxhash

from samestep.api import targets
from samestep.api.targets import Target
from samestep.configuration.config_file import absolute, map_paths, plain, read_saved
from samestep.configuration.parsing import from_file, from_words, typed, validated
from samestep.errors import InputError
from samestep.run.folder import RunFolder
from samestep.settings import Config, Group, flatten, merge
from samestep.task import Task

TargetLike = str | os.PathLike[str] | type[Task]
Layer = Mapping[str, Any]

# Classes that were given as objects, for runs of this process: they may not be importable.
_given: dict[Path, Target] = {}


@dataclass(frozen=True)
class Request:
    target: Target
    config: Config
    """Its paths are absolute."""
    saved: bool = False
    """The target was a run folder, so the settings have been through the task's `resolve`."""

    @property
    def folder(self) -> RunFolder:
        """The one that is named, or the default for what is computed."""
        default = Path("runs", f"{self.target.name}-{self.digest}")
        return RunFolder(absolute(self.config.run or default))

    @property
    def digest(self) -> str:
        # Defaults are left out, so that a new setting in a new release does not rename old runs.
        defaults = _defaults(self.target.kind.Config if self.target.is_recipe else Config)
        differing = {
            k: v for k, v in computed(self.config).items() if k not in defaults or v != defaults[k]
        }
        return xxhash.xxh3_64_hexdigest(json.dumps(differing, sort_keys=True).encode())[:8]

    def changed(self, **changes: Any) -> "Request":
        return replace(self, config=self.config.replace(**changes))

    def remember_class(self) -> None:
        _given[self.folder.path] = self.target


def computed(config: Group) -> dict[str, Any]:
    """The settings that decide what is computed, by dotted key."""
    return {key: plain(value) for key, value in flatten(config, computed_only=True).items()}


def _defaults(kind: type[Config]) -> dict[str, Any]:
    required = {name: None for name, field in kind.model_fields.items() if field.is_required()}
    return computed(kind.model_construct(**required))


def layers_of(words: Iterable[str], settings: Layer) -> list[Layer]:
    return [*from_words(words), settings]


def request(target: TargetLike, layers: Sequence[Layer], *, complete: bool = True) -> Request:
    """Defaults, then the preset, then a YAML file, then `layers`.

    Unless `complete`, required settings may be missing, and are None.
    """
    targets.refuse_during_import()
    if not isinstance(target, str | os.PathLike):
        return _request(targets.of_class(target), layers, complete)
    path, name = absolute(Path(target)), os.fspath(target)
    if name.lower().endswith((".yaml", ".yml")):
        in_run = path.name == "config.yaml" and RunFolder(path.parent).exists()
        values = read_saved(RunFolder(path.parent)) if in_run else from_file(path)
        reference = from_file(path).get("task") if in_run else values.pop("task", None)
        if not reference or not isinstance(reference, str):
            raise InputError(
                f"{path} names no task. Add a line such as `task: audio` or `task: file.py:Class`."
            )
        beside = (path.parent / reference.rpartition(":")[0]).is_file()
        found = targets.find(
            reference.strip(), path.parent / "code", path.parent if beside else Path()
        )
        return _request(found, [values, *layers], complete)
    if name not in targets.recipes() and (path.is_dir() or os.sep in name) and ".py:" not in name:
        return saved_request(path, layers)
    return _request(targets.find(name), layers, complete)


def saved_request(
    run: str | os.PathLike[str], layers: Sequence[Layer] = (), task: type[Task] | None = None
) -> Request:
    """The settings of an existing run, with `layers` over them."""
    targets.refuse_during_import()
    folder = RunFolder(absolute(Path(run))).require()
    reference = folder.read_record().task
    target = targets.of_class(task) if task else _given.get(folder.path)
    if target is None or (task is None and target.reference != reference):
        target = targets.find(reference, folder.code)
    saved = typed(read_saved(folder), target.kind.Config) | {"run": folder.path}
    return replace(_request(target, layers, True, saved), saved=True)


def _request(
    target: Target, layers: Sequence[Layer], complete: bool, base: Layer | None = None
) -> Request:
    kind = target.kind.Config
    given: dict[str, Any] = {}
    for layer in layers:
        given = merge(given, typed(layer, kind))
    name = given.get("preset", None if base else kind.model_fields["preset"].default)
    if name is not None and name not in target.kind.presets:
        known = ", ".join(target.kind.presets) or "none"
        raise InputError(f"{target.name} has no preset {name!r}. Its presets: {known}.")
    preset = typed(target.kind.presets[name], kind) if name is not None else {}
    values = merge(merge(base or {}, preset), given)
    if not complete:
        required = [key for key, field in kind.model_fields.items() if field.is_required()]
        if missing := [key for key in required if values.get(key) is None]:
            optional: Any = {
                key: (Any, pydantic.Field(None, description=kind.model_fields[key].description))
                for key in missing
            }
            kind = pydantic.create_model(kind.__name__, __base__=kind, **optional)
    return Request(target, validated(kind, map_paths(validated(kind, values), absolute)))


def config(target: TargetLike, /, *words: str, **settings: Any) -> Any:
    """The settings that `train` would start from. A required one that is not given is None."""
    return request(target, layers_of(words, settings), complete=False).config
