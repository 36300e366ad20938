"""Gives each sample its own randomness, whichever generator the dataset draws from."""

import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any, TypeVar

import numpy as np
import torch

from samestep.derivation import Stream, derive
from samestep.loading.references import WIDTH, reachable
from samestep.randomness import seed_python_and_numpy

GENERATORS = (np.random.Generator, np.random.RandomState, random.Random, torch.Generator)
_DEPTH = 6  # Generators this near are numbered as they are found, which is part of the run format.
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
        if self._stored:
            for number, generator in enumerate(self._stored):
                _seed(generator, derive(key, number))

    @property
    def has_stored(self) -> bool:
        return bool(self._stored)

    def distant(self, root: Any) -> list[Any]:
        """The generators that `root` can reach and this does not seed. They are for `lent`."""
        # `from random import random` leads to a global generator, and so does SciPy.
        python, numpy = random.random.__self__, np.random.random.__self__  # type: ignore[attr-defined]
        known = {id(each) for each in (python, numpy, torch.default_generator, *self._stored)}
        return [x for x in reachable(root) if _has_host_state(x) and id(x) not in known]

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
            if next_draws() == _DRAWS_AFTER_ZERO:
                return samples
            self._draws = True
        samples = read()
        if self._draws is None and self._key is not None:
            drawn = next_draws()
            seed_python_and_numpy(self._key)
            self._draws = drawn != next_draws()
        return samples


@contextmanager
def lent(generators: list[Any], key: int) -> Iterator[None]:
    """Seeded inside the block, and then as they were, since other code may draw from them too."""
    states = [_state(generator) for generator in generators]
    for number, generator in enumerate(generators):
        _seed(generator, derive(key, Stream.DISTANT, number))
    try:
        yield
    finally:
        for generator, state in zip(generators, states, strict=True):
            _set_state(generator, state)


def _has_host_state(value: Any) -> bool:
    if isinstance(value, torch.Generator):
        return value.device.type == "cpu"
    return isinstance(value, GENERATORS) and not isinstance(value, random.SystemRandom)


def _state(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return generator.getstate() if isinstance(generator, random.Random) else generator.get_state()


def _set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif isinstance(generator, random.Random):
        generator.setstate(state)
    else:
        generator.set_state(state)


def next_draws() -> tuple[float, float]:
    """Of Python's and NumPy's global generators, which tell cheaply whether those were used."""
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
    if isinstance(value, GENERATORS):
        yield value
    elif depth:
        members = (
            value if isinstance(value, list | tuple | dict) else getattr(value, "__dict__", ())
        )
        if len(members) <= WIDTH:
            for member in members.values() if isinstance(members, dict) else members:
                yield from _find_generators(member, depth - 1, seen)
