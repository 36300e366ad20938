"""Loss scaling, which keeps small fp16 gradients from rounding to zero."""

from collections.abc import Mapping

import torch
from torch import Tensor

_FIRST, _LARGEST = 2.0**16, 2.0**24
_GROWTH_INTERVAL = 2000


class LossScale:
    """The factor on an fp16 loss. It halves on an overflow, and doubles after many good steps.

    Unlike `GradScaler`, it tells that search apart from a step that is bad at any scale.
    """

    def __init__(self, device: torch.device) -> None:
        self.value = torch.full((), _FIRST, device=device)
        self._good_steps = torch.zeros((), dtype=torch.int64, device=device)

    def update(self, loss_finite: Tensor, applied: Tensor) -> Tensor:
        """Returns whether the step was dropped only because the scale was too high."""
        overflowed = loss_finite & ~applied & (self.value > 1)
        good_steps = torch.where(overflowed, 0, self._good_steps + applied)
        grows = good_steps >= _GROWTH_INTERVAL
        factor = torch.where(overflowed, 0.5, torch.where(grows, 2.0, 1.0))
        self.value.mul_(factor).clamp_(max=_LARGEST)
        self._good_steps.copy_(torch.where(grows, 0, good_steps))
        return overflowed

    def state_dict(self) -> dict[str, Tensor]:
        return {"value": self.value, "good_steps": self._good_steps}

    def load_state_dict(self, saved: Mapping[str, Tensor]) -> None:
        for name, tensor in self.state_dict().items():
            tensor.copy_(saved[name])
