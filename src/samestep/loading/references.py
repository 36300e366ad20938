"""Finds what a dataset or a `collate` can reach when it runs, without running it."""

import sys
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cache
from types import (
    BuiltinMethodType,
    CodeType,
    FunctionType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
)
from typing import Any

import numpy as np
import xxhash
from torch import Tensor

from samestep._torch import version_of
from samestep.task import Task

WIDTH = 64  # A longer list holds samples, not transforms.
_MOST = 5000  # Objects. A dataset that holds a model could reach any number.
_COMPARED_BYTES = 2**20


def reachable(root: Any) -> Iterator[Any]:
    """The nearest first, in an order that is the same in every process.

    It follows attributes, short containers and closures. In the user's own code it also follows
    class attributes, and the global variables that a function names.
    """
    seen, waiting = {id(root): root}, deque([root])
    while waiting:
        yield (value := waiting.popleft())
        with suppress(Exception):  # A proxy may fail at any look. It is left closed.
            for part in _parts(value) if len(seen) < _MOST else ():
                if id(part) not in seen and not isinstance(part, str | int | float | ModuleType):
                    seen[id(part)] = part
                    waiting.append(part)


class Condition:
    """The state of all that `root` reaches. It is equal to a later one if nothing has changed.

    Items that are replaced inside a long container, or in a large NumPy array, go unnoticed.
    """

    def __init__(self, root: Any) -> None:
        self._objects = list(reachable(root))  # Held, so that no other object takes one's id.
        self._marks = [(id(value), _mark(value)) for value in self._objects]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Condition) and self._marks == other._marks


def _mark(value: Any) -> Any:
    with suppress(Exception):
        if isinstance(value, Tensor):
            # A fused optimiser changes a weight without raising its version.
            return object() if value.requires_grad else version_of(value)
        if isinstance(value, np.ndarray):
            return value.nbytes <= _COMPARED_BYTES and xxhash.xxh3_64_intdigest(value.tobytes())
        length = len(value) if isinstance(value, list | deque | dict | set) else None
        return length, [x if isinstance(x, str | int | float) else None for x in _parts(value)]
    return None


def _parts(value: Any) -> Iterable[Any]:
    if isinstance(value, FunctionType):
        return _parts_of_function(value)
    if isinstance(value, BuiltinMethodType):
        return [value.__self__]
    if isinstance(value, MethodType) and isinstance(value.__self__, Task):
        return _parts_of_method(value.__self__, value.__func__)
    if isinstance(value, type):
        own = (vars(kind) for kind in value.__mro__ if is_the_users(kind.__module__))
        return [part for members in own for name, part in members.items() if name != "__init__"]
    parts = [*getattr(value, "__dict__", {}).values(), type(value)]
    kind: type = type(value)
    for slot in _slots(kind):  # Also those of a partial, a method and a property.
        with suppress(AttributeError):
            parts.append(slot.__get__(value))
    if isinstance(value, list | tuple | deque | dict) and len(value) <= WIDTH:
        parts += value.values() if isinstance(value, dict) else value
    return parts


def _parts_of_function(function: FunctionType) -> list[Any]:
    parts = [function.__defaults__, function.__kwdefaults__]
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # Not assigned yet.
            parts.append(cell.cell_contents)
    if is_the_users(function.__module__):
        names = _names(function.__code__)
        named = [function.__globals__.get(name) for name in names]
        modules = [x for x in named if isinstance(x, ModuleType) and is_the_users(x.__name__)]
        parts += [*named, *(vars(module).get(name) for module in modules for name in names)]
    return parts


def _parts_of_method(task: Task, function: Any) -> list[Any]:
    """Only what it names, and what the methods that it calls name: not the whole model."""
    parts, named = [function], set()
    for part in parts:
        if isinstance(part, FunctionType) and is_the_users(part.__module__):
            for name in _names(part.__code__):
                if name not in named:
                    named.add(name)
                    inherited = [vars(k)[name] for k in type(task).__mro__ if name in vars(k)]
                    parts += inherited or [getattr(task, name, None)]
    return parts


def _names(code: CodeType) -> list[str]:
    inner = (constant for constant in code.co_consts if isinstance(constant, CodeType))
    return [*code.co_names, *(name for each in inner for name in _names(each))]


@cache
def _slots(kind: type) -> list[MemberDescriptorType]:
    members = (member for each in kind.__mro__ for member in vars(each).values())
    return [member for member in members if isinstance(member, MemberDescriptorType)]


def is_the_users(module: str | None) -> bool:
    """Whether the module of this name is neither a library's, Python's nor samestep's."""
    package = str(module).partition(".")[0]
    found = sys.modules.get(package)
    places = str(getattr(found, "__path__", None) or getattr(found, "__file__", None))
    is_installed = "site-packages" in places or "dist-packages" in places
    return not (is_installed or package == "samestep" or package in sys.stdlib_module_names)
