"""Reads a batch's samples in one call of `__getitems__`, where that cannot change them."""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from samestep.data.sampling.views import has_packs, holder_of, holders_in
from samestep.loading.hugging_face import transforms_batches
from samestep.loading.seeding import next_draws
from samestep.nested import entries, walk
from samestep.randomness import seed_host

_TRIAL = 64  # Samples that must come out alike both ways, beside the first of each call.


class _Differs(Exception):
    """`__getitems__` does not give what `__getitem__` gives."""


class BatchedReads:
    """A dataset's `__getitems__`, for as long as it can stand in for seeded `__getitem__` calls.

    It must draw no random numbers, and its first samples must equal those read one by one: a batch
    that is padded to its longest sample does not.
    """

    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset
        self.is_possible = all(map(_reads_batches, holders_in(dataset))) and not has_packs(dataset)
        self._agreed = Counter[int]()
        self._dtypes: dict[int, list[Any]] = {}

    def samples(self, indices: Sequence[int]) -> list[Any] | None:
        """None if they have to be read one by one, which also names a sample that is unreadable."""
        if not self.is_possible:
            return None
        groups: dict[int, list[Any]] = defaultdict(list)
        found: dict[int, Any] = {}
        try:
            for row, index in enumerate(indices):
                holder, place = holder_of(self._dataset, index)
                groups[id(holder)].append((holder, row, place))
            for holders, rows, places in (zip(*group, strict=True) for group in groups.values()):
                found |= zip(rows, self._read(holders[0], list(places)), strict=True)
        except Exception as error:
            self.is_possible = not isinstance(error, _Differs)
            return None
        return [found[row] for row in range(len(indices))]

    def _read(self, holder: Any, places: list[int]) -> list[Any]:
        def apart() -> list[Any]:
            return [holder[place] for place in places]

        together = partial(holder.__getitems__, places)
        if self._agreed[id(holder)] >= _TRIAL:
            samples = _without_draws(together, seed=0)
            # One missing value turns a whole column of integers into floats.
            is_usual = _dtypes_of(samples[0]) == self._dtypes[id(holder)]
            return samples if is_usual else _without_draws(apart, seed=0)
        samples = _without_draws(apart, seed=1)  # Another seed, for code that only looks at it.
        try:
            _require_alike(samples, _without_draws(together, seed=0))
        except Exception as error:
            raise _Differs from error
        self._agreed[id(holder)] += len(places) - 1
        self._dtypes[id(holder)] = _dtypes_of(samples[0])
        return samples


def _reads_batches(dataset: Any) -> bool:
    """Not if it only inherits `__getitems__`, and has put its own `__getitem__` before it."""
    for members in map(vars, type(dataset).__mro__):
        if "__getitems__" in members or "__getitem__" in members:
            return callable(members.get("__getitems__")) and not transforms_batches(dataset)
    return False


def _without_draws(read: Callable[[], list[Any]], seed: int) -> list[Any]:
    seed_host(seed)
    samples, drawn = read(), _draws_of_all()
    seed_host(seed)
    if drawn != _draws_of_all():
        raise _Differs
    return samples


def _draws_of_all() -> tuple[float, float, float]:
    return *next_draws(), torch.rand((), dtype=torch.float64).item()


def _dtypes_of(sample: Any) -> list[Any]:
    return [getattr(value, "dtype", None) for value in (sample, *entries(sample).values())]


def _require_alike(ours: Any, theirs: Any) -> None:
    for (one, keys), (other, its_keys) in zip(walk(ours), walk(theirs), strict=True):
        if (type(one), keys) != (type(other), its_keys):
            raise _Differs
        if not keys and _content(one) != _content(other):
            raise _Differs


def _content(leaf: Any) -> Any:
    if isinstance(leaf, Tensor):
        data = leaf.contiguous().reshape(-1).view(torch.uint8).numpy().tobytes()
        return leaf.dtype, leaf.shape, leaf.is_contiguous(), data
    if isinstance(leaf, np.ndarray | np.generic):
        return leaf.dtype, leaf.shape, leaf.flags.c_contiguous, leaf.tobytes()
    return repr(leaf) if isinstance(leaf, float) else leaf
