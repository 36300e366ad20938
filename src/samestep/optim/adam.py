"""Adam and AdamW for the CPU: PyTorch's fused kernel, without the checks before each call."""

import torch
from torch import Tensor

from samestep._torch import fused_adam, fused_adamw

_ONE = torch.ones(())


class HostAdam(torch.optim.Adam):
    """Fused Adam without the checks, which for a small model take longer than the update.

    Its state must exist already.
    """

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            parameters = [p for p in group["params"] if p.grad is not None]
            if not parameters:
                continue
            counts = [self.state[p]["step"] for p in parameters]
            torch._foreach_add_(counts, [_ONE] * len(counts))
            kernel = fused_adamw if group["decoupled_weight_decay"] else fused_adam
            kernel(
                [_as_stored(p, p) for p in parameters],
                [_as_stored(p.grad, p) for p in parameters],
                [_as_stored(self.state[p]["exp_avg"], p) for p in parameters],
                [_as_stored(self.state[p]["exp_avg_sq"], p) for p in parameters],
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


def _as_stored(tensor: Tensor, parameter: Tensor) -> Tensor:
    """A channels-last tensor with its axes in memory's order, or the kernel would copy it."""
    return tensor if parameter.is_contiguous() else tensor.movedim(1, -1)
