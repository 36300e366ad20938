"""A validation of a few samples before the first step, so that a mistake shows at once."""

import logging
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from samestep._torch import as_if_alone
from samestep.cluster.world import World
from samestep.engine.evaluation.evaluator import Evaluation, Evaluator
from samestep.engine.memory import is_out_of_memory
from samestep.engine.rewinding import Attributes
from samestep.engine.step.attributes import changed, digest, snapshot
from samestep.errors import InputError
from samestep.task import Task

log = logging.getLogger(__name__)

# Any other error may come from the untrained weights, as a precision of 0/0 does.
_MISTAKES = (InputError, NameError, AttributeError, TypeError, KeyError, ImportError)


def rehearse_validation(task: Task, evaluator: Evaluator, world: World) -> None:
    """Predict, score and write once, on every rank alone. The task must be in eval mode."""
    before = Attributes(task)
    # What fails on a few samples is tried on all, since a score may need every class.
    for most in (evaluator.batch_size, task.config.evaluate.samples):
        with world.patient():
            error = _failure(task, evaluator, most, world.size)
        before.put_back()
        if error is None:
            break
    if isinstance(error, _MISTAKES):
        raise error
    if error is not None:
        log.warning(
            f"With the weights that the run starts from, validation fails with "
            f"{type(error).__name__}: {error}. If it does so later too, the run saves and ends."
        )


def _failure(task: Task, evaluator: Evaluator, most: int | None, ranks: int) -> Exception | None:
    """Of `score` or the writers. An error of `predict` or the loss is raised."""
    states = [_state_of(task)] if ranks > 1 else []
    evaluation = evaluator.predict_alone(most)
    states += [_state_of(task)] if ranks > 1 else []
    try:
        with _silenced():
            _require_the_criterion(task, evaluator.score(evaluation))
            _write(task, evaluation)
    except Exception as error:
        if is_out_of_memory(error):
            raise
        return error
    if states and (kept := set(changed(*states)) & set(changed(states[1], _state_of(task)))):
        raise InputError(
            f"predict() adds to {min(kept)}, and score() resets it. With several processes each "
            "predicts only some samples, and one scores. Return from predict what score needs, and "
            "update the metric there, from the rows."
        )
    return None


def _state_of(task: Task) -> dict[str, Any]:
    return snapshot(task) | {name: digest(buffer) for name, buffer in task.named_buffers()}


def _require_the_criterion(task: Task, scores: dict[str, float]) -> None:
    criterion = task.config.evaluate.best
    if criterion.partition(":")[2] not in ("", "loss", *scores):
        raise InputError(
            f"evaluate.best={criterion}, but the scores are {', '.join(scores) or 'none'}. Name "
            "one of those, or set evaluate.best=last. A score that is undefined should be None."
        )


def _write(task: Task, evaluation: Evaluation) -> None:
    rows, samples = evaluation.rows, evaluation.samples
    with tempfile.TemporaryDirectory() as folder, as_if_alone():
        if rows:
            out = Path(folder, task.prediction_name("val"))
            out.parent.mkdir(parents=True, exist_ok=True)
            task.write_predictions(rows, samples, out)
        task.write_pictures(rows, samples, Path(tempfile.mkdtemp(dir=folder)))


@contextmanager
def _silenced() -> Iterator[None]:
    """What a score has to say about a few samples would only mislead."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(before)
