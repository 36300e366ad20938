"""A sweep's grid: its points, and the names of their folders."""

import itertools
import math
import re
from collections.abc import Iterator, Mapping, Sequence, Sized
from typing import Any

import xxhash

from samestep.configuration.parsing import SettingsLayer
from samestep.configuration.yaml_reader import Unquoted
from samestep.data.strings import encode
from samestep.errors import InputError

Grid = Mapping[str, Sequence[Any]]

MAX_RUNS = 10_000

_LONGEST_VALUE = 40
_LONGEST_NAME_BYTES = 255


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
        if (
            key == "run"
            or isinstance(values, str)
            or not (isinstance(values, Sized) and len(values))
        ):
            raise InputError(
                f"Cannot sweep {key}={values!r}. Give a list of values of a setting other than run."
            )
    if (count := math.prod(map(len, grid.values()))) > MAX_RUNS:
        sizes = " × ".join(f"{len(values):,} of {key}" for key, values in grid.items())
        raise InputError(
            f"The sweep has {count:,} runs ({sizes}), more than the limit of {MAX_RUNS:,}. "
            "Sweep fewer values, or fewer settings at a time."
        )
    named: dict[str, SettingsLayer] = {}
    for values in itertools.product(*grid.values()):
        point = dict(zip(grid, values, strict=True))
        name = _fitted(",".join(f"{key}={_readable(value)}" for key, value in point.items()))
        if name in named:
            raise InputError("The sweep has a value twice. Give each once.")
        named[name] = point
    return named


def _fitted(name: str) -> str:
    """Within what a file system allows a folder's name."""
    if len(whole := encode(name)) <= _LONGEST_NAME_BYTES:
        return name
    return f"{whole[:200].decode(errors='ignore')}-{xxhash.xxh3_64_hexdigest(whole)}"


def _readable(value: Any) -> str:
    text = str(value)
    safe = re.sub(r"[^\w.+-]+", "_", text).strip("_")[-_LONGEST_VALUE:]
    return safe if safe == text else f"{safe}-{xxhash.xxh32_hexdigest(encode(text))[:4]}"
