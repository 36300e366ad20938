"""Calls a task's `write_samples`, and keeps samples/ in step with the checkpoints."""

import shutil
from pathlib import Path

from samestep._torch import as_if_alone
from samestep.atomic import partial_name, remove_partial_files
from samestep.derivation import Stream, derive
from samestep.engine.progress import Progress
from samestep.engine.step.losses import NoGradUnlessNeeded
from samestep.randomness import seed_all
from samestep.run.files import staging, writing
from samestep.run.steps import saved_steps, step_path
from samestep.task import Task


def write_samples(task: Task, out: Path) -> None:
    """The folder `out` appears whole. Its seed never changes, so that it shows the learning."""

    def write() -> None:
        seed_all(derive(task.config.seed, Stream.WRITTEN_SAMPLES), task.step.device)
        with as_if_alone():
            task.write_samples(staged)

    with writing(out):
        out.parent.mkdir(exist_ok=True)
        with staging(out.with_name(partial_name())) as staged:
            NoGradUnlessNeeded()(write)
            staged.rename(out)


def drop_lost_samples(folder: Path, progress: Progress) -> None:
    """Those that a start wrote after its last checkpoint, which will be written again."""
    first = progress.step + progress.is_validated
    for path in (step_path(folder, step) for step in saved_steps(folder) if step >= first):
        with writing(path):
            shutil.rmtree(path)
    remove_partial_files(folder)
