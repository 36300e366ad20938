"""Gives each sample its own randomness, whichever generator the dataset draws from."""

import random
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any, TypeVar

import numpy as np
import torch

from samestep.randomness import derive, seed_python_and_numpy

_GENERATORS = (np.random.Generator, np.random.RandomState, random.Random, torch.Generator)
_DEPTH = 6  # Enough for Subset(ConcatDataset([dataset with a Compose of transforms])).
_WIDTH = 64  # A longer list holds samples, not transforms.
_DRAWS_AFTER_ZERO = random.Random(0).random(), np.random.RandomState(0).random()

Samples = TypeVar("Samples")


class Seeder:
    """A function that seeds the global generators, and those on a dataset or its transforms.

    A stored generator would otherwise be copied into every worker and repeat itself there.
    """

    def __init__(self, dataset: Any) -> None:
        self._stored = list(_find_generators(dataset, _DEPTH, set()))
        self._draws: bool | None = None
        """Whether the dataset uses Python's or NumPy's global generator. None until it is known."""
        self._sparing = False
        self._key: int | None = None

    def __call__(self, key: int) -> None:
        if not self._sparing:
            seed_python_and_numpy(key)
            self._key = key
        torch.default_generator.manual_seed(key)
        for number, generator in enumerate(self._stored):
            _seed(generator, derive(key, number))

    def sparingly(self, read: Callable[[], Samples]) -> Samples:
        """The result of `read`, which seeds and reads the samples of a batch.

        Seeding Python's and NumPy's generators takes longer than reading a small sample, so that
        is left out while the dataset does not use them. If it does after all, `read` runs again.
        """
        if self._draws is False:
            self(0)
            self._sparing = True
            try:
                samples = read()
            finally:
                self._sparing = False
            if _next_draws() == _DRAWS_AFTER_ZERO:
                return samples
            self._draws = True
        samples = read()
        if self._draws is None and self._key is not None:
            drawn = _next_draws()
            seed_python_and_numpy(self._key)
            self._draws = drawn != _next_draws()
        return samples


def _next_draws() -> tuple[float, float]:
    return random.random(), np.random.random()


def _seed(generator: Any, key: int) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = type(generator.bit_generator)(key).state
    elif isinstance(generator, torch.Generator):
        generator.manual_seed(key)
    else:
        generator.seed(key >> 31)


def _find_generators(value: Any, depth: int, seen: set[int]) -> Iterator[Any]:
    if id(value) in seen or isinstance(value, type | ModuleType):
        return
    seen.add(id(value))
    if isinstance(value, _GENERATORS):
        yield value
    elif depth:
        members = (
            value if isinstance(value, list | tuple | dict) else getattr(value, "__dict__", ())
        )
        if len(members) <= _WIDTH:
            for member in members.values() if isinstance(members, dict) else members:
                yield from _find_generators(member, depth - 1, seen)
