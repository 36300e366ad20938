"""Which files a fold of a cross-validation tests, for every recipe that has one."""

from copy import copy
from typing import Annotated, Any

from pydantic import BeforeValidator

import samestep
from samestep.data import Collection


def _number_or_column(value: Any) -> Any:
    try:
        count = int(str(value))
    except ValueError:
        return value
    if count < 2:
        raise ValueError("it should be 2 or more, or the name of a column")
    return count


Folds = Annotated[int | str, BeforeValidator(_number_or_column)]


def with_named_folds(files: Collection, config: Any) -> Collection:
    """With `folds=COLUMN`, each of that column's values is a fold."""
    if not isinstance(config.folds, str):
        return files
    try:
        return _by_column(files, config)
    except samestep.InputError:
        if config.trained_on is None:
            raise
        return files  # Other data than the run's, which is not divided.


def _by_column(files: Collection, config: Any) -> Collection:
    if files.rows is None:
        raise samestep.InputError(
            f"folds={config.folds} names a column, but {config.data} has no table. Give a table "
            "with that column, or a number of folds."
        )
    cells, files = files.rows[config.folds], copy(files)
    files.folds = Collection(files.files, labels=cells).labels  # Each in one spelling.
    if len(fold_names(files)) < 2:
        raise samestep.InputError(
            f"The column {config.folds!r} of {config.data} needs two or more values to leave one "
            "out. Name another column with folds=, or a number."
        )
    return files


def fold_names(files: Collection) -> list[str]:
    """Those that come with the data, in the order of the folds' numbers."""
    pool = files.take([i for i, split in enumerate(given_splits(files)) if split != "test"])
    return Collection(pool.files, labels=pool.folds).classes


def fold_count(files: Collection, config: Any) -> int:
    return len(fold_names(files)) or config.folds


def fold_splits(files: Collection, config: Any, seed: int = 0, stratify: bool = True) -> list[str]:
    """Each file's "train" or "test" in `config.fold`. The data's own test files get ""."""
    folded = files.fold(config.fold, fold_count(files, config), seed, stratify)
    return [{"train": "train", "val": "test", "test": ""}[split] for split in given_splits(folded)]


def given_splits(files: Collection) -> list[str]:
    return list(files.splits or ["train"] * len(files))
