"""A few real steps before each launch, after which every tensor is put back.

They find the microbatch, compile, capture the graph, and make a broken task fail in seconds.
"""

import logging
import os
import time
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

import torch
from torch import nn

from samestep.cluster.world import World
from samestep.engine.memory import host_budget, is_out_of_memory
from samestep.engine.step.graph import Graph, disagreement, effect
from samestep.engine.step.obstacles import obstacle
from samestep.engine.step.step import Step
from samestep.engine.stepper import Stepper
from samestep.errors import InputError
from samestep.run.folder import RunFolder

log = logging.getLogger(__name__)

# Compiling takes minutes and saves about a quarter of a step.
_COMPILE_ABOVE_SECONDS = 20 * 60
_TIMED_STEPS = 3
_CACHE_VARIABLE = "TORCHINDUCTOR_CACHE_DIR"


def needs_plain_layout(error: BaseException) -> bool:
    """Whether a `view` or a custom kernel has failed on a channels-last tensor."""
    words = ("view size is not compatible", "contiguous")
    return isinstance(error, RuntimeError) and any(word in str(error) for word in words)


def rehearse(stepper: Stepper, cache: Path) -> float:
    """Settles `stepper.choices`, and returns about how many seconds a step takes."""
    state, choices, config = stepper.state, stepper.choices, stepper.state.task.config
    saved = state.copy()
    try:
        if stepper.group.size > 1:
            _fit_in_memory_alone(stepper)
        seconds = _fit_in_memory(stepper, stepper.step, possible=stepper.group.size == 1)
        _tell_of_divided_statistics(stepper)
        graphs = _can_capture(stepper)
        if choices.device.type == "cuda":
            seconds = min(_timed(stepper, stepper.step) for _ in range(_TIMED_STEPS))
        if graphs and not choices.compile:
            seconds = _capture(stepper) or seconds
        if choices.compile is None:
            left = seconds * (stepper.schedule.total - stepper.next)
            choices.compile = stepper.group.from_main(lambda: left > _COMPILE_ABOVE_SECONDS)
        if choices.compile:
            stepper.graph = None
            _compile(stepper, cache, required=config.compile is True)
            if graphs:
                seconds = _capture(stepper) or seconds
        choices.cuda_graph = stepper.graph is not None
        return seconds
    finally:
        state.load_state_dict(saved)


def _timed(stepper: Stepper, step: Step | Graph) -> float:
    batches = stepper.borrow()
    started = time.perf_counter()
    stepper.step.prepare(stepper.next)
    step.run(batches).loss.item()
    return time.perf_counter() - started


def _fit_in_memory(
    stepper: Stepper, step: Step, possible: bool, adapt: Callable[[], None] = lambda: None
) -> float:
    watched = (
        stepper.choices.device.type == "cpu" and stepper.state.task.config.microbatch == "auto"
    )
    while True:
        try:
            with host_budget(stepper.group.local_size) if watched and possible else nullcontext():
                return _timed(stepper, step)
        except Exception as error:
            smaller = stepper.halved(error, possible)
        stepper.set_microbatch(smaller)
        adapt()


def _fit_in_memory_alone(stepper: Stepper) -> None:
    """Each process tries its share without collectives, in which a failure would strand others."""
    if stepper.state.task.config.microbatch != "auto":
        return
    start, stop = stepper.shares.of_processes()[stepper.group.rank]
    saved = stepper.state.copy()
    own = replace(stepper.shares, batch_size=stop - start, processes=1)
    step = Step(stepper.state, stepper.schedule, stepper.choices, World(), own)

    def adapt() -> None:
        spans = stepper.shares.of_microbatches(stepper.group.rank)
        step.divide(replace(own, microbatch=spans[0][1] - spans[0][0]))

    try:
        adapt()
        _fit_in_memory(stepper, step, possible=True, adapt=adapt)
    except Exception as error:
        # A share alone may be too small for the task. A real fault shows again in the next step.
        if is_out_of_memory(error.__cause__ or error) or needs_plain_layout(error):
            raise
    stepper.state.load_state_dict(saved)
    found = stepper.group.share(stepper.shares.microbatch)
    stepper.set_microbatch(min(filter(None, found), default=None))


