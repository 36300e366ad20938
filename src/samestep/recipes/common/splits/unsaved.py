"""Finding the split of a run of samestep 0.1, which saved none and used fewer tables and groups."""

import logging
from contextlib import suppress
from typing import Any

import samestep
from samestep.data import Collection
from samestep.recipes.common.splits.record import is_own_path, unsaved_training_set

log = logging.getLogger(__name__)


def files_as_started(task: Any) -> Collection:
    """An `EncoderTask`'s files, in the reading that gives the training set its run began with."""
    config = task.config
    if (started := unsaved_training_set(config.run)) is None:
        return task.list_files(config)
    newest, older = _readings(task, config.tables), _readings(task, False) if config.tables else []
    readings = newest + older
    parts = [task.divide(files, config).split("train") for files in readings]
    if newest and len({part and part.fingerprint for part in parts}) == 1:
        return newest[0]
    for files, part in zip(readings, parts, strict=True):
        if part and _gives(task, part, *started):
            if files not in newest[:1]:
                log.warning(
                    f"{config.run} began without the tables or groups named above, and keeps its "
                    "own labels and split. A new run would use them."
                )
            return files
    if not newest or not is_own_path(config):
        return task.list_files(config)
    raise samestep.InputError(
        f"{config.run} has no split.csv, and no reading of {config.data} gives the files that it "
        "trained on: the data has changed, or its tables were misread when the run began. So its "
        "training files cannot be told from the others. Put the data back, score other data, or "
        f"start a new run with init_from={config.run}."
    )


def _gives(task: Any, training: Collection, samples: int, fingerprint: str) -> bool:
    """A run records only the training files that could be read."""
    with suppress(samestep.InputError):  # Another reading may have other classes.
        if len(training) > samples:
            training = task.open_files(training).collection
    return training.fingerprint == fingerprint


def _readings(task: Any, tables: bool) -> list[Collection]:
    """The files, unless they cannot be read in this way; and the same without their groups."""
    try:
        files = task.list_files(task.config.replace(tables=tables))
    except samestep.InputError:
        return []
    ungrouped = Collection(files.files, files.labels, None, files.splits, files.folds)
    return [files, ungrouped] if files.groups else [files]
