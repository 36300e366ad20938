"""A task with its step but without a run folder, for `check` and `replay` to experiment on."""

from collections.abc import Mapping
from typing import Any

from samestep.cluster.world import World
from samestep.engine.batches import to_device
from samestep.engine.runtime import Runtime, choose, pick_device
from samestep.engine.state import State
from samestep.engine.step.step import Outcome, Step
from samestep.engine.stepper import too_many_unreadable
from samestep.loading.loader import collate_of, load
from samestep.loading.order import Order, Shares
from samestep.loading.reading import Load, TrainingReader
from samestep.optim.schedules import Schedule
from samestep.task import Task


def choices_alone(task: Task, recorded: Mapping[str, Any]) -> Runtime:
    """For one process, with a run's `recorded` choices if it trained on this kind of device."""
    name = recorded.get("hardware", "").partition(" × ")[2]
    return choose(task, pick_device(task.config), World(), {**recorded, "hardware": f"1 × {name}"})


def choices_to_replay(task: Task, recorded: Mapping[str, Any]) -> Runtime:
    """With a pass for each of the run's processes: it fits, and BatchNorm sees what it saw."""
    choices = choices_alone(task, recorded)
    processes = int(recorded.get("hardware", "1").partition(" × ")[0])
    if choices.microbatch is None and processes > 1 and not task.sync_batch_norm:
        shares = Shares(task.config.batch_size, task.group_size, processes)
        choices.microbatch = shares.of_processes()[0][1]
    return choices


class StepSandbox:
    """Takes any step, in any order, on whatever state it holds."""

    def __init__(
        self, task: Task, dataset: Any, order: Order, choices: Runtime, on_device: bool = False
    ) -> None:
        self.task, self.dataset, self.order, self._device = task, dataset, order, choices.device
        self.state = State(task, choices, on_device)
        self._shares = Shares(order.batch_size, task.group_size, 1, choices.microbatch)
        schedule = Schedule(task.config, order.steps_per_epoch)
        self.step = Step(self.state, schedule, choices, World(), self._shares)

    def divide(self, microbatch: int | None) -> None:
        self._shares = Shares(self.order.batch_size, self.task.group_size, 1, microbatch)
        self.step.divide(self._shares)

    def read(self, number: int) -> Load:
        tolerated, spans = self.task.config.faults.bad_samples, self._shares.of_microbatches(0)
        reader = TrainingReader(self.dataset, collate_of(self.task), self.order, spans, tolerated)
        (loaded,) = load(reader, [number], workers=0, pin=False)
        if not loaded.microbatches:
            raise too_many_unreadable(loaded.unreadable[-1], tolerated)
        return loaded

    def batches(self, number: int) -> list[Any]:
        return to_device(self.read(number).microbatches, self._device)

    def take(self, number: int) -> Outcome:
        batches = self.batches(number)
        self.step.prepare(number)
        return self.step.run(batches)

    def augmented(self, number: int) -> list[Any]:
        """The step's microbatches as `forward` gets them."""
        batches = self.batches(number)
        self.step.prepare(number)
        return self.step.augment(batches)
