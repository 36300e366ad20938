"""Adam and AdamW for the CPU: PyTorch's fused kernel, without the checks before each call."""

from typing import Any

import torch
from torch import Tensor

from samestep._torch import fused_adam, fused_adamw

_ONE = torch.ones(())


class HostAdam(torch.optim.Adam):
    """Fused Adam without the checks, which for a small model take longer than the update.

    Its state must exist already, and `step` must be called under `torch.no_grad`.
    """

    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            parameters = [p for p in group["params"] if p.grad is not None]
            if not parameters:
                continue
            states = [self.state[p] for p in parameters]
            counts = [state["step"] for state in states]
            torch._foreach_add_(counts, [_ONE] * len(counts))
            operands = map(_operands, parameters, states)
            weights, gradients, means, squares = zip(*operands, strict=True)
            kernel = fused_adamw if group["decoupled_weight_decay"] else fused_adam
            kernel(
                weights,
                gradients,
                means,
                squares,
                [],
                counts,
                lr=group["lr"],
                beta1=group["betas"][0],
                beta2=group["betas"][1],
                weight_decay=group["weight_decay"],
                eps=group["eps"],
                amsgrad=False,
                maximize=group["maximize"],
            )


def _operands(parameter: Any, state: dict[str, Tensor]) -> list[Tensor]:
    """Channels-last tensors have their axes in memory's order, or the kernel would copy them."""
    tensors = [parameter, parameter.grad, state["exp_avg"], state["exp_avg_sq"]]
    return tensors if parameter.is_contiguous() else [each.movedim(1, -1) for each in tensors]
