"""A task with its step but without a run folder, for `check` and `replay` to experiment on."""

from typing import Any

from samestep.cluster.world import World
from samestep.engine.progress import Progress
from samestep.engine.runtime import Runtime
from samestep.engine.state import State
from samestep.engine.step.parallel import Parallel
from samestep.engine.step.result import StepResult
from samestep.engine.step.step import Step
from samestep.loading.feed import Feed
from samestep.optim.schedules import Schedule
from samestep.task import Task


class StepSandbox:
    """A state, a feed and a step in one process, which take any step in any order."""

    def __init__(self, task: Task, dataset: Any, runtime: Runtime, on_device: bool = False) -> None:
        self.task, self.feed = task, Feed(task, dataset)
        self.feed.divide(runtime.microbatch)
        self.state = State(task, runtime, on_device, Progress())
        schedule = Schedule(task.config, self.feed.order.steps_per_epoch)
        self.step = Step(self.state, schedule, runtime, Parallel(task, World(), self.feed.split))

    def take(self, number: int) -> StepResult:
        return self.step.run(number, self.feed.pop(number))

    def augmented(self, number: int) -> list[Any]:
        """The step's microbatches as `forward` gets them."""
        return self.step.augment(self.step.prepare(number, self.feed.pop(number))).microbatches
