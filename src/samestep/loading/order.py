"""Which samples form each step's batch, and who computes which part of it. Pure arithmetic."""

from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from samestep.errors import InputError
from samestep.randomness import GOLDEN, MIX_ROUNDS, Stream, derive

Span = tuple[int, int]

_BLOCK = 4096  # Samples looked up at once, which spreads NumPy's cost per call.
_SMALL = 4096  # Up to this length a shuffle is a sort: a Feistel network on few bits is biased.


def _hash(values: np.ndarray, key: int) -> np.ndarray:
    x = values.astype(np.uint64) * np.uint64(GOLDEN) + np.uint64(key)
    for shift, factor in MIX_ROUNDS:
        x = (x ^ (x >> np.uint64(shift))) * np.uint64(factor)
    return x


def shuffle(places: np.ndarray, length: int, key: int) -> np.ndarray:
    """What stands at `places` in one random order of `range(length)`, in constant memory."""
    if length <= _SMALL:
        return np.argsort(_hash(np.arange(length), key), kind="stable")[places]
    half = np.uint64(((length - 1).bit_length() + 1) // 2)
    mask = (np.uint64(1) << half) - np.uint64(1)
    values = places.astype(np.uint64)
    # A Feistel network permutes a power of four; whatever lands beyond `length` goes round again.
    outside = np.ones(len(values), dtype=bool)
    while outside.any():
        left, right = values[outside] >> half, values[outside] & mask
        for round_number in range(6):
            left, right = right, left ^ (_hash(right, derive(key, round_number)) & mask)
        values[outside] = (left << half) | right
        outside = values >= length
    return values.astype(np.int64)


class Order:
    """The dataset indices of any step, from the seed alone.

    With 10 samples in batches of 4, steps 1 and 2 take the first 8 places of epoch 0's shuffle,
    steps 3 and 4 those of epoch 1's. With `weights`, each place is an independent draw.
    """

    def __init__(self, length: int, batch_size: int, seed: int, weights: Any = None) -> None:
        if length == 0:
            raise InputError("The training set is empty. Check the data setting.")
        if batch_size > length and weights is None:
            raise InputError(
                f"batch_size={batch_size} is more than the {length} training samples. "
                f"Set batch_size={length} or less."
            )
        self.length, self.batch_size, self.seed = length, batch_size, seed
        self.steps_per_epoch = steps_per_epoch(length, batch_size)
        self._cumulative = None if weights is None else _cumulative(weights, length)
        self._first, self._block = 0, np.empty((0, batch_size), dtype=np.int64)

    def indices(self, step: int) -> list[int]:
        """The global batch of `step`, which counts from 1."""
        if not 0 <= step - self._first < len(self._block):
            self._first, self._block = step, self._look_up(step)
        return self._block[step - self._first].tolist()

    def replacement(self, step: int, row: int, attempt: int) -> int:
        """The sample to try in place of an unreadable one."""
        key = derive(self.seed, Stream.REPLACEMENT, step, row, attempt)
        if self._cumulative is None:
            return key % self.length
        return int(self._draw(np.zeros(1), key)[0])

    def _look_up(self, step: int) -> np.ndarray:
        epoch, batch = divmod(step - 1, self.steps_per_epoch)
        count = min(max(1, _BLOCK // self.batch_size), self.steps_per_epoch - batch)
        places = np.arange(batch * self.batch_size, (batch + count) * self.batch_size)
        key = derive(self.seed, Stream.ORDER, epoch)
        if self._cumulative is None:
            return shuffle(places, self.length, key).reshape(count, -1)
        return self._draw(places, key).reshape(count, -1)

    def _draw(self, places: np.ndarray, key: int) -> np.ndarray:
        assert self._cumulative is not None
        uniform = (_hash(places, key) >> np.uint64(11)) / 2.0**53
        return np.searchsorted(self._cumulative, uniform, side="right")


def steps_per_epoch(length: int, batch_size: int) -> int:
    return max(1, length // batch_size)


def _cumulative(weights: Any, length: int) -> np.ndarray:
    values = np.asarray(weights.cpu() if hasattr(weights, "cpu") else weights, dtype=np.float64)
    if values.shape != (length,):
        raise InputError(
            f"sample_weights() has shape {values.shape}; return one for each of the {length} "
            "training samples."
        )
    if not (np.isfinite(values).all() and (values >= 0).all() and values.any()):
        raise InputError("sample_weights() must be finite, not negative, and not all zero.")
    cumulative = np.cumsum(values)
    return cumulative / cumulative[-1]


def split(span: Span, parts: int, group_size: int = 1) -> list[Span]:
    """Cut a span into at most `parts` pieces of whole groups, as evenly as possible."""
    groups = (span[1] - span[0]) // group_size
    parts = min(parts, groups)
    sizes = [(groups // parts + (i < groups % parts)) * group_size for i in range(parts)]
    return list(pairwise(accumulate(sizes, initial=span[0])))


@dataclass(frozen=True)
class BatchSplit:
    """The division of a global batch's rows among ranks, and within each into microbatches."""

    batch_size: int
    group_size: int = 1
    processes: int = 1
    microbatch: int | None = None

    def __post_init__(self) -> None:
        kept = f"The task keeps groups of {self.group_size} samples together"
        if self.batch_size % self.group_size:
            raise InputError(f"{kept}, so batch_size={self.batch_size} must be a multiple of that.")
        if self.microbatch is not None and self.microbatch < self.group_size:
            raise InputError(f"{kept}, so microbatch={self.microbatch} must be at least that.")
        if self.batch_size // self.group_size < self.processes:
            raise InputError(
                f"batch_size={self.batch_size} leaves some of the {self.processes} processes "
                f"without samples. Set batch_size={self.processes * self.group_size} or more, "
                "or use fewer processes."
            )

    def of_ranks(self) -> list[Span]:
        return split((0, self.batch_size), self.processes, self.group_size)

    def of_microbatches(self, rank: int) -> list[Span]:
        """Every rank makes as many passes as the one with the most rows, where it can."""
        shares = self.of_ranks()
        largest = shares[0][1] // self.group_size
        most = largest if self.microbatch is None else self.microbatch // self.group_size
        return split(shares[rank], -(-largest // most), self.group_size)
