"""What the command was asked to measure, and how thoroughly."""

from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

T = TypeVar("T")

RECIPES = ("audio", "mri", "video", "hand", "grounding")


@dataclass(frozen=True)
class Plan:
    """The options that every measure shares."""

    recipes: tuple[str, ...] = RECIPES
    rounds: int = 9
    data: Path | None = None
    """The data of the one recipe, in place of generated files."""
    quick: bool = False
    """Toy sizes, which show only that everything runs."""

    def sized(self, full: T, quick: T) -> T:
        return quick if self.quick else full
