"""Digests of what defines a task besides its files: a notebook's code, and outer variables."""

import dis
import logging
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import PurePath
from types import CodeType, FunctionType
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import Subset, TensorDataset

from samestep.api.targets import Target
from samestep.configuration.values import digest
from samestep.data.messages import some
from samestep.settings import Group

log = logging.getLogger(__name__)

_ITEMS_BY_DEPTH = (1000, 10, 3)


def digests(target: Target) -> dict[str, str]:
    """By name: each plain value that the task's code reads, and that code if it has no file."""
    found: dict[str, str] = {}
    waiting: list[Any] = [] if target.is_recipe else [target.kind]
    for definition in waiting:
        members = dict(_members(definition))
        for name, value in members.items():
            if not isinstance(value, type | FunctionType):
                if outline := _outline(value):
                    found[name] = digest(outline)
            elif value.__module__ == target.kind.__module__ and value not in waiting:
                waiting.append(value)
        if target.file is None:
            code = (
                _text(definition.__code__) if isinstance(definition, FunctionType) else [*members]
            )
            # Another Python has other bytecode, which is then not compared.
            found[f"{definition.__qualname__} {sys.implementation.cache_tag}"] = digest(code)
    return found


def changed(target: Target, earlier: Mapping[str, str]) -> list[str]:
    now = digests(target)
    return [name.split()[0] for name in earlier if now.get(name, earlier[name]) != earlier[name]]


def warn_if_imported_otherwise(target: Target, in_launcher: Mapping[str, str]) -> None:
    """A launched process runs the task's file only up to its first call of samestep."""
    if names := changed(target, in_launcher):
        log.warning(
            f"The training processes import {target.file} anew, and find other values of "
            f"{some(names)} than this call of train had. Make them settings, or set processes=1."
        )


def _members(definition: Any) -> Iterator[tuple[str, Any]]:
    """A function's outer variables, or a class's bases and attributes."""
    if isinstance(definition, FunctionType):
        code = definition.__code__
        for name, cell in zip(code.co_freevars, definition.__closure__ or (), strict=True):
            with suppress(ValueError):  # It has no value yet.
                yield name, cell.cell_contents
        for name in _global_names(code):
            if not name.startswith("__"):
                yield name, definition.__globals__.get(name)
    elif not issubclass(definition, Group):  # Settings are compared anyway.
        yield from ((base.__name__, base) for base in definition.__bases__)
        for name, value in vars(definition).items():
            value = value.__func__ if isinstance(value, classmethod | staticmethod) else value
            if isinstance(value, FunctionType) or not name.startswith("__"):
                yield f"{definition.__name__}.{name}", value


def _global_names(code: CodeType) -> Iterator[str]:
    yield from (op.argval for op in dis.get_instructions(code) if op.opname == "LOAD_GLOBAL")
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _global_names(constant)


def _text(code: Any) -> Any:
    """Without line numbers, so that comments make no difference."""
    if isinstance(code, CodeType):
        return [code.co_code.hex(), code.co_names, [_text(each) for each in code.co_consts]]
    return sorted(map(repr, code)) if isinstance(code, frozenset) else repr(code)


def _outline(value: Any, depth: int = 0) -> Any:
    """A JSON value that changes with `value`, from evenly spaced items. None for other objects."""
    if isinstance(value, bool | int | float | PurePath | range | np.generic):
        return repr(value)
    if isinstance(value, str):
        return [len(value), value[:: len(value) // _ITEMS_BY_DEPTH[0] + 1]]
    if isinstance(value, Subset | TensorDataset):
        return _outline(value.indices if isinstance(value, Subset) else value.tensors, depth)
    if depth == len(_ITEMS_BY_DEPTH):
        return None
    most = _ITEMS_BY_DEPTH[depth]
    if isinstance(value, np.ndarray | Tensor):
        with suppress(Exception):  # Sparse tensors, and others that cannot be indexed.
            places = np.linspace(0, np.prod(value.shape) - 1, most).astype(int)
            items = value[np.unravel_index(places, value.shape)].tolist()
            return [list(value.shape), _outline(items)]
    # An empty one is there to be filled, as a list of losses is.
    if isinstance(value, list | tuple | dict) and value:
        items = list(value.values()) if isinstance(value, dict) else value
        return [len(items), *(_outline(x, depth + 1) for x in items[:: len(items) // most + 1])]
    return None
