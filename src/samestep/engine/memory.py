"""Noticing that memory has run out, or is about to."""

import mmap
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil
import torch

_BUDGET = 0.6  # Of the free memory, for a forward pass. The backward pass needs the rest.


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or (
        isinstance(error, RuntimeError) and "can't allocate memory" in str(error)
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

    with torch.nn.modules.module.register_module_forward_hook(check):
        yield
