"""Refuses attributes of a task that clash with the members of `Task`."""

import inspect
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

from torch import Tensor

from samestep.errors import InputError
from samestep.settings import Config
from samestep.task import Task, accepts_arguments_of

# The engine calls these on every task. It calls the others only if the task defines them.
_ALWAYS_CALLED = (
    *("dataset", "forward", "loss", "sample_weights"),
    *("parameter_groups", "make_optimizer", "initialize"),
)


@contextmanager
def explaining_clashes(kind: type[Task]) -> Iterator[None]:
    """Around `__init__`, where PyTorch refuses `self.step = 0`, or weights called `score`."""
    try:
        yield
    except (TypeError, KeyError) as error:
        found = re.search(
            r"(?:as buffer|attribute) '(\w+)'(?: \(torch| already exists)", str(error)
        )
        if not (found and (hasattr(Task, found[1]) or found[1] in ("step", "progress"))):
            raise
        raise InputError(
            f"{kind.__name__} sets self.{found[1]}, which is a member of Task. Give the attribute "
            "another name."
        ) from error


def check_members(task: Task) -> None:
    """The engine must find what it needs under each name."""
    if "config" not in vars(task):
        raise InputError(
            f"{type(task).__name__}.__init__ must call super().__init__(config) first."
        )
    for name, kind in (("config", Config), ("step", Tensor), ("progress", Tensor)):
        if not isinstance(value := getattr(task, name), kind):
            _refuse(task, name, value, "replaces what samestep keeps there")
    for name in _ALWAYS_CALLED:
        if not accepts_arguments_of(name, value := getattr(task, name)) and name in vars(task):
            _refuse(task, name, value, f"replaces the method Task.{name}")


def check_nothing_is_hidden(task: Task) -> None:
    """`nn.Module` keeps its layers where a method of the same name is found first."""
    for name, value in task.named_children():
        if inspect.isroutine(getattr(Task, name, None)):
            _refuse(task, name, value, f"is hidden by the method Task.{name}, and never used")


def _refuse(task: Task, name: str, value: Any, effect: str) -> NoReturn:
    raise InputError(
        f"In {type(task).__name__}, self.{name} is a {type(value).__name__}, which {effect}. "
        "Give the attribute another name."
    )
