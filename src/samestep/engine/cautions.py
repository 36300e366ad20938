"""Warnings about a run that does what it was told, which is probably not what was meant."""

import inspect
import logging
from collections.abc import Iterator

import torch

from samestep._torch import BatchNorm
from samestep.data.messages import some
from samestep.durations import describe_seconds
from samestep.engine.step.step import Step
from samestep.loading.feed import Feed
from samestep.settings import ScheduleSettings
from samestep.task import Task, implements, overrides, small_presets

log = logging.getLogger(__name__)

_INITIAL_SHARE = 0.1
_LONG_ON_A_CPU_SECONDS = 30 * 60


def cautions(step: Step, feed: Feed) -> Iterator[str]:
    state, task = step.state, step.state.task
    yield from state.optimizer.warnings
    for name in ("learning_rate_factor", "write_samples", "modules_to_shard"):
        if overrides(task, name) and not implements(task, name):
            wanted = ", ".join(inspect.signature(getattr(Task, name)).parameters)
            yield f"The task's {name} is not used, since it is no method {name}({wanted})."
    if implements(task, "learning_rate_factor") and task.config.schedule != ScheduleSettings():
        yield (
            "The task's learning_rate_factor() takes the place of the schedule settings. They have "
            "no effect, unless it reads them."
        )
    if state.woken:
        yield (
            f"{some(state.woken)} was put in eval mode, but training calls train(), which turns "
            "its dropout and batch statistics on again. To keep it in eval mode, override train()."
        )
    decay, steps = task.config.optimizer.ema, step.schedule.total
    if decay and decay**steps > _INITIAL_SHARE:
        yield (
            f"With optimizer.ema={decay}, the average that is evaluated and exported will still be "
            f"{decay**steps:.0%} the initial weights after {steps} steps. Train longer, or set "
            f"optimizer.ema={max(0.0, 1 - 10 / steps):.6g}."
        )
    split = feed.split
    spans, shares = split.of_microbatches(0), step.parallel.shares_statistics
    is_divided = (split.passes or len(spans)) > 1
    if is_divided and any(isinstance(m, BatchNorm) and m.training for m in task.modules()):
        samples = spans[0][1] * (step.world.size if shares else 1)
        yield (
            f"With {'optimizer.passes' if split.passes else 'microbatches'}, BatchNorm takes its "
            f"statistics over about {samples} samples at a time, not over the batch of "
            f"{split.batch_size}."
            + (" sync_batch_norm cannot apply." if split.passes and task.sync_batch_norm else "")
        )


def point_to_a_small_preset(task: Task, device: torch.device, seconds: float | None) -> None:
    """Once before the rehearsal, which may itself be slow, and once with its estimate."""
    small = small_presets(type(task))
    if device.type != "cpu" or not small or task.config.preset in (*small, "demo"):
        return
    if seconds is None:
        log.info(f"There is no GPU; preset={small[0]} is the one sized for a CPU. Timing a step.")
        return
    estimate = f"Without a GPU this will take about {describe_seconds(seconds)}."
    if seconds > _LONG_ON_A_CPU_SECONDS:
        log.warning(f"{estimate} Try preset={small[0]}.")
    else:
        log.info(estimate)
