"""LARS, SAM and the momentum encoder as research code has them: a Python loop over tensors."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

import samestep
from benchmarks import internals
from samestep.recipes import video


class Lars(torch.optim.Optimizer):
    def __init__(
        self, params: Any, lr: float, momentum: float, weight_decay: float, trust: float
    ) -> None:
        defaults = {"lr": lr, "momentum": momentum, "weight_decay": weight_decay, "trust": trust}
        super().__init__(params, defaults)

    @torch.no_grad()
    def step(self, closure: None = None) -> None:
        for group in self.param_groups:
            for weight in group["params"]:
                if (update := weight.grad) is None:
                    continue
                if weight.ndim >= 2:
                    update = update.add(weight, alpha=group["weight_decay"])
                    own, size = weight.norm(), update.norm()
                    update *= torch.where((own > 0) & (size > 0), group["trust"] * own / size, 1.0)
                if "velocity" not in (state := self.state[weight]):
                    state["velocity"] = torch.zeros_like(weight)
                state["velocity"].mul_(group["momentum"]).add_(update)
                weight.sub_(state["velocity"], alpha=group["lr"])


@contextmanager
def perturbed(parameters: list[Any], rho: float) -> Iterator[None]:
    with torch.no_grad():
        moved = [p for p in parameters if p.grad is not None]
        scale = rho / (torch.stack([p.grad.norm() for p in moved]).norm() + 1e-12)
        moves = [(p, p.grad * scale) for p in moved]
        for parameter, move in moves:
            parameter.add_(move)
    yield
    with torch.no_grad():
        for parameter, move in moves:
            parameter.sub_(move)


def after_step_of(task: samestep.Task) -> Callable[[Any], None]:
    if not isinstance(task, video.Pretrain):
        return task.after_step

    @torch.no_grad()
    def after_step(output: dict[str, Tensor]) -> None:
        kept = task.config.key_momentum
        for keys, queries in ((task.key_backbone, task.backbone), (task.key_heads, task.heads)):
            for key, query in zip(keys.parameters(), queries.parameters(), strict=True):
                key.copy_(key * kept + query * (1 - kept))
        task.queue.push(output["other"][:, internals.APPEARANCE])

    return after_step
