"""Checks of a run's data: that it has a training split, and is what the run started with."""

from typing import Any, TypeVar

import samestep

T = TypeVar("T")


def is_other_data(config: Any, fingerprint: str) -> bool:
    """Whether data differs from what the run was started with, if the recipe records that."""
    return getattr(config, "trained_on", None) not in (None, fingerprint)


def require_training(training: T | None, config: Any, noun: str) -> T:
    """The training split, which a run cannot do without. `noun` names one of its samples."""
    if training is None:
        raise samestep.InputError(
            f"{config.data} has no training {noun}s. Add a train/ folder, or rows whose split is "
            "train."
        )
    return training
