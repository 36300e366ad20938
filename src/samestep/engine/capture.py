"""Decides whether the step runs as a CUDA graph: it must have no obstacle, and equal the eager."""

import logging
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from samestep.engine.runtime import Runtime
from samestep.engine.step.obstacles import find_obstacle
from samestep.engine.step.step import Step
from samestep.engine.step.tracing import place_in_task
from samestep.errors import InputError, RunError
from samestep.loading.feed import Feed
from samestep.loading.reading import LocalBatch

log = logging.getLogger(__name__)

_TOLERANCE = 0.05  # Between two runs of kernels that add in any order, at half precision.


def can_capture(step: Step, feed: Feed, runtime: Runtime) -> bool:
    wanted, on_gpu = step.state.task.config.cuda_graph, runtime.device.type == "cuda"
    if wanted is False or (wanted == "auto" and (runtime.sharded or not on_gpu)):
        return False
    if not on_gpu:
        reason: str | None = "the device is not a CUDA GPU"
    elif not (reason := step.parallel.obstacle()):
        if step.parallel.overlaps and wanted == "auto" and runtime.deterministic:
            reason = (
                "a graph adds the gradients in another order than DDP, and deterministic=true "
                "leaves no such choice to a timing; cuda_graph=true takes the graph"
            )
        else:
            with _without_overlap(step), step.world.apart():
                reason = find_obstacle(step, feed, step.state.step + 1)
            reason = _of_any_rank(step, reason)
    if reason is not None:
        _fall_back(step, reason)
    return reason is None


def capture(step: Step, feed: Feed, runtime: Runtime) -> None:
    """Capture on one batch, and compare a replay with the eager step on the next."""
    number, start = step.state.step + 1, step.state.copy()
    first = feed.copy(number)

    def captured() -> str | None:
        step.capture(number, first)
        return None

    def compared() -> str | None:
        assumed = step.world.all_gather(step.graph and step.graph.assumed)
        if any(own != assumed[0] for own in assumed):
            return "the processes differ in the parameters that they use, or in their metrics"
        replayed = effect(step, start, number + 1, feed.copy(number + 1))
        return disagreement(eager, replayed, exact=runtime.deterministic)

    with _without_overlap(step):
        # The eager step goes first, since a graph keeps its memory and both might not fit.
        eager = effect(step, start, number + 1, feed.copy(number + 1))
        if reason := _tried(step, captured) or _tried(step, compared):
            step.drop_graph()
            _require_a_sound_device(runtime.device, reason)
            _fall_back(step, reason)


def give_up_graph(step: Step) -> None:
    """Before the first step. A graph that is dropped later leaves the gradients' order as it is."""
    step.drop_graph()
    step.parallel.may_overlap = True


@contextmanager
def _without_overlap(step: Step) -> Iterator[None]:
    """DDP is given up for good only if the block leaves a graph."""
    step.parallel.may_overlap = False
    yield
    step.parallel.may_overlap = step.graph is None


def _tried(step: Step, attempt: Callable[[], str | None]) -> str | None:
    try:
        reason = attempt()
    except RuntimeError as error:
        reason = _cause_of(error)
    return _of_any_rank(step, reason)


def _of_any_rank(step: Step, reason: str | None) -> str | None:
    return next(filter(None, step.world.all_gather(reason)), None)


def _cause_of(error: BaseException) -> str:
    """The first error of a spoilt capture. The last says only that there was an earlier one."""
    while isinstance(error.__context__, RuntimeError):
        error = error.__context__
    frames = reversed(list(traceback.walk_tb(error.__traceback__)))
    first_line = str(error).partition("\n")[0]
    return f"capturing failed at {place_in_task(frames)}: {first_line}"


def _require_a_sound_device(device: torch.device, reason: str) -> None:
    """PyTorch 2.11 leaves its generator and memory pool inside a capture that was spoilt."""
    try:
        torch.rand((), device=device)
    except RuntimeError as error:
        raise RunError(
            f"The step cannot be a CUDA graph, because {reason}. PyTorch {torch.__version__} "
            "cannot go on after that: give the same command with cuda_graph=false."
        ) from error


def effect(step: Step, start: dict[str, Any], number: int, batch: LocalBatch) -> dict[str, float]:
    """Take one step from the state `start`, and sum up what it did."""
    step.state.load_state_dict(start)
    result = step.run(number, batch)
    moves = [
        (tensor.cpu().double() - start["model"][name].double()).nan_to_num(0, 0, 0).norm()
        for name, tensor in step.state.task.state_dict().items()
        if isinstance(tensor, Tensor)
    ]
    return {
        "loss": float(result.loss),
        "gradient norm": float(result.grad_norm),
        "size of the update": float(torch.stack(moves).norm()),
    }


def disagreement(eager: dict[str, float], replayed: dict[str, float], exact: bool) -> str | None:
    """Where the effects of the same step, taken both ways, differ."""
    for name, wanted in eager.items():
        tolerance = 0 if exact else _TOLERANCE
        if not np.isclose(replayed[name], wanted, rtol=tolerance, atol=0, equal_nan=True):
            return f"its {name} is {replayed[name]:.6g}, the eager step's {wanted:.6g}"
    return None


def _fall_back(step: Step, reason: str) -> None:
    if step.state.task.config.cuda_graph is True:
        raise InputError(f"cuda_graph=true, but {reason}. Set cuda_graph=auto to go on without.")
    log.warning(f"The step runs without a CUDA graph, because {reason}.")
