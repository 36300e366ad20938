"""Joining the test results of a cross-validation's folds."""

import csv
import statistics
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from samestep.recipes.common.results.answers import Answers


class Scores(NamedTuple):
    folds: list[dict[str, float]]
    pooled: dict[str, float]
    """Of all folds' test predictions together."""


def save_answers(out: Path, answers: Answers) -> None:
    """Beside the predictions `out`."""
    np.savez(out.with_name(f"{out.stem}-answers.npz"), **answers)  # type: ignore[arg-type]


def pool_answers(runs: list[Path]) -> Answers:
    parts = []
    for run in runs:
        with np.load(run / "predictions" / "test-answers.npz") as file:
            parts.append(dict(file))
    shared = (name for name in parts[0] if all(name in part for part in parts))
    return {name: np.concatenate([part[name] for part in parts]) for name in shared}


def summary(scores: Scores) -> list[list[Any]]:
    """A header, then a row for each score. Folds in which it is undefined do not enter its mean."""
    folds, pooled = scores
    numbered = (f"fold {i}" for i in range(len(folds)))
    rows: list[Any] = [["score", *numbered, "mean", "deviation", "pooled", "low", "high"]]
    names = dict.fromkeys(name for each in (pooled, *folds) for name in each)
    for name in names:
        if not (name.endswith(("_low", "_high")) and name.rpartition("_")[0] in names):
            values = [fold[name] for fold in folds if name in fold]
            mean = statistics.mean(values) if values else None
            deviation = statistics.stdev(values) if len(values) > 1 else None
            together = (pooled.get(name + end) for end in ("", "_low", "_high"))
            rows.append([name, *(fold.get(name) for fold in folds), mean, deviation, *together])
    return rows


def pool_predictions(runs: list[Path], folder: Path) -> None:
    """Join the folds' test predictions, and add up their confusion matrices."""
    tables = [run / "predictions" / "test.csv" for run in runs]
    joined = (
        [*row, fold] for fold, path in enumerate(tables) for row in islice(_rows(path), 1, None)
    )
    _write_rows(folder / "predictions.csv", [*next(_rows(tables[0])), "fold"], joined)
    matrices = [run / "predictions" / "test-confusion.csv" for run in runs]
    if matrices[0].exists():
        lines = zip(*map(_rows, matrices), strict=True)
        header = next(lines)[0]
        sums = ([rows[0][0], *np.array([row[1:] for row in rows], int).sum(0)] for rows in lines)
        _write_rows(folder / "confusion.csv", header, sums)


# Cells are copied as they stand: `write_csv` has already made them safe for a spreadsheet.
def _rows(path: Path) -> Iterator[list[str]]:
    with path.open(encoding="utf-8", newline="") as file:
        yield from csv.reader(file)


def _write_rows(path: Path, header: list[str], rows: Iterable[list[Any]]) -> None:
    with path.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows(chain([header], rows))
