"""Which samples form each step's batch. Pure arithmetic."""

from typing import Any

import numpy as np

from samestep.data.sampling.samplers import Sampler
from samestep.derivation import Stream, derive, hashed, shuffle
from samestep.errors import InputError

_BLOCK = 4096  # Samples looked up at once, which spreads NumPy's cost per call.
_TRIED = 256  # Positions on which a dataset's own order is tried before step 1.


class Order:
    """The dataset indices of any step, from the seed alone.

    With 10 samples in batches of 4, steps 1 and 2 take the first 8 places of epoch 0's shuffle,
    steps 3 and 4 those of epoch 1's. With `weights`, each place is an independent draw.
    A `sampler` has no such epochs: steps 1, 2 and 3 take its places 0 to 11.
    """

    def __init__(
        self,
        length: int,
        batch_size: int,
        seed: int,
        weights: Any = None,
        sampler: Sampler | None = None,
    ) -> None:
        if length == 0:
            raise InputError("The training set is empty. Check the data setting.")
        if batch_size > length and weights is None and sampler is None:
            raise InputError(
                f"batch_size={batch_size} is more than the {length} training samples. "
                f"Set batch_size={length} or less."
            )
        self.length, self.batch_size, self.seed = length, batch_size, seed
        self.steps_per_epoch = steps_per_epoch(length, batch_size)
        self._cumulative = None if weights is None else _cumulative(weights, length)
        self._first, self._block = 0, np.empty((0, batch_size), dtype=np.int64)
        self._sampler = sampler
        if sampler is not None:
            _check_sampler(sampler, batch_size, seed, weights)

    def indices(self, step: int) -> list[int]:
        """The global batch of `step`, which counts from 1."""
        if not 0 <= step - self._first < len(self._block):
            self._first, self._block = step, self._look_up(step)
        return self._block[step - self._first].tolist()

    def replacement(self, step: int, row: int, attempt: int) -> int:
        """The sample to try in place of an unreadable one."""
        key = derive(self.seed, Stream.REPLACEMENT, step, row, attempt)
        if self._sampler is not None:
            position = (step - 1) * self.batch_size + row
            return self._sampler.replacement(position, self.seed, key, attempt)
        if self._cumulative is None:
            return key % self.length
        return int(self._draw(np.zeros(1), key)[0])

    def _look_up(self, step: int) -> np.ndarray:
        count = max(1, _BLOCK // self.batch_size)
        if self._sampler is not None:
            positions = (step - 1) * self.batch_size + np.arange(count * self.batch_size)
            return self._sampler(positions, self.seed).reshape(count, -1)
        epoch, batch = divmod(step - 1, self.steps_per_epoch)
        count = min(count, self.steps_per_epoch - batch)
        places = np.arange(batch * self.batch_size, (batch + count) * self.batch_size)
        key = derive(self.seed, Stream.ORDER, epoch)
        if self._cumulative is None:
            return shuffle(places, self.length, key).reshape(count, -1)
        return self._draw(places, key).reshape(count, -1)

    def _draw(self, places: np.ndarray, key: int) -> np.ndarray:
        assert self._cumulative is not None
        uniform = (hashed(places, key) >> np.uint64(11)) / 2.0**53
        return np.searchsorted(self._cumulative, uniform, side="right")


def steps_per_epoch(length: int, batch_size: int) -> int:
    return max(1, length // batch_size)


def _check_sampler(sampler: Sampler, batch_size: int, seed: int, weights: Any) -> None:
    if weights is not None:
        raise InputError(
            f"The task has sample_weights(), but the order of its data comes from {sampler.name}. "
            "Remove one of them. samestep.data.mix gives weights to whole datasets."
        )
    if sampler.batch_size not in (None, batch_size):
        raise InputError(
            f"{sampler.name} makes batches of {sampler.batch_size}, but the run has "
            f"batch_size={batch_size}. Pass it self.config.batch_size."
        )
    positions = np.arange(max(batch_size, _TRIED))
    if not np.array_equal(sampler(positions, seed)[1:], sampler(positions[1:], seed)):
        raise InputError(
            "index_at gave other indices when it was asked for the same positions again, so a "
            "resume would read other samples. Compute each index from its position and the seed "
            "alone, not from a generator's next draw or from the other positions."
        )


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
