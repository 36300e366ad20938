"""The worst mistakes of an evaluation, for the report to show or play."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import samestep
from samestep.data import write_csv

COUNT = 20

Span = tuple[float, float]
"""A start and an end, in seconds."""


class Mistake(NamedTuple):
    row: int
    """Of the evaluation."""
    true_label: str
    label: str
    score: Any = None
    """How sure the model was of `label`."""
    span: Span | None = None


def worst(badness: np.ndarray, are_wrong: np.ndarray | bool = True) -> list[int]:
    """The indices of the worst among those that are wrong, the very worst first."""
    wrong = np.flatnonzero(np.isfinite(badness) & are_wrong)
    return wrong[np.argsort(-badness[wrong], kind="stable")[:COUNT]].tolist()


def write_mistakes(folder: Path, mistakes: list[Mistake], samples: Any) -> None:
    """Write mistakes.csv, and a file for each row. The dataset has `write_excerpt` for that."""
    write_excerpt: Callable[[int, Span | None, Path], Path] = samples.dataset.write_excerpt
    (folder / "mistakes").mkdir(exist_ok=True)
    lines = []
    for rank, mistake in enumerate(mistakes, 1):
        index, shown = samples.indices[mistake.row], ""
        with suppress(samestep.InputError):  # It may have been deleted since it was scored.
            file = write_excerpt(index, mistake.span, folder / "mistakes" / f"{rank:02}")
            shown = file.relative_to(folder).as_posix()
        times = [f"{time:.3f}" for time in mistake.span] if mistake.span else ["", ""]
        score = "" if mistake.score is None else f"{mistake.score:.3f}"
        answer = mistake.true_label, mistake.label, score
        lines.append([samples.dataset.source(index), *times, *answer, shown])
    header = ["path", "start", "end", "true_label", "label", "score", "shown"]
    write_csv(folder / "mistakes.csv", header, lines)
