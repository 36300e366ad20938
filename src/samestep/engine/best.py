"""The end of a run: its best weights, their scores, and their predictions."""

import logging
from collections.abc import Callable
from typing import Any

from torch.utils.data import Subset

from samestep.atomic import remove_partial_files
from samestep.engine.evaluation.evaluator import Evaluation
from samestep.engine.evaluation.predictions import write_pictures, write_predictions
from samestep.engine.faults import bad_sample
from samestep.engine.progress import Progress
from samestep.engine.setup import Setup
from samestep.engine.weights import load_checkpoint_weights
from samestep.errors import InputError, RunError
from samestep.run.checkpoints import Checkpoint, checkpoint_path
from samestep.run.folder import RunFolder
from samestep.task import Task

log = logging.getLogger(__name__)


def evaluate_best(
    setup: Setup, folder: RunFolder, of_last: Evaluation | None, interrupted: Callable[[], bool]
) -> bool:
    """Leave the best weights in the task and their scores in the summary. False if interrupted.

    `of_last` is a full evaluation of the last weights, which need not be repeated.
    """
    task, world, summary = setup.state.task, setup.step.world, setup.summary
    best = world.from_main(lambda: _best_checkpoint(folder, setup.state.progress))
    with world.patient():
        load_checkpoint_weights(task, best)
    task.train(False)
    summary.best_step = best.progress["step"]
    if world.is_main:
        remove_partial_files(folder.predictions)
        remove_partial_files(folder.pictures)
    if setup.evaluator is None:
        world.from_main(lambda: _draw_without_data(task, folder))
        return True
    evaluation = of_last if summary.best_step == setup.state.step else None
    if (evaluation := evaluation or setup.evaluator.run(None, interrupted)) is None:
        return False
    summary.val = evaluation.defined_scores
    summary.left_out = [bad_sample(sample) for sample in evaluation.unreadable]
    if world.is_main:
        with world.patient():
            write_predictions(task, evaluation, folder.predictions / task.prediction_name("val"))
            write_pictures(task, evaluation.rows, evaluation.samples, folder.pictures)
    return True


def _draw_without_data(task: Task, folder: RunFolder) -> None:
    """A generative model needs no rows for its pictures. Most other tasks do."""
    nothing: Any = []
    try:
        write_pictures(task, {}, Subset(nothing, []), folder.pictures)
    except RunError:
        raise
    except Exception as error:
        log.info(
            f"No pictures: without validation data write_pictures gets no rows ({error!r:.200})."
        )


def _best_checkpoint(folder: RunFolder, progress: Progress) -> Checkpoint:
    try:
        best = Checkpoint(checkpoint_path(folder.checkpoints, progress.best_step))
        return best.verify(["model", "ema"])
    except InputError as error:
        log.warning(f"{error} The last weights stand in for the best.")
        return Checkpoint(checkpoint_path(folder.checkpoints, progress.step))
