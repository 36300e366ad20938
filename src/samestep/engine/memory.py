"""Noticing that memory has run out, or is about to, and making room."""

import logging
import mmap
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

import psutil
import torch

from samestep.engine.step.step import Step
from samestep.errors import InputError, RunError
from samestep.loading.feed import Feed

log = logging.getLogger(__name__)

Value = TypeVar("Value")

_BUDGET = 0.6  # Of the free memory, for a forward pass. The backward pass needs the rest.
_OUT_OF_MEMORY = (
    "can't allocate memory",  # The CPU.
    "CUDA error: out of memory",
    "_ALLOC_FAILED",  # cuBLAS, cuDNN, cuFFT and their like.
    "was unable to find an engine",  # cuDNN, once every plan of a convolution has run out.
    "MPS backend out of memory",
)


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or (
        isinstance(error, RuntimeError) and any(words in str(error) for words in _OUT_OF_MEMORY)
    )


def within_memory(step: Step, feed: Feed, work: Callable[[], Value], halve: bool = True) -> Value:
    """Do `work`, which takes a step. When memory runs out, make room and do it again."""
    while True:
        collectives = step.world.collectives
        try:
            return work()
        except Exception as error:
            # Once this rank has joined a collective of the step, it cannot go back alone.
            alone = step.world.collectives == collectives
            # Nor can a phase's update be taken back, but in a trial, which is undone as a whole.
            whole = step.is_trial or not step.has_updated
            if step.graph is None or not (whole and is_out_of_memory(error)):
                smaller = _halved(step, feed, error, possible=halve and alone and whole)
            elif not alone:
                raise RunError(
                    "Out of memory beside the CUDA graph. Give the same command with "
                    "cuda_graph=false."
                ) from error
        # Out here, the failed pass's memory has been freed.
        if not release_graph(step):
            feed.divide(smaller)
            torch.cuda.empty_cache()


def release_graph(step: Step) -> bool:
    """A graph keeps a whole step's memory to itself. Returns whether there was one."""
    if step.graph is None:
        return False
    log.warning("Out of memory beside the CUDA graph, so the step now runs without it.")
    step.drop_graph()
    return True


def _halved(step: Step, feed: Feed, error: Exception, possible: bool) -> int:
    """The microbatch to try after `error`, which is raised again if that would not help."""
    size, group_size = feed.largest_pass, feed.split.group_size
    if "Expected more than 1 value per channel" in str(error):
        fix = "Raise microbatch or batch_size, or use fewer processes"
        fix = "Raise batch_size, or lower optimizer.passes" if feed.split.passes else fix
        raise InputError(
            f"A forward pass got a single sample, too few for BatchNorm. {fix}."
        ) from error
    if not is_out_of_memory(error):
        raise error
    if size == group_size:
        raise RunError(
            f"Out of memory with only {size} sample(s) in a forward pass. Make the model or its "
            "inputs smaller, or divide it among more devices with modules_to_shard(). The error: "
            + str(error).partition("\n")[0]
        ) from error
    if feed.split.passes:
        raise too_large_a_pass(size) from error
    smaller = -(-size // group_size // 2) * group_size
    if not possible or step.state.task.config.microbatch != "auto":
        raise RunError(
            f"Out of memory with {size} samples in a forward pass. Give the same command with "
            f"microbatch={smaller}."
        ) from error
    log.warning(f"Out of memory with {size} samples in a forward pass; now microbatch={smaller}.")
    return smaller


def too_large_a_pass(size: int) -> RunError:
    return RunError(
        f"Out of memory with {size} samples in a forward pass. Smaller ones would change the bits "
        "that optimizer.passes keeps. Use a larger device, or raise optimizer.passes: in a new "
        "run, or with `samestep branch`."
    )


def used_megabytes(device: torch.device) -> float:
    """On a GPU, the most that tensors have taken; elsewhere, this process's resident memory."""
    if device.type == "cuda":
        return round(torch.cuda.max_memory_allocated(device) / 1e6)
    return round(_resident() / 1e6)


def _resident() -> int:
    # Quicker than psutil, and this is read for every record of the log.
    with suppress(OSError), open("/proc/self/statm", "rb", buffering=0) as file:
        return int(file.read().split()[1]) * mmap.PAGESIZE
    return int(psutil.Process().memory_info().rss)


def _free_bytes() -> int:
    """Within the limit of a container or a SLURM job, where there is one."""
    free = int(psutil.virtual_memory().available)
    with suppress(OSError, IndexError):
        own = Path("/sys/fs/cgroup", Path("/proc/self/cgroup").read_text().split("::/")[1].strip())
        for group in (own, *own.parents):
            with suppress(OSError, ValueError):
                free = min(free, int((group / "memory.max").read_text()) - _resident())
    return free


@contextmanager
def host_budget(processes: int) -> Iterator[None]:
    """Raise MemoryError when a forward pass takes too much, where Linux would just kill us."""
    limit = _resident() + _BUDGET * _free_bytes() / processes

    def check(*_call: Any) -> None:
        if _resident() > limit:
            raise MemoryError("the forward pass would fill this machine's memory")

    with torch.nn.modules.module.register_module_forward_hook(check), warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".* global hooks on modules")  # For compiled ones.
        yield
