"""Turns a grid of values into one request for each combination."""

from collections.abc import Sequence
from pathlib import Path

from samestep.api.resolution import Request, TargetLike, request
from samestep.configuration.grid import Grid, points
from samestep.configuration.parsing import SettingsLayer
from samestep.configuration.values import absolute, digest
from samestep.errors import InputError


def expand(target: TargetLike, grid: Grid, layers: Sequence[SettingsLayer]) -> list[Request]:
    """Every combination is checked before the first one trains."""
    requests = {name: request(target, [*layers, point]) for name, point in points(grid).items()}
    first = next(iter(requests.values()))
    if first.saved:
        raise InputError("A sweep needs a task or a YAML file as its target, not a run folder.")
    # Named by the first point and the keys, so that adding values at the end keeps the old runs.
    default = Path("runs", f"{first.target.name}-sweep-{digest([first.digest, sorted(grid)])}")
    parent = absolute(first.config.run or default)
    return [each.changed(run=parent / name) for name, each in requests.items()]
