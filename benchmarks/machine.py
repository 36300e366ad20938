"""The hardware and the versions that a figure was measured with."""

from contextlib import suppress
from importlib import metadata

import torch

from benchmarks import internals
from benchmarks.tasks import Tiny


def processor() -> str:
    name = internals.device_name(Tiny(Tiny.Config(device="cpu")))
    return f"{name}, {internals.usable_cores()} cores"


def graphics_card() -> str:
    card = torch.cuda.get_device_properties(0)
    return f"{card.name} with {card.total_memory / 2**30:.0f} GiB, CUDA {torch.version.cuda}"


def versions(*packages: str) -> list[str]:
    """Of those that are installed. samestep is not when it is run from its source folder."""
    found = []
    for package in packages:
        with suppress(metadata.PackageNotFoundError):
            found.append(f"{package} {metadata.version(package)}")
    return found
