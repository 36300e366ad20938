"""The learning rate as a function of the step."""

import math

from samestep.durations import to_steps
from samestep.errors import InputError
from samestep.settings import Config


def total_steps(config: Config, steps_per_epoch: int) -> int:
    if config.steps is not None:
        return config.steps
    assert config.epochs is not None
    return max(1, round(config.epochs * steps_per_epoch))


class Schedule:
    """The learning rate of each step (from 1), for a group whose `lr_scale` is 1."""

    def __init__(self, config: Config, steps_per_epoch: int) -> None:
        self._settings = settings = config.schedule
        self.total = total = total_steps(config, steps_per_epoch)
        self._warmup = to_steps(settings.warmup, steps_per_epoch, total)
        self._milestones = [to_steps(m, steps_per_epoch, total) for m in settings.milestones]
        self._peak = peak_learning_rate(config)
        if self._warmup > total:
            raise InputError(
                f"schedule.warmup={settings.warmup} is {self._warmup} steps, but the run has only "
                f"{total}. Shorten the warm-up (schedule.warmup=10% fits any run) or train longer."
            )

    def __call__(self, step: int) -> float:
        settings, done = self._settings, step - 1
        if done < self._warmup:
            return self._peak * (settings.start + (1 - settings.start) * done / self._warmup)
        if settings.name == "constant":
            return self._peak
        if settings.name == "step":
            return self._peak * settings.factor ** sum(done >= m for m in self._milestones)
        progress = (done - self._warmup) / max(1, self.total - self._warmup)
        left = (1 + math.cos(math.pi * progress)) / 2 if settings.name == "cosine" else 1 - progress
        return self._peak * (left + settings.floor * (1 - left))


def peak_learning_rate(config: Config) -> float:
    reference = config.optimizer.reference_batch or config.batch_size
    return config.optimizer.lr * (config.batch_size / reference)
