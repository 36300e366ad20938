"""A small PyTorch training engine that resumes bit for bit.

The names below and those of `samestep.data` are the public API. Every other module is internal.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from samestep.api.checking import check
    from samestep.api.exporting import export
    from samestep.api.inference import evaluate, load, predict
    from samestep.api.replaying import Replay, replay
    from samestep.api.resolution import config
    from samestep.api.results import report, runs
    from samestep.api.submitting import submit
    from samestep.api.training import Result, demo, sweep, train
    from samestep.checks.finding import Finding
    from samestep.errors import InputError, RunError, require
    from samestep.randomness import Rng
    from samestep.settings import Config, Free, Group
    from samestep.task import InferenceNetwork, Task

__all__ = [
    "Config",
    "Finding",
    "Free",
    "Group",
    "InferenceNetwork",
    "InputError",
    "Replay",
    "Result",
    "Rng",
    "RunError",
    "Task",
    "check",
    "config",
    "demo",
    "evaluate",
    "export",
    "load",
    "predict",
    "replay",
    "report",
    "require",
    "runs",
    "submit",
    "sweep",
    "train",
]

# Names load on first use, so that `samestep --help` does not wait for torch.
_HOMES = {
    "api.checking": ("check",),
    "api.exporting": ("export",),
    "api.inference": ("evaluate", "load", "predict"),
    "api.replaying": ("Replay", "replay"),
    "api.resolution": ("config",),
    "api.results": ("report", "runs"),
    "api.submitting": ("submit",),
    "api.training": ("Result", "demo", "sweep", "train"),
    "checks.finding": ("Finding",),
    "errors": ("InputError", "RunError", "require"),
    "randomness": ("Rng",),
    "settings": ("Config", "Free", "Group"),
    "task": ("InferenceNetwork", "Task"),
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name == "data":
            return import_module("samestep.data")
        if name == "__version__":
            return import_module("importlib.metadata").version("samestep")
        for home, names in _HOMES.items():
            if name in names:
                return getattr(import_module(f"samestep.{home}"), name)
        raise AttributeError(f"module 'samestep' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return [*__all__, "data"]
