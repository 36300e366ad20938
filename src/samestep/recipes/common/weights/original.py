"""The checkpoints of the five original programs: reading one, and converting it by rules."""

import logging
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

import samestep
from samestep.recipes.common.weights.transfer import State

log = logging.getLogger(__name__)

Unused = Mapping[str, Tensor | None]
"""Every key of an imported file, in order, with its tensor if the task has no place for it."""

Rename = tuple[str, str | Callable[[re.Match[str]], str]]

_USUAL_ENTRIES = ("model", "model_state_dict", "state_dict")
_FIX = "Name the recipe whose original program wrote it, and give any setting changed there."


def misfit(cause: str, fix: str = _FIX) -> samestep.InputError:
    """The engine puts the file's name and the recipe's in front."""
    return samestep.InputError(f"{cause}.\n{fix}")


class Weights(dict[str, Tensor]):
    """A checkpoint's tensors, whether it holds them bare or under an entry, and with DDP or not."""

    def __init__(self, checkpoint: Any) -> None:
        entries = checkpoint if isinstance(checkpoint, Mapping) else {}
        wrapped = (entries[name] for name in _USUAL_ENTRIES if name in entries)
        state = next(wrapped, checkpoint)
        if not isinstance(state, Mapping) or not state:
            raise misfit("it holds no state_dict", "Save the model's state_dict(), not the model.")
        for key, value in state.items():
            if not isinstance(value, Tensor):
                raise misfit(f"its entry {key} is not a tensor")
            self[str(key).removeprefix("module.")] = value

    def size(self, key: str, axis: int) -> int:
        """Of a tensor that tells a setting."""
        if key not in self:
            raise misfit(f"its tensors begin with {next(iter(self))}, and it lacks {key}")
        if not -self[key].ndim <= axis < self[key].ndim or not self[key].numel():
            raise misfit(f"its {key} is {tuple(self[key].shape)}")
        return self[key].shape[axis]

    def count(self, prefix: str) -> int:
        """How many numbered layers follow `prefix`."""
        found = (re.match(rf"{re.escape(prefix)}(\d+)\.", key) for key in self)
        return len({match[1] for match in found if match})


@dataclass(frozen=True)
class Layout:
    """The rules that lead from a task's state to its original's. Import follows them backwards."""

    renames: Sequence[Rename]
    """Substitutions, which each of our keys goes through in turn."""
    rearranged: Mapping[str, Callable[[Tensor], Tensor]] = field(default_factory=dict)
    """By a pattern of our keys: a change that only moves a tensor's elements."""
    unused: Mapping[str, nn.Module | Tensor] = field(default_factory=dict)
    """What the original loads but never uses, by its name there, with a stand-in to export."""
    ours_alone: tuple[str, ...] = ()
    """How those of our keys begin that the original lacks."""

    def load(self, task: nn.Module, found: Mapping[str, Tensor]) -> dict[str, Tensor | None]:
        """Returns the `Unused`."""
        own = task.state_dict()
        ours = {self.rename(key): key for key in self._shared(own)}
        stand_ins = tuple(f"{self.rename(name)}." for name in self.unused)
        unused: dict[str, Tensor | None] = dict.fromkeys(found)
        for key, tensor in found.items():
            if key in ours:
                own[ours[key]] = self._restore(ours[key], own[ours[key]], tensor)
            elif f"{key}.".startswith(stand_ins):
                unused[key] = tensor
            else:
                raise misfit(f"the network has no place for its tensor {key}")
        if lacking := [key for key in ours if key not in found]:
            raise misfit(f"it lacks the tensor {lacking[0]}")
        task.load_state_dict(own)
        return unused

    def export(self, state: State, unused: Unused) -> State:
        converted = {self.rename(k): self._rearrange(k, state[k]) for k in self._shared(state)}
        for name, stand_in in self.unused.items():
            parts = {"": stand_in} if isinstance(stand_in, Tensor) else stand_in.state_dict()
            converted |= {self.rename(f"{name}.{k}".rstrip(".")): v for k, v in parts.items()}
        kept = {key: converted[key] if value is None else value for key, value in unused.items()}
        return {key: value.contiguous() for key, value in (kept | converted | kept).items()}

    def rename(self, key: str) -> str:
        for pattern, replacement in self.renames:
            key = re.sub(pattern, replacement, key)
        return key

    def _shared(self, keys: Iterable[str]) -> list[str]:
        return [key for key in keys if not key.startswith(self.ours_alone)]

    def _rearrange(self, key: str, tensor: Tensor) -> Tensor:
        for pattern, change in self.rearranged.items():
            tensor = change(tensor) if re.search(pattern, key) else tensor
        return tensor

    def _restore(self, key: str, ours: Tensor, theirs: Tensor) -> Tensor:
        expected = self._rearrange(key, ours)
        if theirs.shape != expected.shape:
            shapes = f"{tuple(theirs.shape)}, not {tuple(expected.shape)}"
            raise misfit(f"its {self.rename(key)} is {shapes}")
        if expected is ours:
            return theirs
        sources = self._rearrange(key, torch.arange(ours.numel()).view(ours.shape)).flatten()
        return theirs.flatten()[sources.argsort()].view(ours.shape)


def no_equivalent(what: str, instead: str) -> samestep.InputError:
    return samestep.InputError(
        f"The original program has no {what}. {instead}, or export a .safetensors file."
    )


def name_differences(changes: Mapping[str, object]) -> None:
    """For an export. changes: what to do in the original, each with whether it is needed."""
    if needed := [f"\n  {change}" for change, is_needed in changes.items() if is_needed]:
        log.warning(f"For the original program to predict as this run does:{''.join(needed)}")


def numbered_classes(count: int) -> tuple[str, ...]:
    return tuple(map(str, range(count)))


def check_classes(classes: Sequence[str], count: int, key: str) -> None:
    if len(classes) != count:
        raise misfit(
            f"its {key} is for {count} classes, and classes= has {len(classes)}",
            "Give each class, in the order of the original's numbers.",
        )


def say_if_numbered(classes: Sequence[str]) -> None:
    if classes and classes == numbered_classes(len(classes)):
        log.warning(
            "The file does not name its classes, so they are numbered from 0. classes=[A,B] or "
            "classes=FILE names them."
        )
