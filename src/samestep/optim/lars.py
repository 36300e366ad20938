"""LARS (You, Gitman and Ginsburg, arXiv:1708.03888), as Barlow Twins uses it."""

from typing import Any

import torch
from torch import Tensor

from samestep._torch import fused_sgd


class Lars(torch.optim.Optimizer):
    """SGD with momentum in which each tensor's step is `trust` times its own norm.

    Tensors of fewer than two dimensions get neither that scaling nor weight decay. Like PyTorch's
    fused optimisers, it takes a tensor as its learning rate and changes nothing while
    `found_inf` is 1.
    """

    found_inf: Tensor | None = None

    def __init__(
        self,
        params: Any,
        lr: float,
        momentum: float,
        weight_decay: float,
        trust: float,
        nesterov: bool = False,
    ) -> None:
        defaults = {"lr": lr, "momentum": momentum, "weight_decay": weight_decay, "trust": trust}
        super().__init__(params, defaults | {"nesterov": nesterov})
        for group in self.param_groups:
            for parameter in group["params"]:
                self.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            parameters = [p for p in group["params"] if p.grad is not None]
            if not parameters:
                continue
            if weights := [p for p in parameters if p.ndim >= 2]:
                _adapt(weights, group["weight_decay"], group["trust"])
            # What is left is plain SGD, whose fused kernel already knows how to skip a step.
            fused_sgd(
                parameters,
                [p.grad for p in parameters],
                [self.state[p]["momentum_buffer"] for p in parameters if group["momentum"]],
                weight_decay=0.0,
                momentum=group["momentum"],
                lr=group["lr"],
                dampening=0.0,
                nesterov=group["nesterov"],
                maximize=False,
                is_first_step=False,
                found_inf=self.found_inf,
            )


def _adapt(weights: list[Any], decay: float, trust: float) -> None:
    gradients = [w.grad for w in weights]
    if decay:
        torch._foreach_add_(gradients, weights, alpha=decay)
    weight_norms = torch.stack(torch._foreach_norm(weights))
    gradient_norms = torch.stack(torch._foreach_norm(gradients))
    defined = (weight_norms > 0) & (gradient_norms > 0)
    factors = torch.where(defined, trust * weight_norms / gradient_norms, 1.0)
    torch._foreach_mul_(gradients, factors.unbind())
