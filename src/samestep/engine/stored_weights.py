"""Finds the weights that a user names: a run's best, a step's, or those in a file."""

import logging
from pathlib import Path

from torch import Tensor

from samestep.engine.progress import Progress
from samestep.errors import InputError
from samestep.run.checkpoints import Checkpoint, DamagedCheckpoint, is_incomplete
from samestep.run.folder import RunFolder
from samestep.run.foreign import read_state_dict
from samestep.run.steps import saved_steps

log = logging.getLogger(__name__)


def find_checkpoint(folder: RunFolder, weights: str | int) -> Checkpoint:
    """`weights` is "best", "last" or a step."""
    steps = saved_steps(folder.checkpoints)
    if not steps:
        raise InputError(
            f"{folder.path} has no checkpoint yet. `samestep train {folder.path}` trains it."
        )
    if weights in ("best", "last"):
        newest = _newest_readable(folder, steps, weights_too=weights == "last")
        best = Progress.model_validate(newest.progress).best_step
        if weights == "last":
            return newest
        # A validation made up for after a resume is in the summary before any checkpoint has it.
        if (summary := folder.read_summary()).status == "finished" and summary.best_step in steps:
            best = summary.best_step or best
        weights = best
    if not str(weights).isdecimal() or int(weights) not in steps:
        raise InputError(
            f"{folder.path} has no weights {weights!r}. Choose best, last, or one of the saved "
            f"steps: {', '.join(map(str, steps))}."
        )
    try:
        return Checkpoint.of(folder, int(weights)).verify(["model", "ema"])
    except DamagedCheckpoint as error:
        raise DamagedCheckpoint(
            f"{error} Choose other weights; the saved steps are {steps}."
        ) from None


def _newest_readable(folder: RunFolder, steps: list[int], weights_too: bool) -> Checkpoint:
    parts = ["model", "ema"] if weights_too else []
    for step in steps[:0:-1]:
        try:
            return Checkpoint.of(folder, step).verify(parts)
        except DamagedCheckpoint as error:
            log.warning(f"{error} Trying the one before.")
    return Checkpoint.of(folder, steps[0]).verify(parts)


def read_weights(path: Path) -> dict[str, Tensor]:
    """From a run folder (its best), a checkpoint, safetensors, or a PyTorch file."""
    if (path / "manifest.json").is_file():
        return Checkpoint(path).weights()
    if path.is_dir():
        return find_checkpoint(RunFolder(path).require(), "best").weights()
    if not path.is_file():
        raise InputError(f"init_from={path} does not exist. Name a run, a checkpoint or a file.")
    if (path.parent / "manifest.json").is_file() and path.parent.name.startswith("step-"):
        checkpoint = Checkpoint(path.parent).verify([part := path.name.partition(".")[0]])
        if part == "model" and is_incomplete(path):
            return checkpoint.weights(raw=True)
    if path.suffix.lower() == ".safetensors" and is_incomplete(path):
        raise InputError(
            f"init_from={path} lacks the frozen weights or the other shards that are stored beside "
            "it. Name the checkpoint in its run, or a file from `samestep export`."
        )
    return read_state_dict(path)
