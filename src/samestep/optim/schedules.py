"""The learning rate as a function of the step."""

import math
from collections.abc import Callable, Sequence
from typing import SupportsFloat

from samestep.durations import to_steps
from samestep.errors import InputError
from samestep.settings import Config
from samestep.task import Task, implements

_TRIED_STEPS = 1000


def total_steps(config: Config, steps_per_epoch: int) -> int:
    if config.steps is not None:
        return config.steps
    assert config.epochs is not None
    return max(1, round(config.epochs * steps_per_epoch))


class Schedule:
    """The learning rate of each step (from 1), for a group whose `lr_scale` is 1.

    own: the task's `learning_rate_factor`, if it has one.
    plateaus: the steps after which a plateau has lowered the rate. The list may grow.
    """

    def __init__(
        self,
        config: Config,
        steps_per_epoch: int,
        own: Callable[[int, int], float] | None = None,
        plateaus: Sequence[int] = (),
    ) -> None:
        self._settings = settings = config.schedule
        self.total = total = total_steps(config, steps_per_epoch)
        self.warmup = to_steps(settings.warmup, steps_per_epoch, total)
        self._milestones = [to_steps(m, steps_per_epoch, total) for m in settings.milestones]
        self._peak, self._own, self._plateaus = peak_learning_rate(config), own, plateaus
        self.decay_start: int | None = None
        """With `schedule.decay`, the last step before it."""
        if own is not None:
            self._try_own()
            return
        if self.warmup > total:
            raise InputError(
                f"schedule.warmup={settings.warmup} is {self.warmup} steps, but the run has only "
                f"{total}. Shorten the warm-up (schedule.warmup=10% fits any run) or train longer."
            )
        if settings.decay is not None:
            self.decay_start = total - to_steps(settings.decay, steps_per_epoch, total)
            if self.decay_start < self.warmup:
                raise InputError(
                    f"schedule.warmup={settings.warmup} and schedule.decay={settings.decay} take "
                    f"more than the run's {total} steps. Shorten them, or train longer."
                )

    def __call__(self, step: int) -> float:
        settings, done = self._settings, step - 1
        if self._own is not None:
            return self._peak * self._own_factor(min(step, self.total))  # A rehearsal goes beyond.
        if done < self.warmup:
            return self._peak * (settings.start + (1 - settings.start) * done / self.warmup)
        first = self.decay_start or self.warmup
        if settings.name == "constant" or done < first:
            return self._peak
        if settings.name == "step":
            return self._peak * settings.factor ** sum(done >= m for m in self._milestones)
        if settings.name == "plateau":
            falls = sum(done >= m for m in self._plateaus)
            return self._peak * max(settings.factor**falls, settings.floor)
        progress = (done - first) / max(1, self.total - first)
        left = (1 + math.cos(math.pi * progress)) / 2 if settings.name == "cosine" else 1 - progress
        return self._peak * (left + settings.floor * (1 - left))

    def _own_factor(self, step: int) -> float:
        assert self._own is not None
        factor = self._own(step, self.total)
        if not (isinstance(factor, SupportsFloat) and 0 <= float(factor) < math.inf):
            raise InputError(
                f"learning_rate_factor({step}, {self.total}) returned {factor!r}. Return a finite "
                "number, 0 or more, for each step from 1 to the last."
            )
        return float(factor)

    def _try_own(self) -> None:
        if self._settings.name == "plateau":
            raise InputError(
                "The task's learning_rate_factor() takes the place of schedule.name=plateau. "
                "Remove one of them."
            )
        steps = [*range(1, self.total, -(-self.total // _TRIED_STEPS)), self.total]
        if list(map(self._own_factor, steps)) != list(map(self._own_factor, steps[::-1]))[::-1]:
            raise InputError(
                "learning_rate_factor() gave two answers for one step, so a resume would get other "
                "rates. Compute it from its arguments and the config alone."
            )


def schedule_of(task: Task, steps_per_epoch: int, plateaus: Sequence[int] = ()) -> Schedule:
    own = task.learning_rate_factor if implements(task, "learning_rate_factor") else None
    return Schedule(task.config, steps_per_epoch, own, plateaus)


def peak_learning_rate(config: Config) -> float:
    reference = config.optimizer.reference_batch or config.batch_size
    return config.optimizer.lr * (config.batch_size / reference)
