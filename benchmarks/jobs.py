"""One task under one trainer, and the ways in which a benchmark adapts a task."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

import samestep
from benchmarks import internals
from benchmarks.peers.work import Habits, Work

PEERS = {"plain": "plain loop", "lightning": "Lightning", "accelerate": "Accelerate"}
TRAINERS = {"samestep": "samestep", **PEERS}

_DEFAULTS = {
    "steps": 2_000_000,
    "device": "cpu",
    "processes": 1,
    "evaluate": {"every": None, "best": "last"},
}


@dataclass(frozen=True)
class Job:
    """A task with its settings, and the trainer that runs it."""

    kind: type[samestep.Task]
    settings: dict[str, Any] = field(default_factory=dict)
    trainer: str = "samestep"
    """A key of `TRAINERS`."""
    habits: Habits = field(default_factory=Habits)
    rewritten: bool = True
    """False gives the task its plain layers."""
    resident: bool = False
    """Every step gets the same batch, which is already on the device."""
    threads: int | None = None
    """None leaves PyTorch's default."""
    always_spins: bool = False
    """Its threads wait as PyTorch's do by default, however busy the cores are."""
    warm_up: int = 5
    """Untimed steps at the start."""
    lead_in: int = 1
    """Untimed steps before each lap."""
    least_steps: int = 2
    """In a lap."""

    @property
    def missing(self) -> str | None:
        """A package that the trainer needs, and that is not installed."""
        needed = [] if self.trainer in ("samestep", "plain") else [self.trainer]
        if self.trainer == "lightning" and "checkpoint" in self.settings:
            needed.append("torchdata")
        return next((package for package in needed if find_spec(package) is None), None)

    def run(self, folder: Path, tick: Callable[[], None] = lambda: None) -> Any:
        """Train, or resume, in `folder`. Calls `tick` before each step, and returns the task."""
        folder.mkdir(parents=True, exist_ok=True)
        kind, settings = _training_only(self.kind, self.rewritten), _DEFAULTS | self.settings
        if self.resident:
            kind, settings = _resident(kind), settings | {"workers": 0}
        if self.trainer == "samestep":
            with internals.before_each_step(tick):
                return samestep.train(kind, run=folder / "run", **settings).task
        work = Work(kind, settings, self.habits, tick)
        import_module(f"benchmarks.peers.{self.trainer}").train(work, folder)
        return work.task


def rewritten_layers(task: samestep.Task) -> list[Any]:
    return [m for m in task.modules() if isinstance(getattr(type(m), "rewritten", None), bool)]


def _training_only(kind: Any, rewritten: bool) -> Any:
    class TrainingOnly(kind):
        def __init__(self, config: Any) -> None:
            super().__init__(config)
            for module in rewritten_layers(self):
                module.rewritten = rewritten

        def dataset(self, split: str) -> Any:
            return super().dataset(split) if split == "train" else None

    return TrainingOnly


def _resident(kind: Any) -> Any:
    class Resident(kind):
        def dataset(self, split: str) -> Any:
            return range(1000 * self.config.batch_size) if split == "train" else None

        def initialize(self) -> None:
            """On a twin, since this task's own `dataset` is only a count."""
            twin = kind(self.config)
            twin.load_state_dict(self.state_dict())
            twin.initialize()
            self.load_state_dict(twin.state_dict())

        def sample_weights(self) -> None:
            return None

        def collate(self, samples: list[int]) -> Any:
            return dict(self._batch)

        @cached_property
        def _batch(self) -> Any:
            dataset, indices = super().dataset("train"), range(self.config.batch_size)
            batch = super().collate([internals.read_sample(dataset, i) for i in indices])
            return tree_map_only(torch.Tensor, lambda t: t.to(self.config.device), batch)

    return Resident
