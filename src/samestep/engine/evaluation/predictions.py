"""Hands an evaluation's rows to the task's writers."""

from pathlib import Path

from samestep.engine.evaluation.evaluator import Evaluation
from samestep.run.files import writing
from samestep.task import Task


def write_predictions(task: Task, evaluation: Evaluation, out: Path) -> bool:
    """Returns False when the task predicts nothing."""
    if evaluation.rows:
        with writing(out):
            out.parent.mkdir(parents=True, exist_ok=True)
            task.write_predictions(evaluation.rows, evaluation.samples, out)
    return bool(evaluation.rows)


def write_pictures(task: Task, evaluation: Evaluation, folder: Path) -> None:
    with writing(folder):
        folder.mkdir(exist_ok=True)
        task.write_pictures(evaluation.rows, evaluation.samples, folder)
        if not any(folder.iterdir()):
            folder.rmdir()
