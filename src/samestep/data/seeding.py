"""Gives each sample its own randomness, whichever generator the dataset draws from."""

import random
from collections.abc import Iterator
from types import ModuleType
from typing import Any

import numpy as np
import torch

from samestep.randomness import derive, seed_host

_GENERATORS = (np.random.Generator, np.random.RandomState, random.Random, torch.Generator)
_DEPTH = 6  # Enough for Subset(ConcatDataset([dataset with a Compose of transforms])).
_WIDTH = 64  # A longer list holds samples, not transforms.


class Seeder:
    """Seeds the global generators and those stored on a dataset or its transforms.

    A stored generator would otherwise be copied into every worker and repeat itself there.
    """

    def __init__(self, dataset: Any) -> None:
        self._stored = list(_find_generators(dataset, _DEPTH, set()))

    def __call__(self, key: int) -> None:
        seed_host(key)
        for number, generator in enumerate(self._stored):
            _seed(generator, derive(key, number))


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
