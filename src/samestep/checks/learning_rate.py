"""The learning rate range test (Smith, arXiv:1506.01186): train while the rate grows."""

from functools import partial

import numpy as np

from samestep.checks.finding import Verdict
from samestep.checks.sandbox import StepSandbox, with_data
from samestep.data.messages import progress
from samestep.engine.memory import within_memory
from samestep.engine.runtime import Runtime
from samestep.engine.weights import give_first_weights
from samestep.errors import InputError
from samestep.settings import Config
from samestep.task import Task

_RATES = np.logspace(-7, 1, 129)  # Values of optimizer.lr, sixteen to a power of ten.
_PER_DECADE, _WINDOW, _ROWS = 16, 7, 12


def find_learning_rate(kind: type[Task], config: Config, runtime: Runtime) -> Verdict:
    """Suggests a tenth of the rate at which the loss was lowest, which is already too high."""
    losses = np.array(_losses(kind, config, runtime))
    if len(losses) < _PER_DECADE:
        return "fault", (
            f"The loss diverged after {len(losses)} steps, at a learning rate too small to be the "
            "cause. `samestep check` without --find-lr looks for that."
        )
    edges = np.pad(losses, _WINDOW // 2, mode="edge")
    smooth = np.lib.stride_tricks.sliding_window_view(edges, _WINDOW).mean(axis=1)
    first, lowest = losses[:_PER_DECADE], int(smooth.argmin())  # The first rates change nothing.
    if first.mean() - smooth[lowest] <= 2 * first.std() or lowest < _PER_DECADE:
        return "warning", (
            "The loss did not clearly fall at any rate. Try a larger batch_size, or --overfit.\n"
            + _chart(smooth, None)
        )
    suggested = lowest - _PER_DECADE
    return "ok", (
        f"Try optimizer.lr={_RATES[suggested]:.1g}. The loss was lowest at {_RATES[lowest]:.1g}.\n"
        + _chart(smooth, suggested)
    )


def _losses(kind: type[Task], config: Config, runtime: Runtime) -> list[float]:
    """One for each rate, until the loss diverges."""
    peak = config.optimizer.lr or 1.0
    task, train, _ = with_data(kind, config.replace(steps=len(_RATES), optimizer={"lr": peak}))
    give_first_weights(task)
    sandbox = StepSandbox(task, train, runtime)
    step, feed, losses = sandbox.step, sandbox.feed, list[float]()
    if len(sandbox.state.optimizer.phases) > 1:
        raise InputError("--find-lr follows one loss, but this task has one for each phase.")
    if overruled := [text for text in sandbox.state.optimizer.warnings if " lr=" in text]:
        raise InputError(f"--find-lr varies optimizer.lr. {overruled[0]}")
    step.schedule = sandbox.shaped(lambda number: _RATES[number - 1] / peak)
    for number in progress(range(1, len(_RATES) + 1), "Raising the learning rate"):
        result = within_memory(step, feed, partial(sandbox.take, number)).map(float)
        if result.is_bad:
            break
        losses.append(result.loss)
        start = np.mean(losses[:_PER_DECADE])
        if number > _PER_DECADE and min(losses[-3:]) > start + abs(start) + np.ptp(losses[:-3]):
            break
    return losses


def _chart(losses: np.ndarray, marked: int | None) -> str:
    """Plain text, which a cluster's log shows as well as a terminal. What diverges is cut off."""
    low, start = losses.min(), losses[:_PER_DECADE].max()
    high = start + (start - low) / 4 if start > low else low + 1
    rows = np.rint((high - losses[::2]) / (high - low) * (_ROWS - 1)).clip(min=0)
    lines = [
        f"{label:>10} |" + "".join("*" if row == line else " " for row in rows)
        for line, label in enumerate([f"{high:.4g}", *[""] * (_ROWS - 2), f"{low:.4g}"])
    ]
    axis = "".join(
        "^" if marked is not None and at == marked // 2 else "-" for at in range(len(rows))
    )
    ticks = "".join(f"{rate:<{_PER_DECADE // 2}g}" for rate in _RATES[: len(losses) : _PER_DECADE])
    return "\n".join(map(str.rstrip, [*lines, f"{'loss':>10} +{axis}", f"{'lr':>10}  {ticks}"]))
