"""`mix`: several datasets in fixed shares."""

import math
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from fractions import Fraction
from itertools import accumulate
from typing import Any

import numpy as np

from samestep.data.sampling.arguments import amounts, length_of
from samestep.data.sampling.samplers import Epochs, Sampler
from samestep.data.sampling.views import View, sampler_of
from samestep.derivation import Stream, derive, hashed
from samestep.errors import InputError

_LONGEST_BLOCK = 10**9  # Its square fits in int64.


def mix(datasets: Sequence[Any], weights: Sequence[float]) -> Any:
    """A dataset that trains on `datasets` in the proportions of `weights`.

    A block is the shortest run of positions that the weights divide exactly: 4 for `[3, 1]`, and
    10 for `[0.7, 0.3]`. Every block has each source's quota, evenly spread. Each source goes
    through its own shuffled epochs, or its own `index_at`. A weight may be 0.

    By index, and so for evaluation, the sources stand one after another. Their joint length is
    the run's epoch, whatever the weights.
    """
    is_one = hasattr(datasets, "__getitem__") and not isinstance(datasets, list | tuple)
    if is_one or not isinstance(datasets, Iterable):
        raise InputError(f"mix takes a list of datasets, not a {type(datasets).__name__}.")
    if not (parts := list(datasets)):
        raise InputError("mix got no datasets. Give it one or more.")
    samplers = []
    for number, part in enumerate(parts):
        length = length_of(part, f"Source {number} of mix")
        samplers.append(sampler := sampler_of(part) or Epochs([length]))
        if sampler.batch_size:
            raise InputError(
                f"mix would take the batches of {sampler.name} apart. Mix first, and put "
                f"{sampler.name} around the mixture."
            )
    quotas = _quotas(amounts(weights, len(parts), "mix's weights", "datasets"))
    return Mixture(parts, Turns(samplers, quotas))


def _quotas(weights: np.ndarray) -> list[int]:
    """Whole numbers in these proportions, to about one part in `_LONGEST_BLOCK`."""
    exact = [Fraction(str(weight)) for weight in weights]  # As text, 0.1 is a tenth.
    if not (total := sum(exact)):
        raise InputError("mix's weights are all zero. Give a source a weight above zero.")
    shares = [weight and max(weight / total, Fraction(1, _LONGEST_BLOCK)) for weight in exact]
    block = math.lcm(*(share.limit_denominator(_LONGEST_BLOCK).denominator for share in shares))
    return [round(share * min(block, _LONGEST_BLOCK)) for share in shares]


class Turns(Sampler):
    """Which source has each position, and how many it has had before."""

    name = "mix"

    def __init__(self, samplers: list[Sampler], quotas: list[int]) -> None:
        self._samplers, self.quotas = samplers, quotas
        self.edges = list(accumulate((sampler.length for sampler in samplers), initial=0))
        self.length = self.edges[-1]

    def _at(self, positions: np.ndarray, seed: int) -> np.ndarray:
        indices = np.empty_like(positions)
        for source, at, own, own_seed in self._dealt(positions, seed):
            indices[at] = self.edges[source] + self._samplers[source](own, own_seed)
        return indices

    def replacement(self, position: int, seed: int, key: int, attempt: int) -> int:
        ((source, _, own, own_seed),) = self._dealt(np.array([position]), seed)
        index = self._samplers[source].replacement(int(own[0]), own_seed, key, attempt)
        return self.edges[source] + index

    def _dealt(
        self, positions: np.ndarray, seed: int
    ) -> Iterator[tuple[int, np.ndarray, np.ndarray, int]]:
        """A source, which of the positions it has, and its own positions and seed for them.

        Each source takes evenly spaced places among those that the earlier ones left in a block.
        Its first is random, or some process would always get the same source.
        """
        if not (free := sum(self.quotas)):
            raise InputError("This fold of mix has only sources of weight zero. Use other folds.")
        (blocks, places), at = np.divmod(positions, free), np.arange(len(positions))
        for source, quota in enumerate(self.quotas):
            if quota:
                start = hashed(blocks, derive(seed, Stream.TURNS, source)) % np.uint64(free)
                taken, rest = np.divmod(places * quota + start.astype(np.int64), free)
                if (mine := rest + quota >= free).any():
                    own = (blocks * quota + taken)[mine]
                    yield source, at[mine], own, derive(seed, Stream.SOURCE, source)
                blocks, places, at = blocks[~mine], (places - taken)[~mine], at[~mine]
                free -= quota

    def take(self, indices: np.ndarray) -> "Turns":
        """A source of which nothing is left drops out."""
        pieces = np.split(indices, np.searchsorted(indices, self.edges[1:-1]))
        kept = [source for source, piece in enumerate(pieces) if len(piece)]
        samplers = [self._samplers[i].take(pieces[i] - self.edges[i]) for i in kept]
        return Turns(samplers, [self.quotas[i] for i in kept])


class Mixture(View):
    def __init__(self, parts: list[Any], turns: Turns) -> None:
        super().__init__(parts, turns, "mix", turns.quotas)
        self._edges = turns.edges

    def __len__(self) -> int:
        return self._edges[-1]

    def members(self, index: int) -> list[tuple[Any, int]]:
        source = bisect_right(self._edges, index) - 1
        return [(self.parts[source], index - self._edges[source])]
