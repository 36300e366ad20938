"""A task with its step but without a run folder, for `check` and `replay` to experiment on."""

import copy
from collections.abc import Callable
from typing import Any

from torch import nn

from samestep.cluster.world import World
from samestep.engine.progress import Progress
from samestep.engine.runtime import Runtime
from samestep.engine.state import State
from samestep.engine.step.attributes import attributes, changed, digest, snapshot
from samestep.engine.step.choosing import parallel_of
from samestep.engine.step.result import StepResult
from samestep.engine.step.step import Step
from samestep.engine.weights import build, give_first_weights
from samestep.loading.splits import Sets, dataset_of
from samestep.loading.stream_feed import feed_of
from samestep.optim.schedules import Schedule
from samestep.settings import Config, ScheduleSettings
from samestep.task import Task


class StepSandbox:
    """A state, a feed and a step in one process, which take any step in any order.

    schedule: the run's. Without it this is a trial: at the peak rate, and with every phase.
    """

    def __init__(
        self,
        task: Task,
        dataset: Any,
        runtime: Runtime,
        on_device: bool = False,
        schedule: Schedule | None = None,
    ) -> None:
        self.task, self.feed = task, feed_of(task, dataset)
        self.feed.divide(runtime.microbatch, runtime.passes)
        self.state = State(task, runtime, on_device, Progress())
        parallel = parallel_of(self.state, World(), self.feed.split)
        self.step = Step(self.state, schedule or self.shaped(lambda _: 1), runtime, parallel)
        self.step.is_trial = schedule is None

    def shaped(self, factor: Callable[[int], float]) -> Schedule:
        """A schedule in which a function of the step multiplies the peak rate."""
        config = self.task.config.replace(schedule=ScheduleSettings())
        return Schedule(config, self.feed.steps_per_epoch, lambda step, _: factor(step))

    def take(self, number: int) -> StepResult:
        return self.step.run(number, self.feed.pop(number))

    def augmented(self, number: int) -> list[Any]:
        """The step's microbatches as `forward` gets them."""
        buffers = self.state.buffers.save()
        batch = self.step.augment(self.step.prepare(number, self.feed.pop(number)))
        self.state.buffers.restore(buffers)
        return batch.microbatches


def with_data(kind: type[Task], config: Config) -> tuple[Task, Any, Sets]:
    """A new task with its training set and validation sets, as every start makes them."""
    task = build(kind, config)
    return task, dataset_of(task, "train"), dataset_of(task, "val")


class FirstStarts:
    """Tasks as a run has them before step 1, with their training and validation set.

    `dataset` and `initialize` may be costly. So later tasks take over what these gave the first,
    if that makes them the same.
    """

    def __init__(self, kind: type[Task], config: Config) -> None:
        self._kind, task = kind, build(kind, config)
        built = dict(vars(task))
        self._datasets = dataset_of(task, "train"), dataset_of(task, "val")
        self._kept = {name: x for name, x in vars(task).items() if x is not built.get(name)}
        give_first_weights(task)
        self._weights, first = copy.deepcopy(task.state_dict()), holdings(task)
        del task, built
        try:
            self._copies_serve = not changed(first, holdings(self._copy(config)))
        except RuntimeError:  # `initialize` adds to the state_dict.
            self._copies_serve = False

    def __call__(self, config: Config) -> tuple[Task, Any, Any]:
        if self._copies_serve:
            return self._copy(config), *self._datasets
        task, train, val = with_data(self._kind, config)
        give_first_weights(task)
        return task, train, val

    def _copy(self, config: Config) -> Task:
        task = build(self._kind, config)
        vars(task).update(self._kept)
        task.load_state_dict(self._weights)
        return task


def holdings(task: Task) -> dict[str, Any]:
    """Something to compare for each weight, buffer and attribute, saved or not."""
    tensors, summaries = (*task.named_parameters(), *task.named_buffers()), snapshot(task)
    found: dict[str, Any] = {
        name: digest(tensor)
        for name, tensor in tensors
        if not (nn.parameter.is_lazy(tensor) or tensor.is_meta or name in ("step", "progress"))
    }
    return found | {name: (value is None, summaries[name]) for name, value in attributes(task)}
