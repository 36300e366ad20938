"""What the command was asked to measure, and how thoroughly."""

from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

T = TypeVar("T")


@dataclass(frozen=True)
class Plan:
    recipes: tuple[str, ...]
    rounds: int = 9
    gpu: bool = False
    data: Path | None = None
    """The data of the one recipe, in place of generated files."""
    quick: bool = False
    """Toy sizes, with the CPU standing in for a missing GPU. It shows only that all runs."""

    def sized(self, full: T, quick: T) -> T:
        return quick if self.quick else full
