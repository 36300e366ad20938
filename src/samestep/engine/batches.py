"""Moves batches to the device, and joins the parts of one into the global batch."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from samestep._torch import tree_flatten, tree_leaves, tree_map, tree_unflatten
from samestep.cluster.world import World
from samestep.errors import InputError
from samestep.loading.reading import LocalBatch


def to_device(batch: LocalBatch, device: torch.device) -> LocalBatch:
    if device.type == "cpu":
        return batch
    return batch._replace(microbatches=_moved(batch.microbatches, device))


def _moved(tree: Any, device: torch.device) -> Any:
    """On a GPU the copy runs on its own stream, beside the step before."""
    if device.type != "cuda" or not all(map(_is_plain, tree_leaves(tree))):
        return tree_map(lambda leaf: leaf.to(device) if hasattr(leaf, "to") else leaf, tree)
    compute, copier = torch.cuda.current_stream(device), copy_stream(device)

    def send(leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            leaf = leaf.to(device, non_blocking=True)
            leaf.record_stream(compute)
        return leaf

    with torch.cuda.stream(copier):
        tree = tree_map(send, tree)
    compute.wait_stream(copier)
    return tree


def _is_plain(leaf: Any) -> bool:
    return isinstance(leaf, Tensor) or not hasattr(leaf, "to")


@cache
def copy_stream(device: torch.device) -> "torch.cuda.Stream":
    return torch.cuda.Stream(device)


def tensors_in(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def detached(tree: Any) -> Any:
    return tree_map(lambda leaf: leaf.detach() if isinstance(leaf, Tensor) else leaf, tree)


class BatchJoiner:
    """The means to join this rank's microbatches with those of the others, in the batch's order.

    `sizes` are the rows of each microbatch here, and `counts` the rows of each rank.
    """

    def __init__(self, world: World, sizes: Sequence[int], counts: Sequence[int]) -> None:
        self._world, self._sizes, self._counts = world, sizes, counts
        self._whole = world.size == 1 and len(sizes) == 1

    def outputs(self, parts: list[Any], strict: bool) -> Any:
        """Unless `strict`, an output without rows is taken from the first microbatch."""
        if self._whole:
            return parts[0]
        leaves, structure = tree_flatten(parts[0])
        columns = zip(*(tree_leaves(part) for part in parts), strict=True)
        joined = []
        for first, column in zip(leaves, columns, strict=True):
            if isinstance(first, Tensor) and self._has_rows(column):
                joined.append(self._tensors(column))
            elif strict and first is not None:
                found = (
                    f"of shape {tuple(first.shape)}" if isinstance(first, Tensor) else repr(first)
                )
                raise InputError(
                    "With whole_batch_loss, forward must return tensors with one row per sample, "
                    f"but for {self._sizes[0]} samples one output is {found}. Stack views along "
                    "axis 1, and read parameters such as a temperature inside loss."
                )
            else:
                joined.append(first)
        return tree_unflatten(joined, structure)

    def batch(self, parts: list[Any]) -> Any:
        """The global batch. An entry of a dict, list or tuple travels only once it is read."""
        first = parts[0]
        if self._whole:
            return first
        if isinstance(first, Mapping):
            return _LazyMapping(self, parts)
        if isinstance(first, Tensor) and self._has_rows(parts):
            return self._tensors(parts)
        if isinstance(first, list | tuple) and not any(isinstance(item, str) for item in first):
            return _LazySequence(self, parts)
        if isinstance(first, list | tuple | np.ndarray) and self._has_rows(parts):
            shares = self._world.all_gather([row for part in parts for row in part])
            return [row for share in shares for row in share]
        return first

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
        return torch.cat(self._world.all_gather_rows(torch.cat(list(column)), self._counts))


class _Lazy:
    """A global batch whose entries are gathered when they are first read."""

    def __init__(self, joiner: BatchJoiner, parts: list[Any]) -> None:
        self._joiner, self._parts = joiner, parts
        self._joined: dict[Any, Any] = {}

    def __len__(self) -> int:
        return len(self._parts[0])

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, slice):
            return [self[i] for i in range(len(self))[key]]
        if key not in self._joined:
            self._joined[key] = self._joiner.batch([part[key] for part in self._parts])
        return self._joined[key]


class _LazyMapping(_Lazy, Mapping):
    """A lazy batch that stands for a dict."""

    def __iter__(self) -> Iterator[Any]:
        return iter(self._parts[0])

    def __contains__(self, key: object) -> bool:
        return key in self._parts[0]


class _LazySequence(_Lazy, Sequence):
    """A lazy batch that stands for a list or a tuple."""

    def __getattr__(self, name: str) -> Any:
        fields = getattr(self._parts[0], "_fields", ())  # A named tuple.
        if name not in fields:
            raise AttributeError(name)
        return self[fields.index(name)]
