"""Reads a task's `parameter_groups`: what each optimiser gets, and the phases of a step."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

from samestep.errors import InputError
from samestep.optim.built_in import NAMES
from samestep.task import Task, accepts

Group = dict[str, Any]

_FOR_THE_ENGINE = ("optimizer", "phase", "every")


class Phase(NamedTuple):
    """One gradient and its update. A task without phases has one, with no name."""

    name: str | None = None
    every: int = 1

    @property
    def arguments(self) -> tuple[str, ...]:
        """What `forward` and `loss` get after their usual ones."""
        return () if self.name is None else (self.name,)


def groups_of(task: Task, peak: float) -> list[Group]:
    """Those that have something to train, each with its peak learning rate and its decay."""
    groups = []
    for given in task.parameter_groups():
        if "lr" in given:
            raise InputError(
                'parameter_groups() sets "lr", which the schedule would overwrite. '
                'Give "lr_scale", a factor on optimizer.lr.'
            )
        group = {"weight_decay": task.config.optimizer.weight_decay, **given}
        parameters = [given["params"]] if isinstance(given["params"], Tensor) else given["params"]
        group["params"] = [p for p in parameters if p.requires_grad]
        group["lr"] = peak * group.pop("lr_scale", 1.0)
        if group["params"]:
            groups.append(group)
    return groups


def options_of(group: Group) -> Group:
    """The group as an optimiser takes it."""
    return {key: value for key, value in group.items() if key not in _FOR_THE_ENGINE}


def choice_of(group: Group, default: str) -> str | Callable[[list[Group]], Any]:
    """The name of the group's optimiser, or the function that makes it."""
    choice = default if group.get("optimizer") is None else group["optimizer"]
    if not (callable(choice) or choice in NAMES):
        given = repr(choice) if isinstance(choice, str) else f"a {type(choice).__name__}"
        raise InputError(
            f'parameter_groups() gives {given} as "optimizer". Name one of {", ".join(NAMES)}, or '
            "give a function from a list of groups to an optimiser."
        )
    return choice


def phases_of(task: Task) -> list[Phase]:
    """In the order in which the groups name them."""
    groups = task.parameter_groups()
    phases = list(dict.fromkeys(map(_phase_of, groups))) or [Phase()]
    names = [phase.name for phase in phases]
    if None in names and len(set(names)) > 1:
        raise InputError(
            f"Group {[g.get('phase') for g in groups].index(None)} of parameter_groups() has no "
            '"phase", so no phase would update it. Give it one.'
        )
    for name in names:
        if names.count(name) > 1:
            raise InputError(
                f'The groups of the phase {name!r} differ in "every". Give it to each.'
            )
    if all(phase.every > 1 for phase in phases):
        raise InputError(
            'With these values of "every" in parameter_groups(), some steps would update nothing. '
            "Give it only to a phase that runs less often than another."
        )
    _check_methods(task, phases[0])
    return phases


def takes_phases(task: Task) -> bool:
    return accepts(task.loss, 3)


def _phase_of(group: Group) -> Phase:
    name, every = phase = Phase(group.get("phase"), group.get("every", 1))
    if name is not None and not (isinstance(name, str) and name):
        raise InputError(f'parameter_groups() gives {name!r} as "phase". Give it a name, as text.')
    if not isinstance(every, int) or every < 1 or (name is None and every > 1):
        raise InputError(
            f'parameter_groups() gives {every!r} as "every". It takes a number of steps, 1 or '
            'more, in a group that has a "phase".'
        )
    return phase


def _check_methods(task: Task, phase: Phase) -> None:
    for name, usual in (("forward", ["batch"]), ("loss", ["output", "batch"])):
        method = getattr(task, name)
        if phase.name is not None and not accepts(method, len(usual) + 1):
            raise InputError(
                f"parameter_groups() names phases, but {name}() does not take one. Write "
                f"{name}(self, {', '.join(usual)}, phase)."
            )
        if phase.name is None and not accepts(method, len(usual)) and takes_phases(task):
            raise InputError(
                f'{name}() takes a phase, but no group of parameter_groups() has a "phase". Give '
                "each group the name of the phase that updates it."
            )
