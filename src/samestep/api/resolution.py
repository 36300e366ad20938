"""From a target and what the user gave to a task's class and its settings."""

import inspect
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from samestep.api import targets
from samestep.api.targets import Target
from samestep.configuration.config_file import read_file
from samestep.configuration.grid import Grid, points
from samestep.configuration.layers import build
from samestep.configuration.parsing import SettingsLayer, from_words
from samestep.configuration.values import absolute, config_digest, digest
from samestep.errors import InputError
from samestep.optim.schedules import Schedule
from samestep.run.folder import RunFolder
from samestep.settings import Config
from samestep.task import Task

TargetLike = str | os.PathLike[str] | type[Task]

# Classes that were given as objects, for runs of this process: they may not be importable.
_given: dict[Path, Target] = {}


@dataclass(frozen=True)
class Request:
    """A task with its settings: what a command was asked to run."""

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
        base = self.target.kind.Config if self.target.is_recipe else Config
        return config_digest(self.config, base)

    @property
    def missing(self) -> list[str]:
        """The required settings that an incomplete request lacks."""
        return [key for key in _required(self.target.kind) if getattr(self.config, key) is None]

    def changed(self, **changes: Any) -> "Request":
        return replace(self, config=self.config.replace(**changes))

    @property
    def has_given_class(self) -> bool:
        return self.folder.path in _given

    def remember_class(self) -> None:
        _given[self.folder.path] = self.target


def layers_of(words: Iterable[str], settings: SettingsLayer) -> list[SettingsLayer]:
    return [*from_words(words), settings]


def request(
    target: TargetLike, layers: Sequence[SettingsLayer], *, complete: bool = True
) -> Request:
    """Defaults, then the preset, then a YAML file, then `layers`.

    Unless `complete`, required settings may be missing, and are None.
    """
    targets.refuse_during_import()
    if not isinstance(target, str | os.PathLike):
        return _request(targets.of_class(target), layers, complete)
    path, name = absolute(Path(target)), os.fspath(target)
    if name.lower().endswith((".yaml", ".yml")):
        reference, values = read_file(path)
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
        if complete:
            RunFolder(path).require().refuse_if_imported()
        return saved_request(path, layers)
    return _request(targets.find(name), layers, complete)


def saved_request(
    run: str | os.PathLike[str],
    layers: Sequence[SettingsLayer] = (),
    task: type[Task] | None = None,
) -> Request:
    """The settings of an existing run, with `layers` over them."""
    targets.refuse_during_import()
    folder = RunFolder(absolute(Path(run))).require()
    record = folder.read_record()
    reference = record.task
    target = targets.of_class(task) if task else _given.get(folder.path)
    if target is None or (task is None and target.reference != reference):
        target = targets.find(reference, folder.code)
    saved = read_file(folder.config)[1] | {"run": folder.path}
    if record.imported:  # It may have come without its required settings, such as the data.
        unset = {key for key in _required(target.kind) if saved.get(key) == "null"}
        saved = {key: value for key, value in saved.items() if key not in unset}
    return _request(target, layers, complete=not record.imported, saved=saved)


def _required(kind: type[Task]) -> list[str]:
    return [key for key, field in kind.Config.model_fields.items() if field.is_required()]


def _request(
    target: Target,
    layers: Sequence[SettingsLayer],
    complete: bool = True,
    saved: SettingsLayer | None = None,
) -> Request:
    kind = target.kind
    settings = build(
        kind.Config, layers, task=target.name, presets=kind.presets, saved=saved, complete=complete
    )
    return Request(target, settings, saved=saved is not None)


def expand(target: TargetLike, grid: Grid, layers: Sequence[SettingsLayer]) -> list[Request]:
    """One request for each point of a sweep. All are checked before the first one trains."""
    requests = {name: request(target, [*layers, point]) for name, point in points(grid).items()}
    first = next(iter(requests.values()))
    if first.saved:
        raise InputError("A sweep needs a task or a YAML file as its target, not a run folder.")
    for each in requests.values():
        _check_schedule(each)
    # Named by the first point and the keys, so that adding values at the end keeps the old runs.
    default = Path("runs", f"{first.target.name}-sweep-{digest([first.digest, sorted(grid)])}")
    parent = absolute(first.config.run or default)
    return [each.changed(run=parent / name) for name, each in requests.items()]


def _check_schedule(asked: Request) -> None:
    """Where neither the length of the data nor the task's own code has a say in it."""
    config, kind = asked.config, asked.target.kind
    own = ("resolve", "learning_rate_factor")
    is_plain = all(inspect.getattr_static(kind, name) is vars(Task)[name] for name in own)
    if is_plain and config.steps is not None:
        Schedule(config, steps_per_epoch=0)


def config(target: TargetLike, /, *words: str, **settings: Any) -> Any:
    """The settings that `train` would start from. A required one that is not given is None."""
    return request(target, layers_of(words, settings), complete=False).config
