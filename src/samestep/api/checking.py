"""`check`: finds a task's faults in about a minute, before a long job does."""

import bdb
import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from samestep.api.opening import resolved
from samestep.api.rereading import reread
from samestep.api.resolution import Request, TargetLike, layers_of, request
from samestep.checks.finding import Finding, Level, Verdict, explain
from samestep.checks.learning_rate import find_learning_rate
from samestep.checks.repeating import RepeatChecks, Reread
from samestep.checks.resuming import examine_resume
from samestep.checks.samples import DataChecks
from samestep.checks.steps import StepChecks
from samestep.checks.streaming import StreamChecks
from samestep.configuration.parsing import SettingsLayer
from samestep.engine.memory import is_out_of_memory
from samestep.engine.runtime import single_process_runtime
from samestep.engine.weights import build
from samestep.errors import InputError
from samestep.optim.schedules import peak_learning_rate
from samestep.randomness import borrowing_generators
from samestep.reporting.terminal import messages
from samestep.settings import Config
from samestep.task import Task

log = logging.getLogger(__name__)

_BATCH_SIZE = 8
_FIX = "Fix that; `samestep train` shows the traceback."


def check(
    target: TargetLike,
    /,
    *words: str,
    overfit: int | None = None,
    find_lr: bool | None = None,
    **settings: Any,
) -> list[Finding]:
    """Examine a task and its data, without touching a run folder.

    It ends early at a fault that every later finding would only repeat.

    overfit: only try to overfit one batch, for this many steps.
    find_lr: only train briefly while the learning rate grows, and suggest one. If the task has a
    setting of this name, it is that setting.
    """
    if find_lr is not None and _has_setting(target, "find_lr"):
        settings, find_lr = settings | {"find_lr": find_lr}, False
    return list(findings_of(target, words, settings, overfit, bool(find_lr)))


def _has_setting(target: TargetLike, name: str) -> bool:
    with borrowing_generators(), messages():
        return name in request(target, [], complete=False).target.kind.Config.model_fields


def findings_of(
    target: TargetLike,
    words: Sequence[str],
    settings: SettingsLayer,
    overfit: int | None,
    find_lr: bool = False,
) -> Iterator[Finding]:
    """Each as soon as it is known."""
    if overfit is not None and overfit < 1:
        raise InputError(f"overfit={overfit} must be a number of steps, 1 or more.")
    if overfit is not None and find_lr:
        raise InputError("--overfit and --find-lr each take the place of the check. Give one.")
    with borrowing_generators(), messages():
        asked = request(target, layers_of(words, settings))
        try:
            config = (asked.config if asked.saved else resolved(asked)).replace(run=None)
        except OSError as error:
            yield Finding("data", "fault", explain(error, _FIX))
            return
        task = build(asked.target.kind, config)
        if find_lr:
            with (runtime := single_process_runtime(task, {})).applied():
                search = partial(find_learning_rate, type(task), config, runtime)
                yield _examine("learning rate", search)
            return
        if overfit is None:
            restarted = partial(reread, asked, config) if _can_restart(target, asked) else None
            for finding in _examine_data(task, restarted):
                yield finding
                if finding.level == "fault" and finding.name != "overlap":
                    return
        yield from _examine_steps(task, overfit)


def _can_restart(target: TargetLike, asked: Request) -> bool:
    """A class may rely on the script that made it, and a recipe is not the user's to mend."""
    return asked.target.importable and not (isinstance(target, type) or asked.target.is_recipe)


def _examine_data(task: Task, restarted: Reread | None) -> Iterator[Finding]:
    log.info("Reading the data.")
    try:
        data = DataChecks(task)
        stream = data.stream is not None and StreamChecks(task, data.stream)
    except bdb.BdbQuit:
        raise
    except Exception as error:
        yield Finding("data", "fault", explain(error, _FIX))
        return
    repeating = RepeatChecks(task, data.datasets, restarted)
    if data.datasets:
        yield _examine("data", data.reads)
        yield _examine("repeatability", repeating.repeats)
    if stream:
        yield _examine("stream", stream.round_trip)
        yield _examine("sharing", stream.sharing)
    else:
        yield _examine("overlap", data.overlap)


def _examine_steps(task: Task, overfit: int | None) -> Iterator[Finding]:
    runtime = replace(
        single_process_runtime(task, {}),
        precision="fp32",
        microbatch=None,
        passes=None,
        deterministic=True,
        channels_last=False,
    )
    config = _for_checks(task)
    log.info(f"Trying the step on batches of {config.batch_size}, on {runtime.device}.")
    checks = StepChecks(type(task), config, runtime)
    examine = partial(_examine, explained=partial(_explain_in_step, task, config))
    with runtime.applied():
        if runtime.device.type == "cuda" and task.config.deterministic is not True:
            # The run will not insist on repeatable kernels, so a lack of one is no fault.
            torch.use_deterministic_algorithms(True, warn_only=True)
        if overfit is not None:
            yield examine("overfitting", lambda: checks.overfit(overfit))
            return
        yield examine("gradients", checks.gradients)
        if not checks.runs:
            return
        for finding in (
            examine("settings", lambda: checks.settings(task.config)),
            examine("validation", checks.validation),
        ):
            if finding.level != "ok":
                yield finding
        yield examine("splitting", checks.splitting)
        yield examine("resume", lambda: examine_resume(type(task), config, runtime))
        yield examine("capture", checks.capture, on_error="warning")
        yield examine("overfitting", lambda: checks.overfit(None), on_error="warning")


def _for_checks(task: Task) -> Config:
    """A small batch of at least two groups, with the run's peak learning rate."""
    config, group = task.config, task.group_size
    wanted = _BATCH_SIZE if config.microbatch == "auto" else min(_BATCH_SIZE, config.microbatch)
    return config.replace(
        batch_size=min(config.batch_size, group * max(2, -(-wanted // group))),
        optimizer={"lr": peak_learning_rate(config), "reference_batch": None},
        evaluate={"batch_size": None},
    )


def _examine(
    name: str,
    examination: Callable[[], Verdict],
    on_error: Level = "fault",
    explained: Callable[[Exception], str] = lambda error: explain(error, _FIX),
) -> Finding:
    try:
        return Finding(name, *examination())
    except bdb.BdbQuit:
        raise
    except Exception as error:
        return Finding(name, on_error, explained(error))


def _explain_in_step(task: Task, checked: Config, error: Exception) -> str:
    size, least = checked.batch_size, 2 * task.group_size
    if is_out_of_memory(error):
        if size > least:
            return f"Out of memory. Give microbatch={least} to check with smaller batches."
        return f"Out of memory, even with {size} samples in float32. Check a smaller model."
    if size == task.config.batch_size:
        return explain(error, _FIX)
    return explain(error, f"Fix that; `samestep train` with batch_size={size} shows the traceback.")
