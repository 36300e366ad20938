"""What a run's folder tells of the data that it was started with."""

from contextlib import suppress
from pathlib import Path
from typing import Any

import samestep
from samestep.data import read_json

SPLIT_FILE = "split.csv"
SPLIT_COLUMNS = ("path", "subject", "label", "split", "digest")


def has_begun(run: Path) -> bool:
    return any(run.glob("checkpoints/step-*"))


def trained_run(task: samestep.Task) -> Path | None:
    """The run whose weights `task` has. None for a task that is about to train or resume."""
    return task.config.run if task.step else None


def is_other_data(task: samestep.Task, fingerprint: str) -> bool:
    """Whether data is not the run's own, and so needs nothing held out, if the recipe can tell.

    Data to train on is always divided. So is the changed folder of a run without a saved split.
    """
    config, run = task.config, task.config.run
    if hasattr(config, "trained_on") and run and task.step and is_imported(run):
        return bool(config.trained_on != fingerprint)
    if getattr(config, "trained_on", None) in (None, fingerprint):
        return False
    if run is None or not task.step:
        return run is None
    return has_split(run) or not is_own_path(config)


def unsaved_training_set(run: Path | None) -> tuple[int, str] | None:
    """The size and fingerprint of its training set, for a run that has begun without a split."""
    if run is None or has_split(run) or not has_begun(run):
        return None
    record = record_of(run)
    return (record["samples"], record["fingerprint"]) if record.get("fingerprint") else None


def is_own_path(config: Any) -> bool:
    return bool(record_of(config.run)["requested"].get("data") == str(config.data))


def has_split(run: Path) -> bool:
    """A file of that name with another header is the user's."""
    with suppress(FileNotFoundError), (run / SPLIT_FILE).open("rb") as file:
        return file.readline().strip() == ",".join(SPLIT_COLUMNS).encode()
    return False


def is_imported(run: Path) -> bool:
    return bool(record_of(run).get("imported"))


def record_of(run: Path) -> Any:
    return read_json(run / "run.json")
