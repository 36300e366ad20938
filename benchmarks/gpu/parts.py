"""Checks that there is a GPU, and runs a part by its name."""

import logging
import time
import warnings
from pathlib import Path

import torch

from benchmarks import machine
from benchmarks.gpu import recordings, steps, tests
from benchmarks.gpu.part import Budget, Part
from benchmarks.gpu.results import Results, Row
from benchmarks.plan import Plan
from benchmarks.processes import scratch

log = logging.getLogger(__name__)


def why_there_is_no_gpu() -> str | None:
    """Asks CUDA itself: `device_count` also counts a GPU whose driver is too old to use."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        if torch.cuda.is_available():
            return None
    if torch.version.cuda is None:
        return f"torch {torch.__version__} is built without CUDA. Install a CUDA build."
    said = "".join(f" {warning.message}" for warning in caught)
    return f"PyTorch finds no usable NVIDIA GPU. Check nvidia-smi and CUDA_VISIBLE_DEVICES.{said}"


def run(name: str, plan: Plan, results: Results, seconds: float, sounds: Path | None) -> None:
    log.info("Part %s, for at most %.0f s", name, seconds)
    started, subject = time.monotonic(), name.removesuffix("-compiled")
    hardware = f"{machine.graphics_card()}; {machine.processor()}; torch {torch.__version__}"
    versions = machine.versions("samestep", "lightning", "accelerate")
    blank = Row(hardware, versions, plan.quick, subject, name="")
    with scratch() as folder:
        part = Part(plan, folder, Budget(seconds), results, blank)
        if name == "tests":
            tests.run(part, tests.of_toy_tasks())
        elif name == "recipe-tests":
            tests.run(part, [tests.OF_RECIPES])
        elif name == "recordings":
            recordings.run(part, sounds)
        else:
            steps.run(part, subject, compiled=name != subject)
    log.info("Part %s took %.0f s", name, time.monotonic() - started)
