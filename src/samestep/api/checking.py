"""`check`: finds a task's faults in about a minute, before a long job does."""

import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from samestep.api.opening import resolved
from samestep.api.resolution import Request, TargetLike, layers_of, request
from samestep.checks.finding import Finding, Verdict
from samestep.checks.samples import Survey
from samestep.checks.steps import Trials
from samestep.engine import choices as choosing
from samestep.engine.stepper import dataset_of
from samestep.engine.weights import build
from samestep.engine.workbench import choices_alone
from samestep.errors import InputError
from samestep.optim.schedules import peak_rate
from samestep.reporting.terminal import messages
from samestep.settings import Config

_BATCH_SIZE = 8
_RAISED = "It raised"


def check(
    target: TargetLike, /, *words: str, overfit: int | None = None, **settings: Any
) -> list[Finding]:
    """Examine a task and its data, without touching a run folder.

    overfit: only try to overfit one batch, for so many steps.
    """
    if overfit is not None and overfit < 1:
        raise InputError(f"overfit={overfit} must be a number of steps, 1 or more.")
    with messages():
        asked = request(target, layers_of(words, settings))
        config = _for_trials(asked)
        task = build(asked.target.kind, config)
        choices = choices_alone(task, {})
        choices.channels_last = False
        findings = []
        if overfit is None:
            survey = Survey(task)
            data = {
                "data": survey.reads,
                "repeatability": survey.repeats,
                "overlap": survey.overlap,
            }
            findings = [_examine(name, examination) for name, examination in data.items()]
            if any(finding.level == "fault" for finding in findings[:2]):
                return findings  # Every later finding would only echo this one.
        with choosing.applied(choices):
            trials = Trials(asked.target.kind, config, dataset_of(task, "train"), choices)
            if overfit is None:
                findings.append(_examine("gradients", trials.gradients))
                if findings[-1].message.startswith(_RAISED):
                    return findings
                steps = {
                    "splitting": trials.splitting,
                    "resume": trials.resume,
                    "capture": trials.capture,
                }
                findings += [_examine(name, examination) for name, examination in steps.items()]
            return [*findings, _examine("overfitting", lambda: trials.overfit(overfit))]


def _for_trials(asked: Request) -> Config:
    """A small batch in one pass, at full precision and at the peak rate from the first step."""
    config = (asked.config if asked.saved else resolved(asked)).replace(
        run=None,
        precision="fp32",
        deterministic=True,
        microbatch="auto",
        schedule={"name": "constant", "warmup": 0},
    )
    group_size = build(asked.target.kind, config).group_size
    size = min(config.batch_size, group_size * max(2, -(-_BATCH_SIZE // group_size)))
    return config.replace(
        batch_size=size, optimizer={"lr": peak_rate(config), "reference_batch": None}
    )


def _examine(name: str, examination: Callable[[], Verdict]) -> Finding:
    try:
        return Finding(name, *examination())
    except InputError as error:
        return Finding(name, "fault", f"{_RAISED} an error. {error}")
    except Exception as error:
        libraries = str(Path(torch.__file__).parent)
        frames = [
            f
            for f in traceback.extract_tb(error.__traceback__)
            if not f.filename.startswith(libraries)
        ]
        place = f"{frames[-1].filename}:{frames[-1].lineno}"
        return Finding(name, "fault", f"{_RAISED} {type(error).__name__}: {error} Mend {place}.")
