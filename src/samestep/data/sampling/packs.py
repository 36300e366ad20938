"""`pack`: short samples that share a row."""

from bisect import bisect_left, insort
from collections import defaultdict
from itertools import pairwise
from typing import Any

import numpy as np

from samestep.data.sampling.arguments import amounts, length_of, whole
from samestep.data.sampling.samplers import Epochs
from samestep.data.sampling.views import View, sampler_of, source_of
from samestep.data.strings import Indices
from samestep.derivation import Stream, derive, hashed
from samestep.errors import InputError


def pack(dataset: Any, lengths: Indices, tokens: int) -> Any:
    """A dataset of lists of samples, whose `lengths` add up to at most `tokens` in each list.

    Every sample is in one list. The lists are the same in each epoch and for any seed, and
    `batch_size` counts them. The task's `collate` joins each list into a row.
    """
    count, tokens = length_of(dataset, "pack's dataset"), whole(tokens, 1, "pack's tokens")
    sizes = amounts(lengths, count, "pack's lengths")
    if too_long := np.flatnonzero(sizes > tokens).tolist():
        name = source_of(dataset, too_long[0]) or f"sample {too_long[0]}"
        raise InputError(
            f"pack cannot fit {len(too_long):,} sample(s) into tokens={tokens}: {name} has "
            f"{sizes[too_long[0]]}, and the longest {sizes.max()}. Cut them, or raise tokens."
        )
    if (order := sampler_of(dataset)) is not None and not isinstance(order, Epochs):
        raise InputError(
            f"pack would lose the order of {order.name}. Pack the samples first, and put "
            f"{order.name} around the packs."
        )
    # An empty sample counts as one token, or all of them would go into one pack.
    sizes = np.ceil(sizes).astype(np.int64).clip(min=1)
    leaders = np.empty(count, np.int64)
    for start, stop in pairwise(order.edges if order else (0, count)):
        leaders[start:stop] = start + _best_fit(sizes[start:stop], tokens)
    return Packs(dataset, leaders, order and order.take(np.unique(leaders)))


def _best_fit(sizes: np.ndarray, tokens: int) -> np.ndarray:
    """For each sample, the one that began its pack. The longest go first, where they fit best."""
    leaders = np.empty(len(sizes), np.int64)
    rooms: list[int] = []  # The keys of `packs_with`, ascending.
    packs_with: dict[int, list[int]] = defaultdict(list)
    ties = hashed(np.arange(len(sizes)), derive(Stream.PACKS))
    order = np.lexsort((ties, -sizes))
    for sample, size in zip(map(int, order), map(int, sizes[order]), strict=True):
        room, leader = tokens, sample
        if (at := bisect_left(rooms, size)) < len(rooms):
            leader = packs_with[room := rooms[at]].pop()
            if not packs_with[room]:
                del rooms[at]
        if not packs_with[room - size]:
            insort(rooms, room - size)
        packs_with[room - size].append(leader)
        leaders[sample] = leader
    return leaders


class Packs(View):
    is_packed = True

    def __init__(self, dataset: Any, leaders: np.ndarray, order: Epochs | None) -> None:
        self._samples = np.argsort(leaders, kind="stable")
        self._edges = np.append(0, np.cumsum(np.unique(leaders, return_counts=True)[1]))
        super().__init__([dataset], order, "pack", self._samples, self._edges)

    def __len__(self) -> int:
        return len(self._edges) - 1

    def members(self, index: int) -> list[tuple[Any, int]]:
        samples = self._samples[self._edges[index] : self._edges[index + 1]]
        return [(self.parts[0], sample) for sample in samples.tolist()]
