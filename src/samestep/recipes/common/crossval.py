"""Grouped k-fold cross-validation: one ordinary run for each fold, in one folder.

The task has the settings `folds`, `fold` and `trained_on`, and the methods `score_answers` and
`draw_answers`. Its `files_to_fold` gives the data, and what a run on that has as `trained_on`. In a
fold, its `write_predictions` calls `save_answers`.
"""

import math
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

import samestep
from samestep.data import fingerprint, printable, write_csv
from samestep.recipes.common.results.pooling import Scores, pool_answers, pool_predictions, summary
from samestep.recipes.common.splits.folds import fold_count, fold_names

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
        header, *rows = summary(scores)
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
    files, trained_on = kind.files_to_fold(config)
    names, count = fold_names(files), fold_count(files, config)
    runs, folds = [folder / f"fold-{fold}" for fold in range(count)], []
    # Such as covariates, which may be new to folds that have finished.
    scoring = {name: getattr(config, name) for name in _free(type(config)) - _free(samestep.Config)}
    for fold, run in enumerate(runs):
        tested = f", testing on {printable(names[fold])}" if names else ""
        print(f"Fold {fold} ({fold + 1} of {count}{tested}): {printable(run)}", file=sys.stderr)
        keywords |= {"fold": fold, "run": run}
        result = samestep.train(recipe, *settings, **keywords)
        if result.status != "finished":
            return None
        if result.task.config.trained_on != trained_on:
            raise samestep.InputError(
                f"{config.data} has changed since {run} was trained, so the folds would overlap. "
                "Restore the data, or name another folder with run=."
            )
        folds.append(samestep.evaluate(run, split="test", **scoring))
    task = kind(result.task.config.replace(**scoring))
    answers = pool_answers(runs)
    pooled = {k: float(v) for k, v in task.score_answers(answers).items() if math.isfinite(v)}
    header, *rows = summary(scores := Scores(folds, pooled))
    write_csv(folder / "scores.csv", header, rows)
    pool_predictions(runs, folder)
    task.draw_answers(answers, folder)
    print(f"Scores and out-of-fold predictions are in {printable(folder)}", file=sys.stderr)
    return scores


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
