"""`by_length`: batches that need little padding."""

from typing import Any

import numpy as np

from samestep.data.sampling.arguments import amounts, length_of, whole
from samestep.data.sampling.samplers import Epochs, Sampler, grouped
from samestep.data.sampling.views import View, sampler_of
from samestep.data.strings import Indices
from samestep.derivation import Stream, derive, shuffle
from samestep.errors import InputError

_POOL = 64  # Batches that are sorted together.


def by_length(dataset: Any, lengths: Indices, batch_size: int) -> Any:
    """The same samples, in batches of similar `lengths`. `batch_size` must be the run's.

    Up to 64 batches of the dataset's own order are sorted by length, cut into batches again and
    shuffled, so each epoch has other batches.
    """
    count = length_of(dataset, "by_length's dataset")
    sizes = amounts(lengths, count, "by_length's lengths").astype(np.float64)
    inner = sampler_of(dataset) or Epochs([count])
    if inner.batch_size:
        raise InputError("This dataset is in batches by_length already. Call by_length once.")
    pools = Pools(inner, sizes, whole(batch_size, 1, "by_length's batch_size"))
    return Sorted([dataset], pools, "by_length", sizes, pools.batch_size)


class Pools(Sampler):
    """Another sampler's positions, rearranged within pools that do not cross an epoch's end."""

    name = "by_length"
    batch_size: int

    def __init__(self, inner: Sampler, lengths: np.ndarray, batch_size: int) -> None:
        self._inner, self._lengths, self.batch_size = inner, lengths, batch_size
        self.length, self._steps = len(lengths), max(1, len(lengths) // batch_size)
        # One pool for a whole epoch would sort into the same batches every time.
        self._pools = min(self._steps, max(2, -(-self._steps // _POOL)))
        # An incomplete last batch is left out, so that no pool holds a sample twice.
        left_out = max(0, self.length - self._steps * batch_size)
        self._skipped = left_out if isinstance(inner, Epochs) else 0
        self._latest: tuple[Any, ...] = (None, None)

    def _at(self, positions: np.ndarray, seed: int) -> np.ndarray:
        return self._inner(self._rearranged(positions, seed), seed)

    def replacement(self, position: int, seed: int, key: int, attempt: int) -> int:
        (moved,) = self._rearranged(np.array([position]), seed).tolist()
        return self._inner.replacement(moved, seed, key, attempt)

    def take(self, indices: np.ndarray) -> "Pools":
        return Pools(self._inner.take(indices), self._lengths[indices], self.batch_size)

    def _rearranged(self, positions: np.ndarray, seed: int) -> np.ndarray:
        moved = np.empty_like(positions)
        for pool, at in grouped(positions // self.batch_size * self._pools // self._steps):
            if (latest := self._latest)[0] != (pool, seed):
                self._latest = latest = (pool, seed), self._sorted(pool, seed)
            moved[at] = latest[1][positions[at] - self._start(pool)]
        return moved

    def _start(self, pool: int) -> int:
        return -(-pool * self._steps // self._pools) * self.batch_size

    def _sorted(self, pool: int, seed: int) -> np.ndarray:
        positions = np.arange(self._start(pool), self._start(pool + 1))
        positions += pool // self._pools * self._skipped
        order = np.argsort(self._lengths[self._inner(positions, seed)], kind="stable")
        batches = positions[order].reshape(-1, self.batch_size)
        count, key = len(batches), derive(seed, Stream.BATCHES, pool)
        return batches[shuffle(np.arange(count), count, key)].reshape(-1)


class Sorted(View):
    def __len__(self) -> int:
        return len(self.parts[0])

    def members(self, index: int) -> list[tuple[Any, int]]:
        return [(self.parts[0], index)]
