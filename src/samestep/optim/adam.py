"""Adam and AdamW for the CPU: PyTorch's fused kernel, without the checks before each call."""

import torch

_ONE = torch.ones(())


class HostAdam(torch.optim.Adam):
    """For a small model those checks take longer than the update. Its state must exist already."""

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            parameters = [p for p in group["params"] if p.grad is not None]
            if not parameters:
                continue
            states = [self.state[p] for p in parameters]
            counts = [state["step"] for state in states]
            torch._foreach_add_(counts, [_ONE] * len(counts))
            kernel = torch._fused_adamw_ if group["decoupled_weight_decay"] else torch._fused_adam_
            kernel(
                parameters,
                [p.grad for p in parameters],
                [state["exp_avg"] for state in states],
                [state["exp_avg_sq"] for state in states],
                [],
                counts,
                lr=group["lr"],
                beta1=group["betas"][0],
                beta2=group["betas"][1],
                weight_decay=group["weight_decay"],
                eps=group["eps"],
                amsgrad=False,
                maximize=False,
            )
