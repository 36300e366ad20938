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
from samestep.engine.evaluation.evaluator import Evaluation
from samestep.engine.evaluation.samples import write_samples
from samestep.engine.evaluation.sets import Evaluations, Evaluators
from samestep.engine.memory import is_out_of_memory
from samestep.engine.rewinding import Attributes
from samestep.engine.step.attributes import changed, digest, snapshot
from samestep.errors import InputError
from samestep.task import Task, implements

log = logging.getLogger(__name__)

# Any other error may come from the untrained weights, as a precision of 0/0 does.
_MISTAKES = (InputError, NameError, AttributeError, TypeError, KeyError, ImportError)


def rehearse_validation(task: Task, evaluators: Evaluators, world: World) -> None:
    """Predict, score and write once. The task must be in eval mode."""
    before = Attributes(task)
    if evaluators:
        _rehearse_scores(task, evaluators, world, before)
    elif task.config.schedule.name == "plateau":
        raise InputError(
            'schedule.name=plateau follows a validation score, but dataset("val") gives no data. '
            "Return some, or choose another schedule."
        )
    if implements(task, "write_samples"):
        with tempfile.TemporaryDirectory() as folder:
            world.task_on_main(lambda: write_samples(task, Path(folder, "samples")))
        before.put_back()


def _rehearse_scores(task: Task, evaluators: Evaluators, world: World, before: Attributes) -> None:
    """On every rank alone."""
    # What fails on a few samples is tried on all, since a score may need every class.
    for most in (evaluators.batch_size, task.config.evaluate.samples):
        with world.independent(), world.patient():
            error = _failure(task, evaluators, most, world.size)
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


def _failure(task: Task, evaluators: Evaluators, most: int | None, ranks: int) -> Exception | None:
    """Of `score` or the writers. An error of `predict` or the loss is raised."""
    states = [_state_of(task)] if ranks > 1 else []
    results = {name: evaluator.predict_alone(most) for name, evaluator in evaluators.items()}
    states += [_state_of(task)] if ranks > 1 else []
    try:
        with _silenced():
            for name, result in results.items():
                result.scores = evaluators[name].score(result)
            _require_the_criterion(task, Evaluations(results).scores)
            for result in results.values():
                _write(task, result)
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
    schedule = task.config.schedule
    if schedule.name == "plateau" and schedule.metric.partition(":")[2] not in scores:
        raise InputError(
            f"schedule.metric={schedule.metric}, but the scores are {', '.join(scores) or 'none'}. "
            "Name one of those."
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
