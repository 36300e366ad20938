"""Walks a batch or an output, whatever holds its tensors: containers, dataclasses or objects."""

import copy
from collections.abc import Callable, Iterator
from enum import Enum
from functools import partial
from operator import is_
from pathlib import PurePath
from types import FunctionType, ModuleType, NoneType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

Keep = Callable[[Any], bool]
"""Tells which objects stay whole, although they could be opened."""

_LEAVES = (
    *(Tensor, NoneType, str, int, float, np.ndarray, np.generic, torch.Size, PurePath, Enum),
    *(nn.Module, type, FunctionType, ModuleType),
)


def _nothing(_node: Any) -> bool:
    return False


def entries(node: Any) -> dict[Any, Any]:
    """What a node holds, by key, position or attribute. A leaf holds nothing."""
    if isinstance(node, _LEAVES):
        return {}
    if isinstance(node, dict):
        return node
    if isinstance(node, list | tuple):
        return dict(enumerate(node))
    state: Any = object.__getstate__(node)  # Its __dict__, or that and its slots.
    return {**(state[0] or {}), **state[1]} if isinstance(state, tuple) else state or {}


def rebuilt(node: Any, held: dict[Any, Any]) -> Any:
    """A new node of the same type, with other entries."""
    if isinstance(node, tuple):
        return getattr(node, "_make", type(node))(list(held.values()))
    new = copy.copy(node)
    for key, value in held.items():
        if isinstance(node, dict | list):
            new[key] = value
        else:
            object.__setattr__(new, key, value)  # A dataclass may be frozen.
    return new


def map_leaves(
    function: Callable[[Any], Any], tree: Any, keep: Keep = _nothing, _above: tuple[int, ...] = ()
) -> Any:
    """`tree` with `function` of each leaf. A part in which no leaf changes is reused."""
    if not (held := _opened(tree, keep, _above)):
        return function(tree)
    above = (*_above, id(tree))
    mapped = {key: map_leaves(function, value, keep, above) for key, value in held.items()}
    return tree if all(map(is_, mapped.values(), held.values())) else rebuilt(tree, mapped)


def walk(
    tree: Any, keep: Keep = _nothing, _above: tuple[int, ...] = ()
) -> Iterator[tuple[Any, list[Any]]]:
    """Every node with its keys, in the order of `map_leaves`. A leaf has no keys."""
    held = _opened(tree, keep, _above)
    yield tree, list(held)
    for value in held.values():
        yield from walk(value, keep, (*_above, id(tree)))


def _opened(node: Any, keep: Keep, above: tuple[int, ...]) -> dict[Any, Any]:
    """An object that refers back to its holder is not followed."""
    held = entries(node)
    return held if held and id(node) not in above and not keep(node) else {}


def leaves(tree: Any, keep: Keep = _nothing) -> list[Any]:
    return [node for node, keys in walk(tree, keep) if not keys]


def tensors_in(tree: Any) -> list[Tensor]:
    return [node for node, _ in walk(tree) if isinstance(node, Tensor)]


def map_tensors(function: Callable[[Tensor], Any], tree: Any) -> Any:
    return map_leaves(lambda leaf: function(leaf) if isinstance(leaf, Tensor) else leaf, tree)


detached = partial(map_tensors, Tensor.detach)


def copied(tree: Any) -> Any:
    """A batch that may be changed in place. Unlike `deepcopy`, it copies only a view's own part."""

    def copy_of(leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            return leaf.detach().clone().requires_grad_(leaf.requires_grad)
        return leaf.copy() if isinstance(leaf, np.ndarray) else leaf

    return map_leaves(copy_of, tree)
