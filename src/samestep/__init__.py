"""A small PyTorch training engine that resumes bit for bit.

The names below and those of `samestep.data` are the public API. Every other module is internal.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from samestep import escaping as _escaping

# `as` tells type checkers and editors that a name is public. Ruff would give each its own line.
if TYPE_CHECKING:
    from samestep.api.branching import branch as branch  # noqa: I001
    from samestep.api.caching import cache as cache
    from samestep.api.checking import check as check
    from samestep.api.exporting import export as export
    from samestep.api.importing import import_run as import_run
    from samestep.api.inference import evaluate as evaluate, load as load, predict as predict
    from samestep.api.replaying import Replay as Replay, replay as replay
    from samestep.api.resolution import config as config
    from samestep.api.results import report as report, runs as runs
    from samestep.api.submitting import submit as submit
    from samestep.api.training import Result as Result, demo as demo, sweep as sweep, train as train
    from samestep.checks.finding import Finding as Finding
    from samestep.errors import InputError as InputError, RunError as RunError, require as require
    from samestep.randomness import Rng as Rng
    from samestep.settings import Config as Config, Free as Free, Group as Group
    from samestep.task import InferenceNetwork as InferenceNetwork, Task as Task

_escaping.escape_log_messages()

# Names load on first use, so that `samestep --help` does not wait for torch.
_HOMES = {
    "api.branching": ("branch",),
    "api.caching": ("cache",),
    "api.checking": ("check",),
    "api.exporting": ("export",),
    "api.importing": ("import_run",),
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
    __all__ = sorted(name for names in _HOMES.values() for name in names)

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
