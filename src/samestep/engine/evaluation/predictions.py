"""Hands an evaluation's rows to the task's writers."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from torch.utils.data import Subset

from samestep.engine.evaluation.evaluator import Evaluation
from samestep.run.files import writing
from samestep.run.outputs import Inputs, drafting
from samestep.task import Task, overrides


def write_predictions(
    task: Task, evaluation: Evaluation, out: Path, inputs: Inputs | None = None
) -> bool:
    """Returns False when the task predicts nothing.

    The task may add to an earlier file, or refuse to replace it, so it must find a copy of each.
    Which files it writes besides `out` is known only once it has, so it may write a second time.
    """
    if not evaluation.rows:
        return False
    with drafting(out, inputs) as draft:
        draft.restart([out] if out.is_file() else [])
        task.write_predictions(dict(evaluation.rows), evaluation.samples, draft.path)
        earlier = [place for place in draft.places().values() if place.is_file()]
        if set(earlier) - {out}:
            draft.restart(earlier)
            task.write_predictions(dict(evaluation.rows), evaluation.samples, draft.path)
    return True


def write_pictures(task: Task, rows: Mapping[str, Any], samples: Subset, folder: Path) -> None:
    if not overrides(task, "write_pictures"):
        return
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
    try:
        with drafting(folder) as draft:
            task.write_pictures(rows, samples, draft.path)
    finally:
        with suppress(OSError):
            folder.rmdir()  # If it is empty.
