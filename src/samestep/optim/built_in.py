"""The optimisers that have a name.

Each has all its state from the start and never replaces a tensor, so a captured graph can hold on
to it.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from samestep.errors import InputError
from samestep.optim.adam import HostAdam
from samestep.optim.lars import Lars
from samestep.settings import OptimizerSettings
from samestep.sharded import copy_into

FUSED = ("adamw", "adam", "sgd", "lars")
NAMES = (*FUSED, "muon")


def check(name: str, groups: list[dict[str, Any]], model: nn.Module) -> None:
    for option in ("amsgrad", "dampening"):
        if any(group.get(option) for group in groups):
            raise InputError(
                f"parameter_groups() sets {option!r}, which optimizer.name={name} does "
                "not apply. Return PyTorch's optimiser from make_optimizer(groups) instead."
            )
    held = {p for group in groups for p in group["params"]}
    for key, parameter in model.named_parameters():
        if parameter in held and name in ("lars", "muon") and parameter.is_complex():
            raise InputError(f"{name} cannot train complex weights. Choose another optimiser.")
        if parameter in held and name == "muon" and parameter.ndim != 2:
            raise InputError(
                f"Muon trains only matrices, but {key} has the shape {tuple(parameter.shape)}. Put "
                'it in a group without "optimizer".'
            )


def build(
    name: str,
    settings: OptimizerSettings,
    groups: list[dict[str, Any]],
    peak: float,
    on_device: bool,
) -> Optimizer:
    parameters = [p for group in groups for p in group["params"]]
    fused = all(p.is_floating_point() for p in parameters)
    if name == "muon":  # Scaled so that AdamW's learning rate and decay suit it.
        return torch.optim.Muon(groups, peak, adjust_lr_fn="match_rms_adamw")
    momentum, nesterov = settings.momentum, settings.nesterov and settings.momentum > 0
    if name == "lars":
        return Lars(groups, peak, momentum, settings.weight_decay, settings.trust, nesterov)
    if name == "sgd":
        return torch.optim.SGD(groups, peak, momentum=momentum, nesterov=nesterov, fused=fused)
    kind = HostAdam if fused and parameters[0].is_cpu and not on_device else torch.optim.Adam
    decoupled = name == "adamw"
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
        elif group["momentum"] or not isinstance(optimizer, torch.optim.SGD):
            # Left to itself, fused SGD keeps uninitialised memory here if step 1 is skipped.
            optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)


def load_state(current: dict[int, dict[str, Tensor]], saved: dict[int, dict[str, Tensor]]) -> None:
    if _shapes(current) != _shapes(saved):
        raise ValueError("the optimiser's parameters differ from those that were saved")
    for number, state in current.items():
        for name, tensor in state.items():
            copy_into(tensor, saved[number][name])


def _shapes(state: dict[int, dict[str, Tensor]]) -> dict[tuple[int, str], torch.Size]:
    return {(i, name): t.shape for i, tensors in state.items() for name, t in tensors.items()}
