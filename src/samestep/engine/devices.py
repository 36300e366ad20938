"""Which device each rank trains on."""

import platform
from contextlib import suppress
from pathlib import Path

import torch

from samestep.errors import InputError
from samestep.settings import Config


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


def device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    name = platform.processor() or platform.machine()
    with suppress(OSError, IndexError):
        name = Path("/proc/cpuinfo").read_text().split("model name")[1].split("\n")[0].strip("\t :")
    return name if device.type == "cpu" else f"{name} ({device.type})"
