"""`import_run`: a file of weights becomes a run that can be used, but has no training to resume."""

import logging
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from torch import Tensor

from samestep.api import metadata
from samestep.api.assembling import assembling, describe_run
from samestep.api.resolution import Request, TargetLike, layers_of, request
from samestep.api.targets import recipes
from samestep.configuration.parsing import SettingsLayer
from samestep.configuration.values import absolute, computed, computed_changes
from samestep.data.messages import shorten
from samestep.engine.progress import Progress
from samestep.engine.weights import build, set_clock
from samestep.errors import InputError
from samestep.randomness import borrowing_generators
from samestep.reporting.overview import setting_text
from samestep.reporting.terminal import copied_to, messages
from samestep.run.folder import Record, RunFolder, Summary
from samestep.run.foreign import read_file, read_state_dict
from samestep.run.saving import Saver
from samestep.state_dicts import buffer_slots, load_own, uncompiled
from samestep.task import Task, has_original

log = logging.getLogger(__name__)

_Imported = tuple[Request, dict[str, Any], Progress]
"""The settings, the parts of the checkpoint, and its step."""


def import_run(
    target: TargetLike,
    file: str | os.PathLike[str],
    /,
    *words: str,
    out: str | os.PathLike[str],
    **settings: Any,
) -> Path:
    """Make the run `out` from a file, for `load`, `predict`, `evaluate` and `init_from`.

    target: a recipe, or any other task.
    file: a .safetensors file from `export`, or a checkpoint of the recipe's original program.
    No code in it is run.
    words, settings: what the file does not say, such as `classes`. They overrule what it does.
    """
    path, folder = absolute(Path(file)), RunFolder(absolute(Path(out)))
    if not path.is_file():
        found = "is a folder" if path.is_dir() else "does not exist"
        raise InputError(f"{file} {found}. Name the file of weights.")
    if folder.path.is_file() or any(folder.path.glob("*")):
        raise InputError(f"{out} already holds something. Give --out a new folder.")
    with borrowing_generators(), messages():
        layers = layers_of(words, settings)
        first = request(target, layers, complete=False)
        if first.saved or first.config.run or first.config.init_from:
            raise InputError("Import takes a task and a file, and no run: --out names the new one.")
        is_own = path.suffix.lower() == ".safetensors" or not has_original(first.target.kind)
        with assembling(folder) as staged, copied_to(staged.log):
            asked, parts, progress = (_own if is_own else _original)(target, layers, path, first)
            _write(staged, asked, parts, progress, path)
            _describe(asked, first)
    if isinstance(target, type):
        asked.changed(run=folder.path).remember_class()
    return folder.path


def _original(
    target: TargetLike, layers: Sequence[SettingsLayer], path: Path, first: Request
) -> _Imported:
    checkpoint = read_file(path)
    with _naming(path, first):
        found = first.target.kind.original_settings(checkpoint)
        asked = request(target, [found, *layers], complete=False)
        task = _built(asked)
        set_clock(task, progress := Progress(step=1, steps=1))
        unused = task.load_original(checkpoint)
    return asked, {"model": task.state_dict(), "unused": unused}, progress


def _own(
    target: TargetLike, layers: Sequence[SettingsLayer], path: Path, first: Request
) -> _Imported:
    state, stored = read_state_dict(path), metadata.read(path)
    if stored.task in recipes() and stored.task != first.target.name:
        raise InputError(f"{path} is an export of {stored.task}. Name that recipe instead.")
    with _naming(path, first):
        task = _built(asked := request(target, [stored.settings, *layers], complete=False))
        spelling = {uncompiled(key): key for key in task.state_dict()}
        state = {spelling.get(key, key): value for key, value in state.items()}
        if misfit := next(_misfits(task, state), None):
            fix = "Give the settings of its run, which this file does not hold."
            if stored.settings:
                fix = "Leave out settings that shape the model. A part of one goes with init_from=."
            raise InputError(f"{misfit}.\n{fix}")
        load_own(task, state, task.step.device)
    return asked, {"model": task.state_dict()}, Progress(step=stored.step, steps=stored.steps)


def _built(asked: Request) -> Task:
    try:
        return build(asked.target.kind, asked.config)
    except Exception as error:
        if isinstance(error, InputError):
            raise
        lacking = " or ".join(f"{name}=…" for name in asked.missing)
        raise InputError(
            f"the task cannot be built with these settings ({error!r:.200}).\n"
            f"Give {lacking or 'those that its run took from the data'}."
        ) from error


def _misfits(task: Task, state: Mapping[str, Any]) -> Iterator[str]:
    """A buffer takes the shape that it was saved with."""
    own, buffers = task.state_dict(), buffer_slots(task)
    for key, value in state.items():
        if key not in own and key not in buffers:
            yield f"the model has no place for its tensor {key}"
        elif isinstance(own.get(key, value), Tensor) != isinstance(value, Tensor):
            yield f"its {key} is a {type(value).__name__}"
        elif key not in buffers and isinstance(value, Tensor) and value.shape != own[key].shape:
            yield f"its {key} is {tuple(value.shape)}, not {tuple(own[key].shape)}"
    yield from (f"it lacks the tensor {key}" for key in own if key not in state)


@contextmanager
def _naming(path: Path, asked: Request) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"{path} does not fit {asked.target.name}: {error}") from error


def _write(
    folder: RunFolder, asked: Request, parts: dict[str, Any], progress: Progress, source: Path
) -> None:
    step = progress.step
    with closing(Saver(folder.checkpoints, lambda: None)) as saver:
        saver.save(parts, progress.model_dump(), keep=list)
        saver.wait()
    record = Record(task=asked.target.reference, requested=computed(asked.config))
    record.imported = str(source)
    summary = Summary(status="finished", step=step, steps=step, best_step=step)
    describe_run(folder, asked, record, summary)


def _describe(asked: Request, given: Request) -> None:
    if found := computed_changes(given.config, asked.config):
        shown = (f"{key}={shorten(setting_text(value), 60)}" for key, value in found.items())
        log.info(f"Settings that come with these weights: {' '.join(shown)}")
