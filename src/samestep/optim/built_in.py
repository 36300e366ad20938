"""The optimisers of `optimizer.name`.

Each has all its state from the start and never replaces a tensor, so a captured graph can hold on
to it.
"""

from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from samestep.errors import InputError
from samestep.optim.adam import HostAdam
from samestep.optim.lars import Lars
from samestep.settings import OptimizerSettings


def build(
    settings: OptimizerSettings, groups: list[dict[str, Any]], peak: float, on_device: bool
) -> Optimizer:
    parameters = [p for group in groups for p in group["params"]]
    fused = all(p.is_floating_point() for p in parameters)
    for option in ("amsgrad", "dampening"):
        if any(group.get(option) for group in groups):
            raise InputError(
                f"parameter_groups() sets {option!r}, which optimizer.name={settings.name} does "
                "not apply. Return PyTorch's optimiser from make_optimizer(groups) instead."
            )
    if settings.name == "lars":
        if not fused:
            raise InputError("lars cannot train complex weights. Choose another optimizer.name.")
        return Lars(groups, peak, settings.momentum, settings.weight_decay, settings.trust)
    if settings.name == "sgd":
        return torch.optim.SGD(groups, peak, momentum=settings.momentum, fused=fused)
    kind = HostAdam if fused and parameters[0].is_cpu and not on_device else torch.optim.Adam
    decoupled = settings.name == "adamw"
    return kind(
        groups, peak, settings.betas, settings.eps, fused=fused, decoupled_weight_decay=decoupled
    )


def make_state(optimizer: Optimizer, group: dict[str, Any]) -> None:
    for parameter in group["params"]:
        if isinstance(optimizer, torch.optim.Adam):
            optimizer.state[parameter] = {
                "step": torch.zeros((), device=parameter.device if group["fused"] else "cpu"),
                "exp_avg": torch.zeros_like(parameter),
                "exp_avg_sq": torch.zeros_like(parameter),
            }
        elif group["momentum"] or isinstance(optimizer, Lars):
            # Left to itself, fused SGD keeps uninitialised memory here if step 1 is skipped.
            optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)


def state_of(optimizer: Optimizer) -> dict[str, Any]:
    return {"state": optimizer.state_dict()["state"]}


def load_state(optimizer: Optimizer, saved: dict[str, Any]) -> None:
    current = state_of(optimizer)["state"]
    if _shapes(current) != _shapes(saved["state"]):
        raise ValueError("the optimiser's parameters differ from those that were saved")
    for number, state in current.items():
        for name, tensor in state.items():
            tensor.copy_(saved["state"][number][name])


def _shapes(state: dict[int, dict[str, Tensor]]) -> dict[tuple[int, str], torch.Size]:
    return {(i, name): t.shape for i, tensors in state.items() for name, t in tensors.items()}
