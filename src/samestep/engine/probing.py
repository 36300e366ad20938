"""Reads a little of the data before a start, where there is a sign that it differs from a loop's.

Without such a sign nothing is read. `check` looks further, whatever the cause.
"""

import logging
from typing import Any

import numpy as np
import torch
from torch import Tensor

from samestep.data.sampling.views import holder_of, unaugmented
from samestep.engine.runtime import Runtime
from samestep.engine.step.attributes import digest
from samestep.errors import InputError
from samestep.loading.feed import order_of
from samestep.loading.loader import collate_of, load
from samestep.loading.reading import EvaluationReader, TrainingReader
from samestep.loading.references import reachable
from samestep.loading.splits import Sets, dataset_and_draws, dataset_of, is_stream
from samestep.nested import leaves
from samestep.optim.schedules import total_steps
from samestep.randomness import generators_kept
from samestep.task import Task

log = logging.getLogger(__name__)

_ROWS = 8

GENERATED_ALIKE = (
    "dataset() starts from the same seed for every split, so that a random split agrees with "
    "itself. Generate all the samples in each call and return this split's part, or give each "
    "split a generator with its own seed."
)
FOLLOWS_CLOCK = (
    "The training data depends on the task's step or progress. It is read ahead, and workers have "
    "only a copy of those, so the data would stay as at each start. Move that change into "
    "augment(), which can read self.step and self.progress."
)


def probed_datasets(task: Task, runtime: Runtime, has_trained: bool) -> tuple[Any, Sets]:
    """The training set and the validation sets. The task must still be on the host."""
    train, (val, drew) = dataset_of(task, "train"), dataset_and_draws(task, "val")
    if is_stream(train):
        return train, val
    if drew and any(begin_alike(train, each, runtime.workers) for each in val.values()):
        log.warning(
            "The validation samples are also in the training data, so the scores will flatter "
            f"the model. {GENERATED_ALIKE}"
        )
    if _reaches_clock(task, train) and follows_clock(task, train, runtime.workers):
        sees_clock = runtime.workers == 0 and runtime.device.type == "cpu"
        if not (sees_clock or has_trained):
            raise InputError(FOLLOWS_CLOCK)
        log.warning(f"A resume is not exact. {FOLLOWS_CLOCK}")
    return train, val


@generators_kept()
def begin_alike(train: Any, val: Any, workers: int) -> bool:
    """Whether both have the same two first inputs. One blank input in both would be no sign."""
    if min(len(train), len(val)) < 2 or holder_of(train, 0)[1] != holder_of(val, 0)[1]:
        return False
    inputs = []
    for seed, dataset in enumerate((train, val)):  # A sample's own noise must not agree.
        reader = EvaluationReader(unaugmented(dataset), _inputs, range(2), 2, None, seed)
        # In a worker if the run has any: a dataset may open its files where it is first read.
        (batch,) = load(reader, [0], workers, pin=False)
        inputs.append([value for part in batch.microbatches for value in part])
    return inputs[0] == inputs[1] and len(set(inputs[0]) - {None}) == 2


def _inputs(samples: list[Any]) -> list[int | None]:
    return [input_digest(sample) for sample in samples]


def _reaches_clock(task: Task, dataset: Any) -> bool:
    found = (value for root in (dataset, task.collate) for value in reachable(root))
    return any(value is task or value is task.step or value is task.progress for value in found)


@generators_kept()
def follows_clock(task: Task, dataset: Any, workers: int) -> bool:
    """Whether the first samples would be others at the run's end, and for that reason alone."""
    order, tolerated = order_of(task, dataset), task.config.faults.bad_samples
    rows = min(order.batch_size, -(-_ROWS // task.group_size) * task.group_size)

    def first_batch(at_end: bool) -> list[Any]:
        task.step.fill_(total_steps(task.config, order.steps_per_epoch) if at_end else 0)
        task.progress.fill_(at_end)
        reader = TrainingReader(dataset, collate_of(task), order, [(0, rows)], tolerated)
        (batch,) = load(reader, [1], workers, pin=False)
        return content(batch.microbatches)

    try:
        first = first_batch(at_end=False)
        return first_batch(at_end=True) != first and first_batch(at_end=False) == first
    finally:
        task.step.zero_()
        task.progress.zero_()


def arrays_in(sample: Any) -> list[Tensor]:
    """Its tensors, and its NumPy arrays and pictures as tensors."""
    found = leaves(sample, keep=_is_array)
    others = (np.array(x) for x in found if _is_array(x) and np.ndim(x))
    numeric = (x.astype(x.dtype.newbyteorder("=")) for x in others if x.dtype.kind in "biuf")
    return [*(x for x in found if isinstance(x, Tensor)), *map(torch.from_numpy, numeric)]


def _is_array(node: Any) -> bool:
    return hasattr(type(node), "__array_interface__")


def input_digest(sample: Any) -> int | None:
    """Of its largest array, which is taken for its input."""
    return digest(max(arrays, key=Tensor.numel)) if (arrays := arrays_in(sample)) else None


def content(tree: Any) -> list[Any]:
    """Something that is equal for equal samples or batches."""
    scalar = int | float | str | bytes | np.generic
    plain = [repr(leaf) for leaf in leaves(tree, _is_array) if isinstance(leaf, scalar)]
    return [*map(digest, arrays_in(tree)), *plain]
