"""`branch`: a new run that goes on from another's checkpoint, under other settings."""

import logging
import os
import shutil
from contextlib import closing, suppress
from typing import Any

import torch

from samestep.api.assembling import assembling, describe_run
from samestep.api.resolution import Request, layers_of, saved_request
from samestep.api.training import Result, train_request, training_call
from samestep.cluster.rendezvous import is_main_process
from samestep.cluster.world import World
from samestep.configuration.values import computed_changes
from samestep.engine.progress import Progress
from samestep.engine.runtime import choose_runtime
from samestep.engine.state import State
from samestep.engine.weights import build
from samestep.errors import InputError
from samestep.run.checkpoints import Checkpoint, DamagedCheckpoint
from samestep.run.folder import Origin, RunFolder, Summary
from samestep.run.saving import Saver
from samestep.run.steps import saved_steps

log = logging.getLogger(__name__)

_KEPT = {
    "batch_size": "its place in the data",
    "optimizer.name": "its optimiser's state",
    "init_from": "its weights",
}


def branch(
    run: str | os.PathLike[str], /, step: int | None = None, *words: str, **settings: Any
) -> Result:
    """Train a new run from a checkpoint of `run`, with its optimiser's state and place in the data.

    step: a step that `run` has saved. None is the latest.
    words, settings: `run=` names the new folder. The rest may change the length, the schedule, the
    learning rate or the data. The same call continues the new run.
    """
    if isinstance(step, str):
        raise InputError(
            f"The step must be a number or None, not {step!r}. Settings come after it."
        )
    with training_call() as stop:
        source, asked = saved_request(run), saved_request(run, layers_of(words, settings))
        source.folder.refuse_if_imported()
        folder = asked.folder
        if folder.path.resolve().is_relative_to(source.folder.path.resolve()):
            raise InputError("A branch needs a folder of its own, outside the run. Add run=FOLDER.")
        is_new = is_main_process() and not _has_begun(folder, source.folder, step)
        if is_new:
            _create(source, asked, _checkpoint(source.folder, step))
        try:
            return train_request(asked, False, source.has_given_class, stop)
        except InputError:
            if is_new and not folder.read_summary().starts:  # So that other settings can be tried.
                shutil.rmtree(folder.path, ignore_errors=True)
            raise


def _has_begun(folder: RunFolder, source: RunFolder, step: int | None) -> bool:
    if not (folder.path.exists() and (folder.path.is_file() or any(folder.path.iterdir()))):
        return False
    origin = folder.read_record().origin if folder.exists() else None
    if origin is None or origin.run != str(source.path) or step not in (None, origin.step):
        holds = f"a branch of {origin.run} at step {origin.step}" if origin else "something else"
        raise InputError(f"{folder.path} already holds {holds}. Name another folder with run=.")
    return True


def _checkpoint(folder: RunFolder, step: int | None) -> Checkpoint:
    steps = saved_steps(folder.checkpoints)
    if not steps or step not in (None, *steps):
        raise InputError(
            f"{folder.path} has no checkpoint{'' if step is None else f' of step {step}'}. Its "
            f"saved steps: {', '.join(map(str, steps)) or 'none'}. checkpoint.keep_every keeps "
            "more."
        )
    return Checkpoint.of(folder, step or steps[-1]).verify()


def _create(source: Request, asked: Request, checkpoint: Checkpoint) -> None:
    """The folder appears whole, as a run that has stopped at that checkpoint."""
    changes, step = computed_changes(source.config, asked.config), checkpoint.progress["step"]
    if key := next((key for key in _KEPT if key in changes), None):
        raise InputError(
            f"A branch cannot change {key}, since it would lose {_KEPT[key]}. To start from the "
            f"weights alone, train with init_from={checkpoint.path}."
        )
    parts, record = _state_for(source, asked, checkpoint), source.folder.read_record()
    record.requested |= changes
    record.origin, record.kept = Origin(run=str(source.folder.path), step=step), [step]
    record.keep_every = record.decay_start = None
    with assembling(asked.folder) as folder:
        _write_checkpoints(folder, source.folder, parts, checkpoint)
        describe_run(folder, asked, record, Summary(status="stopped", step=step))
        with suppress(FileNotFoundError):  # Training drops the records after the step.
            shutil.copyfile(source.folder.metrics, folder.metrics)
    log.info(f"Branching from step {step} of {source.folder.path}.")


def _state_for(source: Request, asked: Request, checkpoint: Checkpoint) -> dict[str, Any]:
    """The checkpoint's parts, as the new settings need them."""
    saved = checkpoint.read()
    try:
        before = _fresh_state(source, saved).optimizer.options()
        state = _fresh_state(asked, saved)
        wanted = state.optimizer.options()
        state.load_state_dict({"ema": saved["model"]} | saved)  # A new average starts from here.
        # A task's own optimiser saves its options too, and would go on with the old ones.
        for group, old, new in zip(state.optimizer.groups, before, wanted, strict=True):
            group.update({key: value for key, value in new.items() if value != old.get(key)})
    except (RuntimeError, ValueError, KeyError) as error:
        raise InputError(
            f"{checkpoint.path} does not fit the branch's model or optimiser: {error}\nLeave the "
            "settings that shape them as they were."
        ) from error
    return {name: part for name, part in saved.items() if name != "ema"} | state.state_dict()


def _fresh_state(asked: Request, saved: dict[str, Any]) -> State:
    task = build(asked.target.kind, asked.config)
    state = State(task, choose_runtime(task, torch.device("cpu"), World(), {}), False, Progress())
    state.optimizer.freeze_as_in(saved["optimizer"])
    return state


def _write_checkpoints(
    folder: RunFolder, source: RunFolder, parts: dict[str, Any], checkpoint: Checkpoint
) -> None:
    """With the best one up to then, if the source still has it."""
    progress = Progress.model_validate(checkpoint.progress)
    with closing(Saver(folder.checkpoints, lambda: None)) as saver:
        saver.watch(parts)
        if progress.best_step != progress.step:
            try:
                best = Checkpoint.of(source, progress.best_step).verify()
                saver.save(best.read(), best.progress, keep=list)
            except DamagedCheckpoint:
                progress.best, progress.stale_validations = None, 0
        saver.save(parts, progress.model_dump(), keep=list)
        saver.wait()
