"""Builds a task's optimiser, sets its learning rates, and saves and restores its state."""

import logging
from typing import Any

import torch
from torch import Tensor, nn

from samestep._torch import silence_uncaptured_warning, stored_values
from samestep.errors import InputError
from samestep.optim import built_in, custom
from samestep.optim.freezing import Freezing
from samestep.optim.schedules import peak_learning_rate
from samestep.task import Task

log = logging.getLogger(__name__)

_FREEZING = "samestep.freezing"


class TaskOptimizer:
    """The optimiser of a task: a built-in one, or that of its `make_optimizer`.

    With `on_device` a built-in one has tensors as its learning rates, and `step` skips a bad update
    without the host knowing. The task's own optimiser is used as any loop would use it.
    """

    def __init__(self, task: Task, on_device: bool) -> None:
        self._task, self._peak, self._rate = task, peak_learning_rate(task.config), 0.0
        self._may_be_on_device = on_device and not any(p.is_complex() for p in task.parameters())
        self._build()

    def _build(self) -> None:
        task, self.freezing = self._task, Freezing(self._task)
        if not (groups := _groups(task, self._peak)):
            raise InputError(
                f"{type(task).__name__} has no parameter to train. Make its layers in __init__, as "
                "attributes, and leave some of them unfrozen."
            )
        own = task.make_optimizer([dict(group) for group in groups])
        self.built_in = own is None
        self.on_device = self._may_be_on_device and self.built_in
        if own is None:
            self._inner = built_in.build(task.config.optimizer, groups, self._peak, self.on_device)
        else:
            self._inner = custom.checked(own)
        self.warnings = [] if own is None else list(custom.overruled_settings(own, groups))
        self.parameters: list[Any] = []
        self.names: list[str] = []
        self._scales: list[float] = []
        for group in self._inner.param_groups:
            self._take_in(group)
        if self.on_device:
            self._cancelled = torch.zeros((), device=self.parameters[0].device)
            self._inner.found_inf = self._cancelled  # type: ignore[attr-defined]
            silence_uncaptured_warning(self._inner)

    def _take_in(self, group: dict[str, Any]) -> None:
        self.parameters += group["params"]
        self.names.append(str(group.get("name", len(self.names))))
        self._scales.append(custom.peak_of(self._inner, group) / self._peak if self._peak else 0.0)
        if self.built_in:
            built_in.make_state(self._inner, group)
        if self.on_device:
            group["lr"] = torch.zeros((), device=self.parameters[0].device)
            if "capturable" in group:
                group["capturable"] = self.parameters[0].is_cuda

    def add_unfrozen(self) -> list[nn.Parameter]:
        """Train the parameters that have just been unfrozen, in groups of their own."""
        if not (unfrozen := self.freezing.take_unfrozen()):
            return []
        new = set(unfrozen.values()) - set(self.parameters)
        can_grow = not custom.wraps_others(self._inner)
        for group in _groups(self._task, self._peak) if can_grow else ():
            if parameters := [p for p in group["params"] if p in new]:
                self._inner.add_param_group({**group, "params": parameters})
                self._take_in(self._inner.param_groups[-1])
        self.set_learning_rate(self._rate)
        trained = set(self.parameters)
        if left := [name for name, parameter in unfrozen.items() if parameter not in trained]:
            log.warning(
                f"{len(left)} unfrozen tensor(s), such as {left[0]}, will not be updated. List "
                "them in parameter_groups(), or in the optimiser that make_optimizer() builds."
            )
        return list(unfrozen.values())

    def learning_rates(self, rate: float) -> list[float]:
        """Of each group, when the schedule gives `rate`."""
        return [rate * scale for scale in self._scales]

    def learning_rate_tensors(self, rate: float) -> list[tuple[Tensor, float]]:
        """With `on_device`: the tensors to fill in place, since a graph reads their addresses."""
        self._rate, groups = rate, self._inner.param_groups
        return list(zip((g["lr"] for g in groups), self.learning_rates(rate), strict=True))

    def set_learning_rate(self, rate: float) -> None:
        self._rate = rate
        for group, scaled in zip(self._inner.param_groups, self.learning_rates(rate), strict=True):
            if isinstance(group["lr"], Tensor):
                group["lr"].fill_(scaled)
            else:
                group["lr"] = scaled

    def gradients(self) -> list[Tensor]:
        """The gradients that exist, as dense tensors that may be changed in place."""
        found = []
        for parameter in self.parameters:
            if (gradient := parameter.grad) is None:
                continue
            if gradient.is_sparse and self.built_in:
                gradient = parameter.grad = gradient.to_dense()
            elif gradient.is_sparse:
                parameter.grad = gradient.coalesce()
                gradient = stored_values(parameter.grad)
            found.append(gradient)
        return found

    def step(self, unless: Tensor | None = None) -> None:
        """Update the weights. With `on_device`, `unless` is a flag that cancels the update."""
        if unless is not None:
            self._cancelled.copy_(unless)
        self._inner.step()

    def state_dict(self) -> dict[str, Any]:
        state = (built_in if self.built_in else custom).state_of(self._inner)
        frozen = [*self.freezing.history, self.freezing.frozen]
        return {**state, _FREEZING: frozen} if any(frozen) else state

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        first = self.freezing.history[0]
        *history, frozen = saved.get(_FREEZING, [first, first])
        if history != self.freezing.history:
            self.freezing.freeze_only(history[0])
            self._build()
            for never_trained in history[1:]:
                self.freezing.freeze_only(never_trained)
                self.add_unfrozen()
        self.freezing.freeze_only(frozen)
        state = {key: value for key, value in saved.items() if key != _FREEZING}
        (built_in if self.built_in else custom).load_state(self._inner, state)


def _groups(task: Task, peak: float) -> list[dict[str, Any]]:
    groups = []
    for given in task.parameter_groups():
        if "lr" in given:
            raise InputError(
                'parameter_groups() sets "lr", which the schedule would overwrite. '
                'Give "lr_scale", a factor on optimizer.lr.'
            )
        group = {"weight_decay": task.config.optimizer.weight_decay, **given}
        parameters = [given["params"]] if isinstance(given["params"], Tensor) else given["params"]
        group["params"] = [p for p in parameters if p.requires_grad]
        group["lr"] = peak * group.pop("lr_scale", 1.0)
        if group["params"]:
            groups.append(group)
    return groups
