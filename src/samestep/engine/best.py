"""A run's best weights: scored again on new samples, and at the end with their predictions."""

import logging
import math
from collections.abc import Callable
from typing import Any

from torch.utils.data import Subset

from samestep.atomic import remove_partial_files
from samestep.engine.evaluation.predictions import write_pictures, write_predictions
from samestep.engine.evaluation.sets import Evaluations
from samestep.engine.faults import bad_sample
from samestep.engine.progress import Progress
from samestep.engine.setup import Setup
from samestep.engine.weights import load_checkpoint_weights, set_clock
from samestep.errors import InputError, RunError
from samestep.run.checkpoints import Checkpoint
from samestep.run.folder import RunFolder
from samestep.run.scores import save_scores
from samestep.task import Task

log = logging.getLogger(__name__)


def update_best(setup: Setup, folder: RunFolder, interrupted: Callable[[], bool]) -> bool:
    """Score the best weights so far on this start's samples, if they differ. False if interrupted.

    A score can be compared only with scores of the same samples.
    """
    progress, criterion = setup.state.progress, setup.criterion
    best, name = progress.best, criterion.score
    if best is None or best.samples == criterion.samples or not progress.best_is_by(name):
        return True
    step, scores = best.step, {}
    if setup.evaluators:
        checkpoint = setup.step.world.from_main(lambda: _best_checkpoint(folder, progress))
        if (evaluation := _validate(setup, checkpoint, interrupted)) is None:
            return False
        step, scores = checkpoint.progress["step"], evaluation.defined_scores
    if name in scores:
        update = {"step": step, "value": scores[name], "samples": criterion.samples}
        progress.best = best.model_copy(update=update | {"scores": scores})
        if best.samples is None and math.isclose(scores[name], best.value, rel_tol=1e-4):
            return True
        outcome = f"Step {step} now has {name} {scores[name]:.4g}, which later steps must beat."
    else:
        progress.best, outcome = None, "The best is chosen afresh."
    progress.stale_validations = 0
    log.warning(
        f"The validation's samples have changed since step {best.step} was found best, with "
        f"{name} {best.value:.4g}. {outcome}"
    )
    return True


def _validate(
    setup: Setup, checkpoint: Checkpoint, interrupted: Callable[[], bool]
) -> Evaluations | None:
    """With the weights of `checkpoint`. Afterwards the state is as it was."""
    state, saved = setup.state, setup.state.copy()
    try:
        with state.evaluating():
            with setup.step.world.patient():
                load_checkpoint_weights(state.task, checkpoint)
            return setup.evaluators.run(state.task.config.evaluate.samples, interrupted)
    finally:
        state.load_state_dict(saved)
        set_clock(state.task, state.progress)


def evaluate_best(
    setup: Setup, folder: RunFolder, of_last: Evaluations | None, interrupted: Callable[[], bool]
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
    if not setup.evaluators:
        world.task_on_main(lambda: _draw_without_data(task, folder))
        return True
    evaluation = of_last if summary.best_step == setup.state.step else None
    if (evaluation := evaluation or setup.evaluators.run(None, interrupted)) is None:
        return False
    summary.val = evaluation.defined_scores
    summary.left_out = [bad_sample(sample) for sample in evaluation.unreadable]
    world.task_on_main(lambda: _write_outputs(task, evaluation, folder))
    return True


def _write_outputs(task: Task, evaluation: Evaluations, folder: RunFolder) -> None:
    save_scores(folder, "", evaluation.to_save("val", int(task.step)))
    for own, result in evaluation.by_folder().items():
        write_predictions(task, result, folder.predictions / own / task.prediction_name("val"))
        write_pictures(task, result.rows, result.samples, folder.pictures / own)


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
        best = Checkpoint.of(folder, progress.best_step)
        return best.verify(["model", "ema"])
    except InputError as error:
        log.warning(f"{error} The last weights stand in for the best.")
        return Checkpoint.of(folder, progress.step)
