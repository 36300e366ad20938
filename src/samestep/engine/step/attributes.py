"""What a model keeps outside its `state_dict`, where neither a checkpoint nor a graph sees it."""

import random
from collections import deque
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
import xxhash
from torch import Tensor, nn

from samestep._torch import own_buffers, own_rows, tree_leaves, unsaved_buffer_names

_OF_EVERY_MODULE = set(vars(nn.Module()))
_SET_BY_THE_ENGINE = ("step", "progress")
_ITEMS = 64  # Of a longer container, only the length is compared.


def attributes(model: nn.Module) -> Iterator[tuple[str, Any]]:
    """The plain attributes and non-persistent buffers of every module, by dotted name."""
    for prefix, module in model.named_modules():
        unsaved = {name: own_buffers(module).get(name) for name in unsaved_buffer_names(module)}
        for name, value in (vars(module) | unsaved).items():
            path = f"{prefix}.{name}".lstrip(".")
            if name not in _OF_EVERY_MODULE and path not in _SET_BY_THE_ENGINE:
                yield path, value


def plain_tensors(model: nn.Module) -> list[Tensor]:
    """Those that are neither parameters nor buffers, which `model.to(device)` leaves behind."""
    moved = {id(tensor) for tensor in (*model.parameters(), *model.buffers())}
    return [t for _, value in attributes(model) for t in held_tensors(value) if id(t) not in moved]


def held_tensors(value: Any) -> list[Tensor]:
    """In plain containers only: an object that a model holds may be a whole dataset."""
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, Tensor)]


def snapshot(model: nn.Module, tensors: bool = True) -> dict[str, Any]:
    """Something to compare for each attribute. Without `tensors`, nothing on a device is read."""
    return {name: _summary(value, tensors) for name, value in attributes(model)}


def changed(before: dict[str, Any], after: dict[str, Any]) -> list[str]:
    return [name for name in before | after if before.get(name) != after.get(name)]


def digest(tensor: Tensor) -> int:
    if tensor.layout != torch.strided:
        tensor = tensor.detach().to_sparse_coo().coalesce().values()
    flat = own_rows(tensor).detach().flatten().cpu().clone(memory_format=torch.contiguous_format)
    return xxhash.xxh3_64_intdigest(flat.view(torch.uint8).numpy().data)


def _summary(value: Any, tensors: bool, depth: int = 2) -> Any:
    if isinstance(value, int | float | str | np.generic):
        return repr(value)
    if isinstance(value, np.ndarray):
        return xxhash.xxh3_64_intdigest(value.tobytes())
    if isinstance(value, Tensor):
        return digest(value) if tensors else None
    if isinstance(value, torch.Generator):
        return digest(value.get_state())
    if isinstance(value, random.Random):
        return value.getstate()
    if isinstance(value, np.random.Generator):
        return _summary(value.bit_generator.state, tensors)
    if isinstance(value, np.random.RandomState):
        return _summary(value.get_state(), tensors)
    if isinstance(value, list | tuple | set | deque | dict):
        items = value.values() if isinstance(value, dict) else value
        opened = depth and len(value) <= _ITEMS
        return [_summary(item, tensors, depth - 1) for item in items] if opened else len(value)
    return None
