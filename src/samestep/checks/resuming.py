"""Stops a few steps half way and resumes them as a real start does, without a run folder."""

import json
from typing import Any

from torch import Tensor

from samestep.checks.finding import Verdict, explain
from samestep.checks.sandbox import StepSandbox, holdings, with_data
from samestep.data.messages import some
from samestep.engine.probing import content
from samestep.engine.runtime import Runtime
from samestep.engine.step.attributes import attributes, changed, digest
from samestep.engine.weights import give_first_weights
from samestep.loading.seeding import GENERATORS
from samestep.nested import tensors_in
from samestep.run.trees import put_together, take_apart
from samestep.settings import Config
from samestep.task import Task

_STOP, _END = 2, 4


def examine_resume(kind: type[Task], config: Config, runtime: Runtime) -> Verdict:
    straight, initialized = _first_start(kind, config, runtime)
    first, read_ahead = holdings(straight.task), _data_after_the_stop(straight)
    _take(straight, 1, _STOP)
    if config.workers != 0 and _data_after_the_stop(straight) != read_ahead:
        return "fault", (
            "Training changes what the dataset or collate gives. Workers read ahead from a copy, "
            "so they would miss that. Keep what changes in a buffer, and apply it in augment()."
        )
    saved, halfway = as_read_back(straight.state.copy()), holdings(straight.task)
    end = _take(straight, _STOP + 1, _END)

    task, train, _ = with_data(kind, config)
    lost, failure = initialized, None
    try:
        resumed = StepSandbox(task, train, runtime)
        resumed.state.load_state_dict(saved)
        lost = changed(halfway, holdings(task))
        if _take(resumed, _STOP + 1, _END) == end:
            return _after_the_same_bits(straight.task, task)
    except Exception as error:
        failure = error

    if never_set := [name for name in initialized if name in lost]:
        return "fault", (
            f"initialize() or load_weights() sets {some(never_set)} outside the state_dict that "
            f"a new task has, and a resume calls neither. {_how_to_keep(straight.task, never_set)}"
        )
    drifting = [name for name in changed(first, halfway) if name in lost]
    fix = _how_to_keep(straight.task, drifting)
    if failure is not None:
        return "fault", f"A resume fails. {explain(failure, fix)}"
    if _take(_first_start(kind, config, runtime)[0], 1, _END) != end:
        return "fault" if runtime.device.type == "cpu" else "warning", (
            "Two runs from the same start end with other weights, so a resume would too. Look "
            "for an unseeded generator, a clock, a global variable, or on a GPU a kernel that "
            "is not repeatable."
        )
    return "fault", (
        f"A resumed run ends with other weights. {some(drifting) or 'Something'} changes outside "
        f"the state_dict. {fix}"
    )


def _first_start(
    kind: type[Task], config: Config, runtime: Runtime
) -> tuple[StepSandbox, list[str]]:
    """Also returns the names of all that `initialize` and `load_weights` set."""
    task, train, _ = with_data(kind, config)
    before = holdings(task)
    give_first_weights(task)
    initialized = changed(before, holdings(task))
    return StepSandbox(task, train, runtime), initialized


def _data_after_the_stop(sandbox: StepSandbox) -> list[Any]:
    return content(sandbox.feed.pop(_STOP + 1).microbatches)


def _take(sandbox: StepSandbox, first: int, last: int) -> list[int]:
    """Takes these steps, and returns a digest of each tensor that a checkpoint would hold."""
    for number in range(first, last + 1):
        sandbox.take(number)
    return [digest(tensor) for tensor in tensors_in(sandbox.state.state_dict())]


def as_read_back(parts: dict[str, Any]) -> dict[str, Any]:
    """What a checkpoint gives for these parts, without its files."""
    read = {}
    for name, part in parts.items():
        tensors: dict[str, Tensor] = {}
        tree = json.loads(json.dumps(take_apart(part, tensors)))
        read[name] = put_together(tree, {key: t.to_dense() for key, t in tensors.items()})
    return read


def _after_the_same_bits(straight: Task, resumed: Task) -> Verdict:
    if lost := changed(holdings(straight), holdings(resumed)):
        return "warning", (
            f"A resume loses {some(lost)}, which is outside the state_dict. That made no "
            f"difference in {_END} steps, but may later. {_how_to_keep(straight, lost)}"
        )
    return "ok", "A resumed run ends with the same bits."


def _how_to_keep(task: Task, names: list[str]) -> str:
    """The fix for each kind of thing among these."""
    plain, buffers = dict(attributes(task)), dict(task.named_buffers())

    def fix(name: str) -> str:
        if name and name not in plain:
            return "Make it in __init__, and leave it in what state_dict() returns."
        if name in buffers:
            return "Register it without persistent=False."
        if isinstance(plain.get(name), GENERATORS):
            return "Draw from the global generators instead, which are seeded for each step."
        return "Keep it in a tensor that __init__ gives to self.register_buffer(name, tensor)."

    return " ".join(dict.fromkeys(map(fix, names or [""])))
