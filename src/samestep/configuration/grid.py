"""A sweep's grid: its points, and the names of their folders."""

import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import xxhash

from samestep.configuration.parsing import SettingsLayer
from samestep.configuration.yaml_reader import Unquoted
from samestep.errors import InputError

Grid = Mapping[str, Sequence[Any]]

_LONGEST_VALUE = 40


def grid_of(words: Sequence[str]) -> Grid:
    """From `key=a,b,c` words. Commas inside brackets belong to the value."""
    grid = {}
    for word in words:
        key, _, values = word.partition("=")
        if not values or key in grid:
            raise InputError(
                f"--sweep {word}: give each key once with its values, as in seed=0,1,2."
            )
        grid[key] = [Unquoted(value) for value in _split(values) if value]
    return grid


def _split(values: str) -> Iterator[str]:
    depth = start = 0
    for token in re.finditer(r"[][{},]", values):
        if token[0] in "[{":
            depth += 1
        elif token[0] in "]}":
            depth = max(0, depth - 1)
        elif token[0] == "," and not depth:
            yield values[start : token.start()]
            start = token.end()
    yield values[start:]


def points(grid: Grid) -> dict[str, SettingsLayer]:
    """Every combination of the grid's values, by the name of its folder."""
    for key, values in grid.items():
        if key == "run" or isinstance(values, str) or not len(values):
            raise InputError(
                f"Cannot sweep {key}={values!r}. Give a list of values of a setting other than run."
            )
    named: dict[str, SettingsLayer] = {}
    for values in itertools.product(*grid.values()):
        point = dict(zip(grid, values, strict=True))
        name = ",".join(f"{key}={_readable(value)}" for key, value in point.items())
        if name in named:
            raise InputError("The sweep has a value twice. Give each once.")
        named[name] = point
    return named


def _readable(value: Any) -> str:
    text = str(value)
    safe = re.sub(r"[^\w.+-]+", "_", text).strip("_")[-_LONGEST_VALUE:]
    return safe if safe == text else f"{safe}-{xxhash.xxh32_hexdigest(text.encode())[:4]}"
