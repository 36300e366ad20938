"""Everything that the benchmarks take from samestep beyond its public API."""

# ruff: noqa: F401

import re
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any
from unittest.mock import patch

import samestep
from samestep.data.sampling.views import sampler_of
from samestep.engine import devices
from samestep.engine.runtime import set_memory_format, single_process_runtime
from samestep.engine.trainer import Trainer
from samestep.loading.division import pass_size
from samestep.loading.order import Order
from samestep.loading.reading import SampleReader, TrainingReader
from samestep.optim.lars import Lars
from samestep.optim.sam import perturbed
from samestep.optim.schedules import Schedule
from samestep.processes import usable_cores
from samestep.recipes.grounding.clips import read_clip, write_clip
from samestep.recipes.grounding.demo import write_relations
from samestep.recipes.hand.demo import SIDE, write_hands
from samestep.recipes.hand.meshes import FACES_FILE
from samestep.recipes.hand.model import MANO_VERTICES
from samestep.recipes.mri.demo import write_scans
from samestep.recipes.video.augment import MEAN, STD
from samestep.recipes.video.datasets import WindowSampler
from samestep.recipes.video.frame_store import VideoCatalog
from samestep.recipes.video.objective import APPEARANCE
from samestep.recipes.video.windows import last_start, speed_clips, window
from samestep.run.checkpoints import newest_sound
from samestep.run.folder import RunFolder
from samestep.run.saving import Saver
from samestep.task import overrides

TRAINING_MODULE = "samestep.api.training"
"""Importing it imports the whole engine."""


def before_each_step(tick: Callable[[], None]) -> AbstractContextManager[Any]:
    """Call `tick` before each training step fetches its batch, and not in the rehearsal.

    It is called from inside the engine, since a captured step runs none of the task's Python.
    """
    take = Trainer._take_step

    def tick_and_take(trainer: Trainer) -> Any:
        tick()
        return take(trainer)

    return patch.object(Trainer, "_take_step", tick_and_take)


def count_workers(task: samestep.Task) -> int:
    """The data workers that samestep would give the task, in one process."""
    return single_process_runtime(task, {}).workers


def device_name(task: samestep.Task) -> str:
    return devices.device_name(devices.pick_device(task.config))


def settings_chosen(run: Path) -> str:
    """What the run said of its precision, workers and graph, as in "bf16, cuda_graph"."""
    return re.findall(r"thread\(s\): (.*)\.", RunFolder(run).log.read_text("utf-8"))[-1]


def read_sample(dataset: Any, index: int) -> Any:
    """With the random generators seeded, as in training."""
    return SampleReader(dataset).sample(index, key=index)


def renumber_checkpoint(run: Path, step: int) -> None:
    """Replace the run's checkpoints by a copy of the newest, which claims to be of `step`."""
    checkpoints = RunFolder(run).checkpoints
    saved = newest_sound(checkpoints)
    if step != saved.progress["step"]:
        saver = Saver(checkpoints, before_publishing=lambda: None)
        saver.save(saved.read(), saved.progress | {"step": step}, keep=lambda _: [step])
        saver.wait()
        saver.close()
