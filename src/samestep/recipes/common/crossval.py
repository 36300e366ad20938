"""Grouped k-fold cross-validation: one ordinary run for each fold, in one folder.

The task has the settings `folds`, `fold` and `trained_on`, and the methods `survey_folds`,
`score_answers` and `draw_answers`. In a fold, its `write_predictions` calls `save_answers`.
"""

import csv
import math
import statistics
import sys
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import numpy as np
import typer

import samestep
from samestep.data import fingerprint, printable, write_csv
from samestep.recipes.common.events.detection import Answers

_STOPPED = 75
_FIRST_SETTINGS = """
    seed batch_size steps epochs init_from precision optimizer name lr weight_decay momentum betas
    eps trust clip_norm sam_rho ema reference_batch schedule warmup start floor milestones factor
    data label path_column subject_column modality regression positive split_seed folds fold
    grid_size span_mm balance model block patch width depth heads mlp pooling dropout
    embedding_dropout layer_drop mixing mixup cutmix alpha classes label_mean label_deviation
    trained_on
""".split()  # noqa: SIM905
"""Those of `mri` in samestep 0.1, which named the default folder by all of them."""


class Survey(NamedTuple):
    """What a cross-validation must know of the data before it trains."""

    names: list[str]
    """Of the folds that come with the data, if any do."""
    fingerprint: str
    """What a run on this data has as `trained_on`."""


class Scores(NamedTuple):
    folds: list[dict[str, float]]
    pooled: dict[str, float]
    """Of all folds' test predictions together."""


def command(recipe: str, kind: Callable[[], Any]) -> Callable[..., None]:
    """`samestep RECIPE cross-validate`. `kind` gives the recipe's class."""

    def run(
        settings: Annotated[
            list[str] | None, typer.Argument(help="key=value, as for train.")
        ] = None,
    ) -> None:
        """Train one model for each fold, and print the test scores of each and of all together.

        The same command continues after a stop.
        """
        if (scores := cross_validate(recipe, kind(), *settings or ())) is None:
            raise typer.Exit(_STOPPED)
        header, *rows = _summary(scores)
        width = max(18, *(len(printable(name)) for name, *_ in rows))
        print(header[0].ljust(width), *(f"{name:>9}" for name in header[1:]))
        for name, *values in rows:
            cells = ("missing".rjust(9) if v is None else f"{v:9.3f}" for v in values)
            print(printable(name).ljust(width), *cells)

    return run


def cross_validate(recipe: str, kind: Any, *settings: str, **keywords: Any) -> Scores | None:
    """The test scores, or None if a fold was stopped. Settings are as for `train`."""
    config = samestep.config(recipe, *settings, **keywords)
    if config.fold is not None:
        raise samestep.InputError(
            "cross-validate runs every fold. Leave fold= out, or give it to samestep train."
        )
    if config.data is None:
        raise samestep.InputError("Name the files with data=, as for samestep train.")
    folder = config.run or _default_folder(recipe, config)
    if (folder / "config.yaml").exists():
        raise samestep.InputError(f"{folder} holds a single run. Name another folder with run=.")
    survey = kind.survey_folds(config)
    count = len(survey.names) or config.folds
    runs, folds = [folder / f"fold-{fold}" for fold in range(count)], []
    # Such as covariates, which may be new to folds that have finished.
    scoring = {name: getattr(config, name) for name in _free(type(config)) - _free(samestep.Config)}
    for fold, run in enumerate(runs):
        tested = f", testing on {printable(survey.names[fold])}" if survey.names else ""
        print(f"Fold {fold} ({fold + 1} of {count}{tested}): {printable(run)}", file=sys.stderr)
        keywords |= {"fold": fold, "run": run}
        result = samestep.train(recipe, *settings, **keywords)
        if result.status != "finished":
            return None
        if result.task.config.trained_on != survey.fingerprint:
            raise samestep.InputError(
                f"{config.data} has changed since {run} was trained, so the folds would overlap. "
                "Restore the data, or name another folder with run=."
            )
        folds.append(samestep.evaluate(run, split="test", **scoring))
    task = kind(result.task.config.replace(**scoring))
    answers = _pool_answers(runs)
    pooled = {k: float(v) for k, v in task.score_answers(answers).items() if math.isfinite(v)}
    header, *rows = _summary(scores := Scores(folds, pooled))
    write_csv(folder / "scores.csv", header, rows)
    _pool_predictions(runs, folder)
    task.draw_answers(answers, folder)
    print(f"Scores and out-of-fold predictions are in {printable(folder)}", file=sys.stderr)
    return scores


def save_answers(out: Path, answers: Answers) -> None:
    """Beside the predictions `out`."""
    np.savez(out.with_name(f"{out.stem}-answers.npz"), **answers)  # type: ignore[arg-type]


def _pool_answers(runs: list[Path]) -> Answers:
    parts = []
    for run in runs:
        with np.load(run / "predictions" / "test-answers.npz") as file:
            parts.append(dict(file))
    shared = (name for name in parts[0] if all(name in part for part in parts))
    return {name: np.concatenate([part[name] for part in parts]) for name in shared}


def _free(kind: type[samestep.Config]) -> set[str]:
    return {name for name, field in kind.model_fields.items() if samestep.Free in field.metadata}


def _default_folder(recipe: str, config: samestep.Config) -> Path:
    """Later settings count only where they are changed, so that they rename no folder."""
    kind, first = type(config), _FIRST_SETTINGS if recipe == "mri" else ()

    def left_out(group: Any, defaults: Any) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for name, value in group:
            if name not in first and value == getattr(defaults, name, ...):
                found[name] = True
            elif isinstance(value, samestep.Group):
                found[name] = left_out(value, getattr(defaults, name))
        return found

    exclude = left_out(config, kind.model_construct()) | dict.fromkeys(_free(kind), True)
    digest = fingerprint(config.model_dump_json(exclude=exclude))[:8]
    return Path("runs", f"{recipe}-folds-{digest}")


def _summary(scores: Scores) -> list[list[Any]]:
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
