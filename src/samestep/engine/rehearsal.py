"""A few real steps before each start, after which everything is put back.

They find the microbatch, compile, capture the graph, and make a broken task fail in seconds.
"""

import logging
import math
import time
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

import torch

from samestep._torch import is_compile_error
from samestep.cluster.world import World
from samestep.engine.capture import can_capture, capture, give_up_graph
from samestep.engine.cautions import cautions
from samestep.engine.memory import host_budget, is_out_of_memory, within_memory
from samestep.engine.rewinding import Rewind
from samestep.engine.runtime import Runtime, keep_compiled_code_in, needs_plain_layout
from samestep.engine.step.parallel import Parallel
from samestep.engine.step.step import Step
from samestep.errors import InputError
from samestep.loading.feed import Feed
from samestep.run.trees import take_apart

log = logging.getLogger(__name__)

# Compiling takes minutes and saves about a quarter of a step.
_COMPILE_ABOVE_SECONDS = 20 * 60
_TIMED_STEPS = 3


def rehearse(step: Step, feed: Feed, runtime: Runtime, cache: Path) -> tuple[Runtime, float]:
    """Returns the runtime with every choice made, and about how many seconds a step takes."""
    state, world, compiles = step.state, step.world, runtime.compile
    rewind, step.is_trial = Rewind(state), True
    try:
        if world.size > 1 and _may_halve(step, runtime):
            _fit_in_memory_alone(step, feed, runtime)
            rewind.require_a_storable_state()
            rewind(step)
        seconds = _fit_in_memory(step, feed, runtime, world.local_size, halve=world.size == 1)
        rewind.require_a_storable_state()
        take_apart(feed.state_dict(state.step + 1), {})  # It too must be fit to store.
        for caution in cautions(step, feed):
            log.warning(caution)
        graphs = can_capture(step, feed, runtime)
        if graphs and not compiles:
            _capture_if_it_pays(step, feed, runtime)
        if runtime.device.type == "cuda":
            seconds = _fastest(step, feed)
        if compiles is None:
            left = seconds * (step.schedule.total - state.step)
            compiles = world.from_main(lambda: left > _COMPILE_ABOVE_SECONDS)
        if compiles:
            give_up_graph(step)
            compiles = _compile(step, feed, cache)
            if graphs:
                _capture_if_it_pays(step, feed, runtime)
                seconds = _timed(step, feed)
    finally:
        step.is_trial = False
        rewind(step)
    captured = step.graph is not None
    return replace(runtime, microbatch=feed.microbatch, compile=compiles, graph=captured), seconds


def _capture_if_it_pays(step: Step, feed: Feed, runtime: Runtime) -> None:
    """A graph saves the launches, and DDP hides the exchange behind the backward pass."""
    competes = step.parallel.overlaps and step.state.task.config.cuda_graph == "auto"
    eager = _fastest(step, feed) if competes else math.inf
    capture(step, feed, runtime)
    if not competes or step.graph is None:
        return
    eager, replayed = step.world.all_gather((eager, _fastest(step, feed)))[0]
    log.info(f"A step takes {eager * 1e3:.1f} ms with DDP, and {replayed * 1e3:.1f} ms as a graph.")
    if replayed >= eager:
        give_up_graph(step)


def _fastest(step: Step, feed: Feed) -> float:
    return min(_timed(step, feed) for _ in range(_TIMED_STEPS))


def _timed(step: Step, feed: Feed) -> float:
    number = step.state.step + 1
    # A replay leaves its batch alone, and a copy would not be in pinned memory.
    batch = feed.peek(number) if step.graph else feed.copy(number)
    started = time.perf_counter()
    step.run(number, batch).loss.item()
    return time.perf_counter() - started


def _may_halve(step: Step, runtime: Runtime) -> bool:
    return step.state.task.config.microbatch == "auto" and not (runtime.passes or runtime.sharded)


def _fit_in_memory(step: Step, feed: Feed, runtime: Runtime, sharers: int, halve: bool) -> float:
    """`sharers` is the number of ranks that draw on this machine's memory."""
    watched = halve and _may_halve(step, runtime) and runtime.device.type == "cpu"

    def attempt() -> float:
        with host_budget(sharers) if watched else nullcontext():
            return _timed(step, feed)

    return within_memory(step, feed, attempt, halve)


def _fit_in_memory_alone(step: Step, feed: Feed, runtime: Runtime) -> None:
    """Each rank tries its rows without collectives, in which a failure would strand the others."""
    world = step.world
    start, stop = feed.split.of_ranks()[world.rank]
    own_rows = replace(feed.split, batch_size=stop - start, processes=1)
    parallel = Parallel(step.state, World(), own_rows, trial=True)
    alone = Step(step.state, step.schedule, runtime, parallel)
    alone.is_trial = True
    try:
        _fit_in_memory(alone, feed, runtime, world.local_size, halve=True)
    except Exception as error:
        # A rank's rows alone may be too few for the task. A real fault shows in the next step.
        if is_out_of_memory(error.__cause__ or error) or needs_plain_layout(error):
            raise
    feed.divide(min(filter(None, world.all_gather(feed.microbatch)), default=None))


def _compile(step: Step, feed: Feed, cache: Path) -> bool:
    """Returns whether that worked."""
    keep_compiled_code_in(cache)
    log.info("Compiling. This can take minutes; compile=false skips it.")
    step.gradients.wrap_model(torch.compile)
    try:
        _timed(step, feed)
    except Exception as error:
        if not is_compile_error(error):
            raise
        if step.state.task.config.compile is True or step.world.size > 1:
            raise InputError(f"Compiling failed: {error}\nSet compile=false.") from error
        log.warning(f"The step runs uncompiled, because {str(error).splitlines()[0]}")
        step.gradients.wrap_model(lambda function: function)
        return False
    return True
