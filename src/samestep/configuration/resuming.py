"""Which settings a run that has begun may change, and which it refuses."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from samestep.configuration.parsing import typed
from samestep.configuration.values import computed, plain
from samestep.errors import InputError
from samestep.settings import Config, Unasked, flatten

_LENGTHS = ("steps", "epochs")


def requested(asked: Config, resolved: Config) -> dict[str, Any]:
    """What a new run records: the computed settings, and any that the task's `resolve` replaced."""
    got = flatten(resolved)
    replaced = {key: plain(value) for key, value in flatten(asked).items() if got.get(key) != value}
    return computed(asked) | replaced


def continued(
    run: Path,
    old: Config,
    new: Config,
    asked: Mapping[str, Any],
    *,
    new_is_resolved: bool,
    is_long_enough: Callable[[Config], bool],
) -> Config:
    """The saved settings `old`, with those of `new` wherever they may change.

    asked: what `requested` gave when the run began. Asking for that again is no change.
    new_is_resolved: `new` was built on the saved settings, so it has what `resolve` chose.
    is_long_enough: whether the run may take the length of these settings.
    """
    was, now = computed(old), computed(new)
    changed = [key for key in now if now[key] not in (was.get(key), asked.get(key, was.get(key)))]
    old_values, new_values = flatten(old), flatten(new)
    taken = [key for key in changed if _has_moved(key, old_values.get(key), new_values[key])]
    if any(key in changed for key in _LENGTHS) and is_long_enough(new):
        taken += _LENGTHS
    if refused := [key for key in changed if key not in taken]:
        raise refusal(run, [f"{key}: {was.get(key)} → {now[key]}" for key in refused])
    # A free setting that `resolve` chose stays, unless the request now asks for something else.
    taken += [
        key
        for key in new_values.keys() - now
        if new_is_resolved or plain(new_values[key]) != asked.get(key, ...)
    ]
    if isinstance(new.evaluate.best, Unasked) and new.evaluate.best == old.evaluate.best:
        new_values["evaluate.best"] = old.evaluate.best  # The run keeps the choice that it has.
    return old.replace(**typed({key: new_values[key] for key in taken}, type(old)))


def _has_moved(key: str, old: Any, new: Any) -> bool:
    """Data is compared by its content later on. Other weights are another run, though."""
    if isinstance(old, list | tuple) and isinstance(new, list | tuple):
        return all(isinstance(item, Path) for item in [*old, *new])
    return (
        isinstance(old, Path)
        and isinstance(new, Path)
        and not (key == "init_from" and old.exists())
    )


def refusal(run: Path, differences: list[str]) -> InputError:
    return InputError(
        f"{run} was started with other settings:\n  " + "\n  ".join(differences) + "\n"
        f"To train with the new ones, name another folder with run=; add init_from={run} "
        f"to start from these weights. `samestep train {run}` continues it as it was."
    )
