"""Takes back the steps of a rehearsal."""

import copy
from collections import deque
from typing import Any, TypeGuard

import torch
from torch import Tensor, nn

from samestep._torch import own_buffers, unsaved_buffer_names, version_of
from samestep.engine.state import State
from samestep.engine.step.step import Step
from samestep.errors import InputError
from samestep.run.trees import take_apart

_COPIED_BYTES = 64 * 2**20  # A larger tensor outside the state_dict is data, not state.


class Rewind:
    """The state before a rehearsal, and the means to return to it.

    Before step 1 that includes the model's Python attributes, so that what a first step sets up
    behind a flag is set up again. At a resume they stay as the rehearsal leaves them: set up.
    """

    def __init__(self, state: State) -> None:
        self._state, self._saved = state, state.copy()
        self._attributes = Attributes(state.task) if state.step == 0 else None

    def require_a_storable_state(self) -> None:
        """After a step, which may have added to it."""
        state = self._state.state_dict()
        take_apart(state, {})
        if added := state["model"].keys() - self._saved["model"].keys() - self._state.unset_buffers:
            raise InputError(
                f"A step adds {min(added)} to the model, so a checkpoint could not be loaded into "
                "a new one. Make it in __init__; a buffer may be None until a step fills it."
            )

    def __call__(self, step: Step) -> None:
        if self._attributes is not None and self._attributes.have_changed():
            if step.graph is not None:  # It was captured after those changes, and needs them.
                step.before_first_replay = Attributes(self._state.task, values=False).put_back
            self._attributes.put_back()
        self._state.load_state_dict(self._saved)


class Attributes:
    """What the attributes of a model's modules refer to, and with `values` what those contain."""

    def __init__(self, model: nn.Module, values: bool = True) -> None:
        self._containers: list[tuple[Any, Any]] = []
        self._tensors: list[tuple[Tensor, int, Tensor]] = []
        self._generators: list[tuple[torch.Generator, Tensor]] = []
        clock = model.step, model.progress
        for module in model.modules():
            unsaved = [own_buffers(module).get(name) for name in unsaved_buffer_names(module)]
            for value in (vars(module), *vars(module).values(), *unsaved):
                if isinstance(value, dict | list | set | deque):
                    self._containers.append((value, copy.copy(value)))
                elif values and isinstance(value, torch.Generator):
                    self._generators.append((value, value.get_state()))
                elif values and _is_small_tensor(value) and not any(value is t for t in clock):
                    self._tensors.append((value, version_of(value), value.detach().clone()))

    def have_changed(self) -> bool:
        return (
            any(_differ(now, then) for now, then in self._containers)
            or any(version_of(now) != version for now, version, _ in self._tensors)
            or any(not torch.equal(now.get_state(), then) for now, then in self._generators)
        )

    def put_back(self) -> None:
        for now, then in self._containers:
            if _differ(now, then):
                now.clear()
                (now.update if isinstance(now, dict | set) else now.extend)(then)
        for tensor, version, then in self._tensors:
            if version_of(tensor) != version and tensor.shape == then.shape:
                tensor.detach().copy_(then)
        for generator, then in self._generators:
            generator.set_state(then)


def _is_small_tensor(value: Any) -> TypeGuard[Tensor]:
    is_dense = isinstance(value, Tensor) and value.layout == torch.strided
    return is_dense and value.nbytes <= _COPIED_BYTES


def _differ(now: Any, then: Any) -> bool:
    if isinstance(now, set):
        return bool(now != then)
    pairs = zip(*(c.values() if isinstance(c, dict) else c for c in (now, then)), strict=False)
    return len(now) != len(then) or any(new is not old for new, old in pairs)
