"""Grouped k-fold cross-validation: one ordinary run for each fold, in one folder."""

import csv
import statistics
import sys
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

import samestep
from samestep.data import fingerprint, printable, write_csv
from samestep.recipes.mri import splits
from samestep.recipes.mri.cohort import read_cohort

_STOPPED = 75
_FIRST_SETTINGS = """
    seed batch_size steps epochs init_from precision optimizer name lr weight_decay momentum betas
    eps trust clip_norm sam_rho ema reference_batch schedule warmup start floor milestones factor
    data label path_column subject_column modality regression positive split_seed folds fold
    grid_size span_mm balance model block patch width depth heads mlp pooling dropout
    embedding_dropout layer_drop mixing mixup cutmix alpha classes label_mean label_deviation
    trained_on
""".split()  # noqa: SIM905
"""Those of samestep 0.1, which named the default folder by all of them."""


def command(
    settings: Annotated[list[str] | None, typer.Argument(help="key=value, as for train.")] = None,
) -> None:
    """Train one model for each fold of the subjects, and print the test scores over the folds.

    The same command continues after a stop.
    """
    folds = cross_validate(*settings or ())
    if folds is None:
        raise typer.Exit(_STOPPED)
    header, *rows = _summary(folds)
    print(f"{header[0]:<18}", *(f"{name:>9}" for name in header[1:]))
    for name, *values in rows:
        print(f"{name:<18}", *("missing".rjust(9) if v is None else f"{v:9.3f}" for v in values))


def cross_validate(*settings: str, **keywords: Any) -> list[dict[str, float]] | None:
    """Each fold's test scores, or None if a fold was stopped. Settings are as for `train`."""
    config = samestep.config("mri", *settings, **keywords)
    if config.fold is not None:
        raise samestep.InputError(
            "cross-validate runs every fold. Leave fold= out, or give it to samestep train."
        )
    if config.data is None:
        raise samestep.InputError("Name the scans with data=, as for samestep train.")
    folder = config.run or _default_folder(config)
    if (folder / "config.yaml").exists():
        raise samestep.InputError(f"{folder} holds a single run. Name another folder with run=.")
    cohort = read_cohort(config)
    count = splits.fold_count(cohort, config)
    runs, folds = [folder / f"fold-{fold}" for fold in range(count)], []
    for fold, run in enumerate(runs):
        print(f"Fold {fold} ({fold + 1} of {count}): {printable(run)}", file=sys.stderr)
        keywords |= {"fold": fold, "run": run}
        result = samestep.train("mri", *settings, **keywords)
        if result.status != "finished":
            return None
        if result.task.config.trained_on != splits.cohort_fingerprint(cohort):
            raise samestep.InputError(
                f"{config.data} has changed since {run} was trained, so the folds would overlap. "
                "Restore the data, or name another folder with run=."
            )
        folds.append(samestep.evaluate(run, split="test"))
    header, *rows = _summary(folds)
    write_csv(folder / "scores.csv", header, rows)
    _pool_predictions(runs, folder)
    print(f"Scores and out-of-fold predictions are in {printable(folder)}", file=sys.stderr)
    return folds


def _default_folder(config: samestep.Config) -> Path:
    """Later settings count only where they are changed, so that they rename no folder."""
    kind = type(config)
    free = {name for name, field in kind.model_fields.items() if samestep.Free in field.metadata}

    def left_out(group: Any, defaults: Any) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for name, value in group:
            if name not in _FIRST_SETTINGS and value == getattr(defaults, name):
                found[name] = True
            elif isinstance(value, samestep.Group):
                found[name] = left_out(value, getattr(defaults, name))
        return found

    exclude = left_out(config, kind.model_construct()) | dict.fromkeys(free, True)
    return Path("runs", f"mri-folds-{fingerprint(config.model_dump_json(exclude=exclude))[:8]}")


def _summary(folds: list[dict[str, float]]) -> list[list[Any]]:
    """A header, then a row for each score. Folds in which it is undefined do not enter its mean."""
    rows: list[Any] = [["score", *(f"fold {i}" for i in range(len(folds))), "mean", "deviation"]]
    for name in dict.fromkeys(name for fold in folds for name in fold):
        if not name.endswith(("_low", "_high")):
            values = [fold[name] for fold in folds if name in fold]
            deviation = statistics.stdev(values) if len(values) > 1 else None
            rows.append([name, *(f.get(name) for f in folds), statistics.mean(values), deviation])
    return rows


def _pool_predictions(runs: list[Path], folder: Path) -> None:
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
