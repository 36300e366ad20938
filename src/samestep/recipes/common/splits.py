"""Which split each file of a run is in, also when the data is not what the run started with."""

from collections.abc import Callable
from typing import Any, TypeVar

import samestep
from samestep.data import Collection

T = TypeVar("T")


def is_other_data(config: Any, fingerprint: str) -> bool:
    """Whether data differs from what the run was started with, if the recipe records that."""
    return getattr(config, "trained_on", None) not in (None, fingerprint)


def take_split(
    files: Collection, split: str, config: Any, divide: Callable[[Collection, Any], Collection]
) -> Collection | None:
    """The files of one split. Other data without splits needs none held out, so it stays whole."""
    if files.splits is None and is_other_data(config, files.fingerprint):
        return files
    return divide(files, config).split(split)


def require_training(training: T | None, config: Any, noun: str) -> T:
    """The training split, which a run cannot do without. `noun` names one of its samples."""
    if training is None:
        raise samestep.InputError(
            f"{config.data} has no training {noun}s. Add a train/ folder, or rows whose split is "
            "train."
        )
    return training
