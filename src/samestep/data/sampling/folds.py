"""`fold`: the parts of a cross-validation."""

import heapq
from collections.abc import Sequence
from typing import Any

import numpy as np

from samestep.data.sampling.arguments import length_of, one_each, whole
from samestep.data.sampling.samplers import Sampler
from samestep.data.sampling.views import View, sampler_of
from samestep.derivation import Stream, derive, hashed
from samestep.errors import InputError

_MISSING = ("", "nan", "<NA>")


def fold(
    dataset: Any, index: int, count: int, groups: Sequence[Any] | None = None
) -> tuple[Any, Any]:
    """The training and the validation part of fold `index` (from 0) of `count`, for any seed.

    Each sample is validated in one fold. `groups` has a name or a number for each sample, and
    samples that share one stay together. None, NaN and "" share with nobody. The folds are as
    equal as the groups allow. Both parts have their `indices` in `dataset`.
    """
    length = length_of(dataset, "fold's dataset")
    if whole(index, 0, "fold's index") >= whole(count, 2, "fold's count"):
        raise InputError(f"There is no fold {index} of {count}. They count from 0 to {count - 1}.")
    numbers = np.arange(length) if groups is None else _numbered(groups, length)
    if len(sizes := np.bincount(numbers)) < count:
        what = "samples" if groups is None else "groups"
        raise InputError(f"{len(sizes)} {what} cannot fill {count} folds. Use fewer folds.")
    is_held, order = _dealt(sizes, count)[numbers] == index, sampler_of(dataset)
    train, val = (Part(dataset, np.flatnonzero(mask), order) for mask in (~is_held, is_held))
    return train, val


def _numbered(groups: Any, length: int) -> np.ndarray:
    """By first appearance, so that renaming the groups changes nothing."""
    numbers: dict[Any, int] = {}
    names = one_each(groups, length, "fold's groups").tolist()
    keys = (object() if name is None or str(name) in _MISSING else name for name in names)
    return np.array([numbers.setdefault(key, len(numbers)) for key in keys])


def _dealt(sizes: np.ndarray, count: int) -> np.ndarray:
    """Each group's fold. The largest go first, each to the fold that has least."""
    order = np.lexsort((hashed(np.arange(len(sizes)), derive(Stream.FOLDS)), -sizes))
    folds, loads = np.empty_like(order), [(0, number) for number in range(count)]
    for group, size in zip(map(int, order), map(int, sizes[order]), strict=True):
        load, folds[group] = loads[0]
        heapq.heapreplace(loads, (load + size, loads[0][1]))
    return folds


class Part(View):
    def __init__(self, dataset: Any, indices: np.ndarray, order: Sampler | None) -> None:
        super().__init__([dataset], order and order.take(indices), "fold", indices)
        self.indices = indices

    def __len__(self) -> int:
        return len(self.indices)

    def members(self, index: int) -> list[tuple[Any, int]]:
        return [(self.parts[0], int(self.indices[index]))]
