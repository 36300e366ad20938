"""`check`: finds a task's faults in about a minute, before a long job does."""

import bdb
import logging
import sysconfig
import traceback
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from samestep.api.opening import resolved
from samestep.api.resolution import TargetLike, layers_of, request
from samestep.checks.finding import Finding, Level, Verdict
from samestep.checks.samples import DataChecks
from samestep.checks.steps import StepChecks
from samestep.engine.memory import is_out_of_memory
from samestep.engine.runtime import single_process_runtime
from samestep.engine.weights import build
from samestep.errors import InputError
from samestep.loading.datasets import dataset_of
from samestep.optim.schedules import peak_learning_rate
from samestep.reporting.terminal import messages
from samestep.settings import Config
from samestep.task import Task

log = logging.getLogger(__name__)

_BATCH_SIZE = 8
_NOT_THE_TASK = (
    str(Path(__file__).parents[1]),
    *(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")),
)


def check(
    target: TargetLike, /, *words: str, overfit: int | None = None, **settings: Any
) -> list[Finding]:
    """Examine a task and its data, without touching a run folder.

    It ends early at a fault that every later finding would only repeat.

    overfit: only try to overfit one batch, for this many steps.
    """
    if overfit is not None and overfit < 1:
        raise InputError(f"overfit={overfit} must be a number of steps, 1 or more.")
    with messages():
        asked = request(target, layers_of(words, settings))
        try:
            config = asked.config if asked.saved else resolved(asked)
        except OSError as error:
            return [Finding("data", "fault", _explain(error))]
        task = build(asked.target.kind, config.replace(run=None))
        if overfit is not None:
            return _examine_steps(task, dataset_of(task, "train"), overfit)
        log.info("Reading the data.")
        data = DataChecks(task)
        findings = []
        for name, examination in (("data", data.reads), ("repeatability", data.repeats)):
            findings.append(_examine(name, examination))
            if findings[-1].level == "fault":
                return findings
        findings.append(_examine("overlap", data.overlap))
        return findings + _examine_steps(task, data.datasets["train"], None)


def _examine_steps(task: Task, dataset: Any, overfit: int | None) -> list[Finding]:
    runtime = replace(
        single_process_runtime(task, {}),
        precision="fp32",
        microbatch=None,
        deterministic=True,
        channels_last=False,
    )
    config = _for_checks(task)
    log.info(f"Trying the step on batches of {config.batch_size}, on {runtime.device}.")
    checks = StepChecks(type(task), config, dataset, runtime)
    with runtime.applied():
        if runtime.device.type == "cuda" and task.config.deterministic is not True:
            # The run will not insist on repeatable kernels, so a lack of one is no fault.
            torch.use_deterministic_algorithms(True, warn_only=True)
        if overfit is not None:
            return [_examine("overfitting", lambda: checks.overfit(overfit))]
        gradients = _examine("gradients", checks.gradients)
        if not checks.runs:
            return [gradients]
        return [
            gradients,
            _examine("splitting", checks.splitting),
            _examine("resume", checks.resume),
            _examine("capture", checks.capture, on_error="warning"),
            _examine("overfitting", lambda: checks.overfit(None), on_error="warning"),
        ]


def _for_checks(task: Task) -> Config:
    """A small batch of at least two groups, at the peak learning rate from the first step."""
    config, group = task.config, task.group_size
    wanted = _BATCH_SIZE if config.microbatch == "auto" else min(_BATCH_SIZE, config.microbatch)
    return config.replace(
        batch_size=min(config.batch_size, group * max(2, -(-wanted // group))),
        optimizer={"lr": peak_learning_rate(config), "reference_batch": None},
        schedule={"name": "constant", "warmup": 0},
    )


def _examine(name: str, examination: Callable[[], Verdict], on_error: Level = "fault") -> Finding:
    try:
        return Finding(name, *examination())
    except bdb.BdbQuit:
        raise
    except Exception as error:
        return Finding(name, on_error, _explain(error))


def _explain(error: Exception) -> str:
    if isinstance(error, InputError):
        return str(error)
    if is_out_of_memory(error):
        return "Out of memory. Give microbatch=2 to check with smaller batches."
    frames = traceback.extract_tb(error.__traceback__)
    own = [frame for frame in frames if not frame.filename.startswith(_NOT_THE_TASK)] or frames
    return (
        f"{own[-1].filename}:{own[-1].lineno} raised {type(error).__name__}: "
        f"{str(error).rstrip('.')}. Fix that; `samestep train` shows the traceback."
    )
