"""What each `auto` setting means on this machine, and the process-wide switches that follow."""

import ctypes
import os
import platform
import sys
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from samestep.cluster.world import World
from samestep.errors import InputError
from samestep.processes import raise_open_file_limit, usable_cores
from samestep.settings import Config
from samestep.task import Task

_HALVES = {"bf16": torch.bfloat16, "fp16": torch.float16}
_RECORDED = ("precision", "workers", "microbatch", "deterministic", "compile")


@dataclass
class Runtime:
    """The rehearsal settles `microbatch`, `channels_last`, `compile` and `cuda_graph`."""

    device: torch.device
    hardware: str
    precision: str
    workers: int
    deterministic: bool
    microbatch: int | None
    channels_last: bool
    compile: bool | None
    cuda_graph: bool = False

    def autocast(self) -> AbstractContextManager[Any]:
        if self.precision == "fp32":
            return nullcontext()
        # The cache of cast weights would go stale inside a captured graph.
        return torch.autocast(self.device.type, _HALVES[self.precision], cache_enabled=False)

    def to_record(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("hardware", *_RECORDED, "channels_last")}

    def __str__(self) -> str:
        switches = ("deterministic", "channels_last", "compile", "cuda_graph")
        return ", ".join(
            [
                self.precision,
                f"{self.workers} data workers",
                *([f"microbatch {self.microbatch}"] if self.microbatch else []),
                *(name for name in switches if getattr(self, name)),
            ]
        )


def pick_device(config: Config, local_rank: int = 0, local_size: int = 1) -> torch.device:
    gpus = torch.cuda.device_count() if config.device != "cpu" else 0
    device = torch.device(config.device.replace("auto", "cuda" if gpus else "cpu"))
    if device.type == "mps" and not torch.backends.mps.is_available():
        raise InputError("device=mps, but PyTorch finds no Apple GPU here. Set device=cpu.")
    if device.type != "cuda":
        return device
    # A scheduler may show each process only its own GPU.
    index = device.index if device.index is not None else local_rank if gpus > 1 else 0
    if index >= gpus or (local_size > 1 and device.index is not None):
        raise InputError(
            f"device={config.device} with {local_size} process(es) here needs a GPU for each, and "
            f"PyTorch finds {gpus}. Set device=cpu, or use fewer processes."
        )
    return torch.device("cuda", index)


def count_processes(config: Config) -> int:
    gpus = torch.cuda.device_count() if config.device in ("auto", "cuda") else 0
    if config.processes == "auto":
        return max(1, gpus)
    if 0 < gpus < config.processes:
        raise InputError(
            f"processes={config.processes} needs a GPU for each, and PyTorch finds {gpus}. "
            "Use fewer processes, or set device=cpu."
        )
    return config.processes


def choose(task: Task, device: torch.device, group: World, recorded: Mapping[str, Any]) -> Runtime:
    """`recorded` holds an earlier start's choices, which stand if the hardware is the same."""
    config, on_gpu = task.config, device.type == "cuda"
    cores = max(1, usable_cores() // group.local_size)
    hardware = f"{group.size} × {_device_name(device)}"
    half = "bf16" if on_gpu and torch.cuda.get_device_capability(device)[0] >= 8 else "fp16"
    choices = Runtime(
        device=device,
        hardware=hardware,
        precision=half if on_gpu else "fp32",
        # On a CPU, every core that loads data is a core that does not train.
        workers=min(cores - 1, 12) if device.type != "cpu" else min(cores // 4, 4),
        deterministic=device.type == "cpu",
        microbatch=None,
        channels_last=task.channels_last and device.type != "mps",
        compile=None if on_gpu else False,
    )
    if recorded.get("hardware") == hardware:
        choices = replace(choices, **{name: recorded[name] for name in _RECORDED})
        choices.channels_last &= recorded["channels_last"]
        if config.workers == "auto":
            choices.workers = min(choices.workers, cores)
    given = {name: getattr(config, name) for name in _RECORDED}
    return replace(choices, **{name: value for name, value in given.items() if value != "auto"})


def _device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    name = platform.processor() or platform.machine()
    with suppress(OSError, IndexError):
        name = Path("/proc/cpuinfo").read_text().split("model name")[1].split("\n")[0].strip("\t :")
    return name if device.type == "cpu" else f"{name} ({device.type})"


def lay_out(task: nn.Module, channels_last: bool) -> None:
    """Set the memory format of the convolutions' weights, which their outputs then follow."""
    formats = {4: torch.channels_last, 5: torch.channels_last_3d}
    for module in task.modules():
        weight = module._parameters.get("weight")
        if isinstance(module, nn.modules.conv._ConvNd) and weight is not None:
            wanted = formats.get(weight.ndim) if channels_last else None
            laid_out = torch.empty_like(weight, memory_format=wanted or torch.contiguous_format)
            weight.data = laid_out.copy_(weight.detach())


@contextmanager
def applied(choices: Runtime) -> Iterator[None]:
    """Set PyTorch's switches for the length of a run."""
    raise_open_file_limit()
    if choices.device.type == "cpu":
        _keep_freed_memory()
    if choices.device.type != "cuda":
        yield
        return
    if choices.deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.cuda.set_device(choices.device)
    before = torch.backends.cudnn.benchmark, torch.are_deterministic_algorithms_enabled()
    torch.backends.cudnn.benchmark = not choices.deterministic
    torch.use_deterministic_algorithms(choices.deterministic)
    try:
        yield
    finally:
        torch.backends.cudnn.benchmark = before[0]
        torch.use_deterministic_algorithms(before[1])


def _keep_freed_memory() -> None:
    """glibc gives large blocks back to the system, so each step would fault them in again."""
    trim_threshold, mmap_max = -1, -4
    if sys.platform == "linux" and (mallopt := getattr(ctypes.CDLL(None), "mallopt", None)):
        mallopt(mmap_max, 0)
        mallopt(trim_threshold, 2**31 - 1)
