"""Turns a grid of values into one request for each combination."""

import itertools
import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import xxhash

from samestep.api.resolution import Layer, Request, TargetLike, request
from samestep.configuration.config_file import absolute
from samestep.configuration.parsing import Text
from samestep.errors import InputError

Grid = Mapping[str, Sequence[Any]]

_LONGEST_VALUE = 40


def grid_of(words: Sequence[str]) -> dict[str, list[Text]]:
    """From `key=a,b,c` words. Commas inside brackets belong to the value."""
    grid = {}
    for word in words:
        key, _, values = word.partition("=")
        if not values or key in grid:
            raise InputError(
                f"--sweep {word}: give each key once with its values, as in seed=0,1,2."
            )
        grid[key] = [Text(value) for value in re.findall(r"(?:\[[^\]]*\]|[^,])+", values)]
    return grid


def expand(target: TargetLike, grid: Grid, layers: Sequence[Layer]) -> list[Request]:
    """Every combination is checked before the first one trains."""
    for key, values in grid.items():
        if key == "run" or isinstance(values, str) or not len(values):
            raise InputError(
                f"Cannot sweep {key}={values!r}. Give a list of values of a setting other than run."
            )
    points = [dict(zip(grid, values, strict=True)) for values in itertools.product(*grid.values())]
    requests = [request(target, [*layers, point]) for point in points]
    first = requests[0]
    if first.saved:
        raise InputError("A sweep needs a task or a YAML file as its target, not a run folder.")
    # Named by the first point and the keys, so that adding values at the end keeps the old runs.
    digest = xxhash.xxh3_64_hexdigest(json.dumps([first.digest, sorted(grid)]).encode())[:8]
    parent = absolute(first.config.run or Path("runs", f"{first.target.name}-sweep-{digest}"))
    names = [
        ",".join(f"{key}={_readable(value)}" for key, value in point.items()) for point in points
    ]
    if len(set(names)) < len(names):
        raise InputError("The sweep has a value twice. Give each once.")
    return [each.changed(run=parent / name) for each, name in zip(requests, names, strict=True)]


def _readable(value: Any) -> str:
    text = str(value)
    safe = re.sub(r"[^\w.+-]+", "_", text).strip("_")[-_LONGEST_VALUE:]
    return safe if safe == text else f"{safe}-{xxhash.xxh32_hexdigest(text.encode())[:4]}"
