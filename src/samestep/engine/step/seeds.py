"""The random state that dropout and its like see during a step."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch

from samestep._torch import register_generator
from samestep.derivation import Stream, derive
from samestep.randomness import seed_all


class Seeds:
    """The seeding of the global generators during a step.

    Each step starts from a state that follows from its number. A pass that is run twice (for SAM,
    or for a whole-batch loss) starts from the same state both times.

    A captured graph cannot reseed. It switches between generators instead, one for each pass
    that is entered, and `begin` seeds them all before the replay.
    """

    def __init__(self, seed: int, rank: int, device: torch.device) -> None:
        self._seed, self._rank, self._device = seed, f"{Stream.RANK} {rank}", device
        self._key, self._phase = partial(derive, seed), ""
        self._entered: list[str] = []
        self._generators: list[tuple[str, torch.Generator]] = []
        self._capturing = False
        self._watched: list[tuple[Any, ...]] | None = None

    def begin(self, step: int) -> None:
        self._key, self._entered = partial(derive, self._seed, Stream.STEP, step), []
        self._phase = ""
        seed_all(self._key(self._rank), self._device)
        for place, generator in self._generators:
            generator.manual_seed(self._key(place))

    def enter_phase(self, name: str) -> None:
        self._phase = f"{Stream.PHASE} {name} "
        self.enter(self._rank)

    def enter_pass(self, microbatch: int) -> None:
        self.enter(f"{self._rank} {Stream.PASS} {microbatch}")

    def enter_shared(self) -> None:
        """For work that every rank must do alike."""
        self.enter(Stream.ALL_RANKS)

    def enter(self, place: str) -> None:
        place = self._phase + place
        if self._capturing:
            self._default().graphsafe_set_state(self._generators[len(self._entered)][1])
        else:
            self._note_host_state()
            seed_all(self._key(place), self._device)
            self._note_host_state()
        self._entered.append(place)

    @contextmanager
    def watching(self) -> Iterator[list[bool]]:
        """Afterwards the list tells, for each seeding, whether Python or NumPy drew from it."""
        draws: list[bool] = []
        states = self._watched = []
        self._note_host_state()
        try:
            yield draws
        finally:
            self._note_host_state()
            self._watched = None
            draws += [old != new for old, new in zip(states[::2], states[1::2], strict=True)]

    def _note_host_state(self) -> None:
        if self._watched is not None:
            state: Any = np.random.get_state()
            self._watched.append((random.getstate(), state[1].tobytes(), state[2]))

    def _default(self) -> torch.Generator:
        return torch.cuda.default_generators[self._device.index]

    def prepare_capture(self) -> None:
        """Call after an eager step, which shows how many generators the graph needs."""
        own = self._default().graphsafe_get_state()
        self._generators = [(place, own.clone_state()) for place in self._entered]

    def register(self, graph: "torch.cuda.CUDAGraph") -> None:
        for _, generator in self._generators:
            register_generator(graph, generator)

    @contextmanager
    def capturing(self) -> Iterator[None]:
        own = self._default().graphsafe_get_state()
        self._entered, self._capturing = [], True
        try:
            yield
        finally:
            self._default().graphsafe_set_state(own)
            self._capturing = False
