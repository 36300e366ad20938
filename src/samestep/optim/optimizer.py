"""Builds a task's optimiser, sets its learning rates, and saves and restores its state."""

import copy
import inspect
from typing import Any

import torch
from torch import Tensor

from samestep._torch import silence_uncaptured_warning, stored_values
from samestep.errors import InputError
from samestep.optim.adam import HostAdam
from samestep.optim.lars import Lars
from samestep.optim.schedules import peak_learning_rate
from samestep.settings import OptimizerSettings
from samestep.task import Task


class TaskOptimizer:
    """The optimiser of a task.

    A built-in one has all its state from the start and never replaces a tensor, so a captured
    graph can hold on to it. With `on_device` its learning rates are tensors, and `step` skips a bad
    update without the host knowing. The task's own optimiser is used as any loop would use it.
    """

    def __init__(self, task: Task, on_device: bool) -> None:
        settings, peak = task.config.optimizer, peak_learning_rate(task.config)
        groups = _groups(task, peak)
        own = task.make_optimizer([dict(group) for group in groups])
        self.built_in = own is None
        self.on_device = on_device and self.built_in
        self._inner = _build(settings, groups, peak, on_device) if own is None else _checked(own)
        self.groups = self._inner.param_groups
        self.parameters: list[Any] = [p for group in self.groups for p in group["params"]]
        self.names = [str(group.get("name", i)) for i, group in enumerate(self.groups)]
        self._scales = [float(group["lr"]) / peak if peak else 0.0 for group in self.groups]
        if self.on_device:
            for group in self.groups:
                group["lr"] = torch.zeros((), device=self.parameters[0].device)
                if "capturable" in group:
                    group["capturable"] = self.parameters[0].is_cuda
            self._cancelled = torch.zeros((), device=self.parameters[0].device)
            self._inner.found_inf = self._cancelled  # type: ignore[attr-defined]
            silence_uncaptured_warning(self._inner)

    def learning_rates(self, rate: float) -> list[float]:
        """Of each group, when the schedule gives `rate`."""
        return [rate * scale for scale in self._scales]

    def learning_rate_tensors(self, rate: float) -> list[tuple[Tensor, float]]:
        """With `on_device`: the tensors to fill in place, since a graph reads their addresses."""
        return list(zip((g["lr"] for g in self.groups), self.learning_rates(rate), strict=True))

    def set_learning_rate(self, rate: float) -> None:
        for group, scaled in zip(self.groups, self.learning_rates(rate), strict=True):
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
        state = self._inner.state_dict()
        return {"state": state["state"]} if self.built_in else state

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        if not self.built_in:
            self._replace_state(saved)
            return
        current = self._inner.state_dict()["state"]
        if _shapes(current) != _shapes(saved["state"]):
            raise ValueError("the optimiser's parameters differ from those that were saved")
        for number, state in current.items():
            for name, tensor in state.items():
                tensor.copy_(saved["state"][number][name])

    def _replace_state(self, saved: dict[str, Any]) -> None:
        self._inner.load_state_dict(copy.deepcopy(saved))
        self.groups = self._inner.param_groups
        for parameter, state in self._inner.state.items():
            for name, value in state.items():
                # Fused kernels assume that state is laid out like its parameter.
                if isinstance(value, Tensor) and value.ndim > 3 and value.shape == parameter.shape:
                    state[name] = torch.empty_like(parameter, dtype=value.dtype).copy_(value)


def _shapes(state: dict[int, dict[str, Tensor]]) -> dict[tuple[int, str], torch.Size]:
    return {(i, name): t.shape for i, tensors in state.items() for name, t in tensors.items()}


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
    if not groups:
        raise InputError(
            f"{type(task).__name__} has no parameter to train. Make its layers in __init__, as "
            "attributes, and leave some of them unfrozen."
        )
    return groups


def _build(
    settings: OptimizerSettings, groups: list[dict[str, Any]], peak: float, on_device: bool
) -> torch.optim.Optimizer:
    parameters = [p for group in groups for p in group["params"]]
    if settings.name == "lars":
        return Lars(groups, peak, settings.momentum, settings.weight_decay, settings.trust)
    if settings.name == "sgd":
        sgd = torch.optim.SGD(groups, peak, momentum=settings.momentum, fused=True)
        for parameter in parameters if settings.momentum else ():
            # Left to itself, fused SGD keeps uninitialised memory here if step 1 is skipped.
            sgd.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
        return sgd
    fused, decoupled = all(p.is_floating_point() for p in parameters), settings.name == "adamw"
    kind = HostAdam if fused and parameters[0].is_cpu and not on_device else torch.optim.Adam
    adam = kind(
        groups, peak, settings.betas, settings.eps, fused=fused, decoupled_weight_decay=decoupled
    )
    for parameter in parameters:
        adam.state[parameter] = {
            "step": torch.zeros((), device=parameter.device if fused else "cpu"),
            "exp_avg": torch.zeros_like(parameter),
            "exp_avg_sq": torch.zeros_like(parameter),
        }
    return adam


def _checked(optimizer: Any) -> torch.optim.Optimizer:
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise InputError(
            f"make_optimizer() returned a {type(optimizer).__name__}. Return one optimiser: a step "
            "is one gradient and one update, so alternating optimisers (GANs) are not supported."
        )
    closure = inspect.signature(optimizer.step).parameters.get("closure")
    if closure is not None and closure.default is inspect.Parameter.empty:
        raise InputError(
            f"{type(optimizer).__name__} needs a closure, which is not supported: a step computes "
            "its gradient before the update. Choose another optimiser."
        )
    return optimizer