def _tell_of_divided_statistics(stepper: Stepper) -> None:
    task, spans = stepper.state.task, stepper.shares.of_microbatches(0)
    batch_norm = nn.modules.batchnorm._BatchNorm
    if len(spans) > 1 and any(isinstance(m, batch_norm) and m.training for m in task.modules()):
        samples = spans[0][1] * (stepper.group.size if task.sync_batch_norm else 1)
        log.warning(
            f"With microbatches, BatchNorm takes its statistics over about {samples} samples at a "
            f"time, not over the batch of {stepper.shares.batch_size}."
        )


def _can_capture(stepper: Stepper) -> bool:
    wanted, on_gpu = stepper.state.task.config.cuda_graph, stepper.choices.device.type == "cuda"
    if wanted is False or (wanted == "auto" and not on_gpu):
        return False
    if not on_gpu:
        reason = "the device is not a CUDA GPU"
    elif stepper.group.size > 1:
        reason = "the gradient exchange between processes asks the host which parameters were used"
    else:
        steps = [(stepper.next + ahead, stepper.borrow(ahead)) for ahead in (0, 1)]
        if (found := obstacle(stepper.step, stepper.state, steps)) is None:
            return True
        reason = found
    _fall_back(stepper, reason)
    return False


def _capture(stepper: Stepper) -> float | None:
    """Returns the seconds of a replay, or None after falling back."""
    step, state, start = stepper.step, stepper.state, stepper.state.copy()
    # The eager step goes first, since a graph keeps its memory and both might not fit.
    eager = effect(step, step, state, start, stepper.next + 1, stepper.borrow(1))
    try:
        graph = Graph(step, stepper.next, stepper.borrow())
        replayed = effect(graph, step, state, start, stepper.next + 1, stepper.borrow(1))
        reason = disagreement(eager, replayed, exact=stepper.choices.deterministic)
    except RuntimeError as error:
        reason = f"capturing failed: {str(error).splitlines()[0]}"
    if reason is not None:
        _fall_back(stepper, reason)
        return None
    stepper.graph = graph
    return _timed(stepper, graph)


def _fall_back(stepper: Stepper, reason: str) -> None:
    if stepper.state.task.config.cuda_graph is True:
        raise InputError(f"cuda_graph=true, but {reason}. Set cuda_graph=auto to go on without.")
    log.warning(f"The step runs without a CUDA graph, because {reason}.")


def _keep_compiled_code_in(cache: Path) -> None:
    """In the run folder, where a requeued job finds it from any node, unless the user chose."""
    from torch._inductor.runtime.cache_dir_utils import default_cache_dir

    # PyTorch sets the variable to its default on import, and an earlier run may have set it too.
    given = Path(os.environ.get(_CACHE_VARIABLE, default_cache_dir()))
    if given == Path(default_cache_dir()) or RunFolder(given.parent).exists():
        os.environ[_CACHE_VARIABLE] = str(cache)


def _compile(stepper: Stepper, cache: Path, required: bool) -> None:
    _keep_compiled_code_in(cache)
    step, plain = stepper.step, (stepper.step.forward, stepper.step.loss)
    log.info("Compiling. This can take minutes; compile=false skips it.")
    step.forward = torch.compile(step.forward)
    if not stepper.state.task.whole_batch_loss:  # There `loss` gathers its batch as it reads it.
        step.loss = torch.compile(step.loss)
    try:
        _timed(stepper, step)
    except torch._dynamo.exc.TorchDynamoException as error:
        if required or stepper.group.size > 1:
            raise InputError(f"Compiling failed: {error}\nSet compile=false.") from error
        log.warning(f"The step runs uncompiled, because {str(error).splitlines()[0]}")
        (step.forward, step.loss), stepper.choices.compile = plain, False
