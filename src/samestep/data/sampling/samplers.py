"""Functions from positions in an endless sequence to the indices of a dataset."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from samestep.data.strings import Indices
from samestep.derivation import Stream, derive, hashed, shuffle
from samestep.errors import InputError

_WINDOW = 8  # Shards whose samples are shuffled together.
_RECENT = 1024  # Positions from which a first replacement is drawn.


class Sampler(ABC):
    """An `index_at`, with what the engine and other samplers must know about it."""

    name: str
    """As the user knows it."""
    length: int
    """Of the dataset."""
    batch_size: int | None = None
    """The one size of batch for which the order is made, if there is one."""

    def __call__(self, positions: Indices, seed: int) -> np.ndarray:
        return self._at(np.array(positions, np.int64), seed)

    @abstractmethod
    def _at(self, positions: np.ndarray, seed: int) -> np.ndarray: ...

    @abstractmethod
    def replacement(self, position: int, seed: int, key: int, attempt: int) -> int:
        """An index that this order could give in place of the one there. `key` is random."""

    @abstractmethod
    def take(self, indices: np.ndarray) -> "Sampler":
        """The same kind of order, for a dataset of only these samples. They ascend."""


class Epochs(Sampler):
    """Every sample once in each epoch: the shards are shuffled, then each window's samples."""

    name = "Shards"

    def __init__(self, counts: Indices) -> None:
        """`counts` are the samples in each shard. An ordinary dataset is one shard."""
        self._counts = np.array([count for count in counts if count], np.int64)
        self.edges = np.append(0, np.cumsum(self._counts))
        self.length = int(self.edges[-1])

    def _at(self, positions: np.ndarray, seed: int) -> np.ndarray:
        epochs, places = np.divmod(positions, self.length)
        for epoch, at in grouped(epochs):
            places[at] = self._shuffled(places[at], derive(seed, Stream.ORDER, epoch))
        return places

    def _shuffled(self, places: np.ndarray, key: int) -> np.ndarray:
        if (count := len(self._counts)) <= _WINDOW:
            return shuffle(places, self.length, key)
        shards = np.argsort(hashed(np.arange(count), derive(key, Stream.SHARDS)), kind="stable")
        edges = np.append(0, np.cumsum(self._counts[shards]))
        cuts = -(-count // _WINDOW)
        windows = edges[np.arange(cuts + 1) * count // cuts]
        for window, at in grouped(_span_of(places, windows)):
            start, stop = windows[window : window + 2].tolist()
            places[at] = start + shuffle(places[at] - start, stop - start, derive(key, window))
        turns = _span_of(places, edges)
        return self.edges[shards[turns]] + places - edges[turns]

    def replacement(self, position: int, seed: int, key: int, attempt: int) -> int:
        return key % self.length

    def take(self, indices: np.ndarray) -> "Epochs":
        return Epochs(np.diff(np.searchsorted(indices, self.edges)))


class OwnOrder(Sampler):
    """A user's `index_at`, whose answers are checked."""

    def __init__(self, index_at: Callable[[np.ndarray, int], Any], length: int, name: str) -> None:
        self._index_at, self.length, self.name = index_at, length, name

    def _at(self, positions: np.ndarray, seed: int) -> np.ndarray:
        indices = np.asarray(self._index_at(positions.copy(), seed))
        if indices.shape != positions.shape or indices.dtype.kind not in "iu":
            raise InputError(
                f"{self.name} returned {indices.dtype} of shape {indices.shape} for "
                f"{len(positions)} positions. Return one whole number for each."
            )
        if (outside := (indices < 0) | (indices >= self.length)).any():
            at = outside.argmax()
            raise InputError(
                f"{self.name} returned {indices[at]} for position {positions[at]}, but the indices "
                f"run from 0 to {self.length - 1}. Positions have no end: wrap them around."
            )
        return indices.astype(np.int64)

    def replacement(self, position: int, seed: int, key: int, attempt: int) -> int:
        """From shortly before, if possible, so that a curriculum does not skip ahead."""
        start, stop = max(0, position - _RECENT * (attempt + 1)), max(position, attempt + 2)
        return int(self([start + key % (stop - start)], seed)[0])

    def take(self, indices: np.ndarray) -> Sampler:
        raise InputError(
            f"fold cannot take samples out of the order of {self.name}. Fold the samples first, "
            "and give the training part that order."
        )


def grouped(labels: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    """Each label, and where it stands."""
    order = np.argsort(labels, kind="stable")
    found, starts = np.unique(labels[order], return_index=True)
    return zip(found.tolist(), np.split(order, starts)[1:], strict=True)


def _span_of(values: np.ndarray, edges: np.ndarray) -> np.ndarray:
    """For each value, the i with `edges[i] <= value < edges[i + 1]`."""
    return np.searchsorted(edges, values, side="right") - 1
