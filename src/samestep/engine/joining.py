"""Joins the microbatches of all ranks into the global batch, and their outputs likewise."""

import dataclasses
import inspect
from collections.abc import Iterator, Mapping, Sequence
from types import FunctionType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from samestep.cluster.world import World
from samestep.errors import InputError
from samestep.loading.division import Span
from samestep.nested import entries, rebuilt, tensors_in


class BatchJoiner:
    """The means to join this rank's microbatches with those of the others, in the batch's order.

    `sizes` are the rows of each microbatch here, and `rows` are those that each rank has.
    """

    def __init__(self, world: World, sizes: Sequence[int], rows: Sequence[list[Span]]) -> None:
        self._world, self._sizes, self._rows = world, sizes, rows
        self._whole = world.size == 1 and len(sizes) == 1

    def outputs(self, parts: list[Any], strict: bool) -> Any:
        """Unless `strict`, an output without rows is taken from the first microbatch."""
        first = parts[0]
        if self._whole or first is None:
            return first
        if isinstance(first, Tensor) and self._has_rows(parts):
            return self._tensors(parts)
        if _is_plain_holder(first):
            held = [entries(part) for part in parts]
            if all(other.keys() == held[0].keys() for other in held):
                columns = {key: [other[key] for other in held] for key in held[0]}
                return rebuilt(first, {k: self.outputs(c, strict) for k, c in columns.items()})
        if strict:
            raise InputError(
                "With whole_batch_loss, forward must return tensors with one row per sample, alone "
                f"or in a dict, tuple or dataclass, but for {self._sizes[0]} samples one output is "
                f"{_described(first)}. Stack views along axis 1, and read parameters such as a "
                "temperature inside loss."
            )
        return first

    def batch(self, parts: list[Any], name: str = "batch") -> Any:
        """The global batch. An entry of it travels only once it is read."""
        first = parts[0]
        if self._whole:
            return first
        if isinstance(first, Mapping):
            return _LazyMapping(self, parts, name)
        if isinstance(first, Tensor) and self._has_rows(parts):
            return self._tensors(parts)
        if isinstance(first, list | tuple) and self._is_of_fields(parts):
            return _LazySequence(self, parts, name)
        if isinstance(first, list | tuple | np.ndarray) and self._has_rows(parts):
            shares = self._world.all_gather([row for part in parts for row in part])
            return [row for piece in self._in_order(shares) for row in piece]
        if entries(first) and (_is_plain_holder(first) or tensors_in(first)):
            return _Lazy(self, parts, name)
        return self._constant(parts, name)

    def _is_of_fields(self, parts: list[Any]) -> bool:
        """As `(images, labels)` is, unlike a list with a name or some boxes for each sample."""
        if not self._has_rows(parts):
            return not all(map(np.isscalar, parts[0]))
        columns = list(zip(*map(tensors_in, parts), strict=False))
        return bool(columns) and all(map(self._has_rows, columns))

    def _has_rows(self, column: Sequence[Any]) -> bool:
        return all(
            getattr(part, "ndim", 1) and len(part) == size
            for part, size in zip(column, self._sizes, strict=True)
        )

    def _tensors(self, column: Sequence[Tensor]) -> Tensor:
        if len({part.shape[1:] for part in column}) > 1:
            raise InputError(
                "A tensor that is needed for the whole batch has another shape in each microbatch: "
                f"{[tuple(part.shape) for part in column]}. Pad it to a fixed size."
            )
        counts = [sum(stop - start for start, stop in spans) for spans in self._rows]
        shares = self._world.all_gather_rows(torch.cat(list(column)), counts)
        joined = torch.cat(self._in_order(shares))
        # Rows that have travelled are contiguous, and a loss may round otherwise on another layout.
        return joined.contiguous() if len(self._rows[0]) > 1 else joined

    def _in_order(self, shares: list[Any]) -> list[Any]:
        """The pieces of the ranks' rows, as they follow each other in the batch."""
        if len(self._rows[0]) == 1 or len(shares) == 1:
            return shares
        pieces = {}
        for share, spans in zip(shares, self._rows, strict=True):
            for start, stop in spans:
                pieces[start], share = share[: stop - start], share[stop - start :]
        return [pieces[start] for start in sorted(pieces)]

    def _constant(self, parts: list[Any], name: str) -> Any:
        own = [part.tolist() if isinstance(part, Tensor | np.ndarray) else part for part in parts]
        if isinstance(own[0], list | str | int | float) and any(
            value != own[0] for share in self._world.all_gather(own) for value in share
        ):
            raise InputError(
                f"With whole_batch_loss, loss reads {name}, which has no row for each sample and "
                "differs between microbatches, so it cannot be joined. Make it a tensor with the "
                "batch first, or use it in forward."
            )
        return parts[0]


def _is_plain_holder(node: Any) -> bool:
    """Another object may derive things from its tensors, as a distribution does its shape."""
    is_container = isinstance(node, dict | list | tuple | SimpleNamespace)
    return (is_container and not isinstance(node, torch.Size)) or dataclasses.is_dataclass(node)


def _described(value: Any) -> str:
    if isinstance(value, Tensor):
        return f"of shape {tuple(value.shape)}"
    return f"a {type(value).__name__}"


class _Lazy:
    """A global batch whose entries are gathered when they are first read."""

    def __init__(self, joiner: BatchJoiner, parts: list[Any], name: str) -> None:
        self._joiner, self._parts, self._name = joiner, parts, name
        self._joined: dict[Any, Any] = {}

    def __getattr__(self, name: str) -> Any:
        member = inspect.getattr_static(type(self._parts[0]), name, None)
        if isinstance(member, property | FunctionType):  # Computed from the whole batch.
            return member.__get__(self, type(self))
        parts = [getattr(part, name) for part in self._parts]
        setattr(self, name, joined := self._joiner.batch(parts, f"{self._name}.{name}"))
        return joined

    def __getitem__(self, key: Any) -> Any:
        if key not in self._joined:
            parts = [part[key] for part in self._parts]
            self._joined[key] = self._joiner.batch(parts, f"{self._name}[{key!r}]")
        return self._joined[key]


class _LazyMapping(_Lazy, Mapping):
    """A lazy batch that stands for a dict."""

    def __len__(self) -> int:
        return len(self._parts[0])

    def __iter__(self) -> Iterator[Any]:
        return iter(self._parts[0])

    def __contains__(self, key: object) -> bool:
        return key in self._parts[0]


class _LazySequence(_Lazy, Sequence):
    """A lazy batch that stands for a list or a tuple."""

    def __len__(self) -> int:
        return len(self._parts[0])

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, slice):
            return [self[i] for i in range(len(self))[key]]
        return super().__getitem__(key)
