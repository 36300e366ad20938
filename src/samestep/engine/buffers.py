"""Keeps a model's buffers at fixed addresses, and copies them cheaply enough for every step."""

from collections import defaultdict
from collections.abc import Iterable
from operator import is_
from typing import NamedTuple

import torch
from torch import Tensor, nn

from samestep._torch import flatten_tensors, own_buffers, unflatten_tensors
from samestep.state_dicts import buffer_slots


class TensorGroups:
    """Tensors whose values are saved and restored a whole dtype at a time."""

    def __init__(self, tensors: Iterable[Tensor | None]) -> None:
        by_dtype: dict[torch.dtype, dict[int, Tensor]] = defaultdict(dict)
        for tensor in tensors:
            if tensor is not None and tensor.layout == torch.strided:
                by_dtype[tensor.dtype][id(tensor)] = tensor
        self._groups = [list(group.values()) for group in by_dtype.values()]

    def save(self) -> list[Tensor]:
        if not self._groups:
            return []
        with torch.no_grad():
            return [flatten_tensors(group).clone() for group in self._groups]

    def restore(self, saved: list[Tensor], only_if: Tensor | None = None) -> None:
        if only_if is not None:
            pairs = zip(saved, self.save(), strict=True)
            saved = [torch.where(only_if, old, new) for old, new in pairs]
        with torch.no_grad():
            for group, flat in zip(self._groups, saved, strict=True):
                torch._foreach_copy_(group, unflatten_tensors(flat, group))


class Layout:
    """The tensors that a model's buffers are, and their shapes. It lasts until one is resized."""

    def __init__(self, tensors: list[Tensor | None]) -> None:
        self.tensors, self.groups = tensors, TensorGroups(tensors)
        self.shapes = [None if tensor is None else tensor.shape for tensor in tensors]


class SavedBuffers(NamedTuple):
    """The buffers at one moment."""

    layout: Layout
    values: list[Tensor]


class Buffers:
    """The buffers of a model that its `state_dict` holds."""

    def __init__(self, model: nn.Module) -> None:
        slots = {(id(m), name): (own_buffers(m), name) for m, name in buffer_slots(model).values()}
        self._slots = list(slots.values())
        self.layout = self._present_layout()

    def _present_layout(self) -> Layout:
        return Layout([owner[name] for owner, name in self._slots])

    def settle(self) -> None:
        """Turn `self.count = self.count + 1` into a change of the original tensor.

        A value that the original cannot hold stays a new tensor, in a new layout.
        """
        known = zip(self._slots, self.layout.tensors, self.layout.shapes, strict=True)
        changed = [
            (owner, name, original, shape)
            for (owner, name), original, shape in known
            if owner[name] is not original or (original is not None and original.shape != shape)
        ]
        if not changed:
            return
        # All are read before any is written: `self.previous = self.current` is another's original.
        values = [_own_copy(owner[name]) for owner, name, _, _ in changed]
        for (owner, name, original, shape), value in zip(changed, values, strict=True):
            is_tied = sum(tensor is original for tensor in self.layout.tensors) > 1
            if original is None or value is None or is_tied or not _fits(value, original, shape):
                owner[name] = value
            else:
                owner[name] = original.copy_(value)
        self.take_as_they_are()

    def take_as_they_are(self) -> None:
        """Begin a new layout, if any buffer is another tensor or has another shape."""
        present = self._present_layout()
        same = all(map(is_, present.tensors, self.layout.tensors))
        if not (same and present.shapes == self.layout.shapes):
            self.layout = present

    def save(self) -> SavedBuffers:
        self.settle()
        return SavedBuffers(self.layout, self.layout.groups.save())

    def restore(self, saved: SavedBuffers, only_if: Tensor | None = None) -> None:
        self.settle()
        if saved.layout is not self.layout:
            if only_if is not None and not only_if:
                return
            self.layout, only_if = saved.layout, None
            known = zip(self._slots, self.layout.tensors, self.layout.shapes, strict=True)
            for (owner, name), tensor, shape in known:
                resized = tensor is not None and tensor.shape != shape
                owner[name] = tensor.resize_(shape) if resized else tensor  # type: ignore
        self.layout.groups.restore(saved.values, only_if)


def _own_copy(value: Tensor | None) -> Tensor | None:
    return None if value is None else value.detach().clone()


def _fits(value: Tensor, original: Tensor, shape: torch.Size | None) -> bool:
    return (
        value.shape == original.shape == shape
        and value.layout == original.layout == torch.strided
        and torch.promote_types(value.dtype, original.dtype) == original.dtype
    )
