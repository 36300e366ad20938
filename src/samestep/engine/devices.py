"""Which device each rank trains on."""

import logging
import platform
import re
from contextlib import suppress
from pathlib import Path

import torch

from samestep.cluster.rendezvous import Placement
from samestep.errors import InputError
from samestep.settings import Config

log = logging.getLogger(__name__)


def pick_device(config: Config, place: Placement | None = None) -> torch.device:
    gpus = torch.cuda.device_count() if config.device != "cpu" else 0
    device = torch.device(config.device.replace("auto", "cuda" if gpus else "cpu"))
    if device.type == "mps" and not torch.backends.mps.is_available():
        raise InputError("device=mps, but PyTorch finds no Apple GPU here. Set device=cpu.")
    if device.type != "cuda":
        return device
    local_rank, local_size = (place.local_rank, place.local_size) if place else (0, 1)
    # A scheduler may show each process only its own GPU.
    index = device.index if device.index is not None else local_rank if gpus > 1 else 0
    if index >= gpus or (local_size > 1 and device.index is not None):
        raise InputError(
            f"device={config.device} with {local_size} process(es) here needs a GPU for each, and "
            f"PyTorch finds {gpus}. Set device=cpu, or use fewer processes."
        )
    if (problem := _problem_with(index)) is None:
        return torch.device("cuda", index)
    # One rank on the CPU would leave the others waiting for it on their GPUs.
    if config.device != "auto" or (place and place.size > 1):
        raise InputError(f"{problem} Or set device=cpu.")
    log.warning(f"The CPU is used. {problem}")
    return torch.device("cpu")


def count_processes(config: Config) -> int:
    """For `auto`, one for each GPU that works and has a pass to run."""
    gpus = torch.cuda.device_count() if config.device in ("auto", "cuda") else 0
    if config.processes == "auto":
        working = next((index for index in range(gpus) if _problem_with(index)), gpus)
        return max(1, min(working, config.optimizer.passes or working))
    if 0 < gpus < config.processes:
        raise InputError(
            f"processes={config.processes} needs a GPU for each, and PyTorch finds {gpus}. "
            "Use fewer processes, or set device=cpu."
        )
    return config.processes


def _problem_with(index: int) -> str | None:
    """Why PyTorch cannot use a GPU that it has counted, which it does without starting CUDA."""
    build = f"PyTorch {torch.__version__}"
    capability, cause = None, ""
    try:
        capability = torch.cuda.is_available() and torch.cuda.get_device_capability(index)
    except RuntimeError as error:  # Once Lightning is imported, is_available() only counts too.
        cause = f" The error: {str(error).splitlines()[0]}"
    if not capability:
        return (
            f"There is a GPU, but {build} cannot start CUDA {torch.version.cuda} on it. Update the "
            "NVIDIA driver, or install a build of PyTorch for the CUDA version in nvidia-smi."
            + cause
        )
    major, minor = capability
    built_for = re.findall(r"(sm|compute)_(\d+)(\d)", " ".join(torch.cuda.get_arch_list()))
    # Machine code (sm) runs within its generation; the driver compiles PTX for any later one.
    runs = [
        (int(m), int(n)) <= (major, minor) and (kind == "compute" or int(m) == major)
        for kind, m, n in built_for
    ]
    if runs and not any(runs):
        return (
            f"{build} has no kernels for the {torch.cuda.get_device_name(index)}, of compute "
            f"capability {major}.{minor}. Install a build of PyTorch that has."
        )
    return None


def device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    name = platform.processor() or platform.machine()
    with suppress(OSError, IndexError):
        name = Path("/proc/cpuinfo").read_text().split("model name")[1].split("\n")[0].strip("\t :")
    return name if device.type == "cpu" else f"{name} ({device.type})"
