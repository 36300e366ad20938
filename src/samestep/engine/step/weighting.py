"""A loss with a "weight": each pass's gradient counts that many times."""

from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor

from samestep._torch import stored_values
from samestep.engine.state import State
from samestep.engine.step.parallel import Parallel
from samestep.nested import tensors_in


class Weighting:
    """`mean * weight`, but for two cases, which are dealt with where a gradient arrives.

    A mean over nothing is 0/0, and must add nothing. In fp16, a weight of many pixels would
    overflow on its way back.

    With shared statistics, each rank's loss reaches the other ranks' parameters too. So an empty
    pass loses only its NaN, already at its outputs, and fp16's factor is the same on all ranks.
    """

    def __init__(self, state: State, parallel: Parallel) -> None:
        self._state, self._parallel = state, parallel
        self._is_shared = parallel.shares_statistics and parallel.world.size > 1
        self.hooks = ExitStack()
        """To be closed after each backward pass."""

    def apply(self, mean: Tensor, weight: Tensor, output: Any, is_whole: bool) -> Tensor:
        """What to differentiate. A pass that `is_whole` is the whole batch, and counts once."""
        objective, factor, is_empty = mean, None, weight == 0
        if self._state.loss_scale is None:
            objective = mean if is_whole else mean * weight
        elif self._is_shared:
            factor = self._parallel.world.all_reduce(weight.clone())
            objective = mean * (weight / (factor + (factor == 0)))
        elif not is_whole:
            factor = weight
        if factor is not None or self._state.optimizer.on_device or is_empty:
            self._hook(self._parallel.receivers, is_empty, factor)
            self._hook(tensors_in(output) if self._is_shared else [], is_empty, None)
        return objective

    def _hook(self, tensors: list[Tensor], is_empty: Tensor, factor: Tensor | None) -> None:
        weighed = partial(self._weighed, is_empty, factor)
        for tensor in tensors:
            if tensor.requires_grad:
                self.hooks.enter_context(tensor.register_hook(weighed))

    def _weighed(self, is_empty: Tensor, factor: Tensor | None, gradient: Any) -> Any:
        if gradient is None:
            return None
        if gradient.is_sparse:
            values = stored_values(gradient := gradient.clone())
            values.copy_(self._weighed(is_empty, factor, values))
            return gradient
        is_lost = is_empty & ~gradient.isfinite() if self._is_shared else is_empty
        return torch.where(is_lost, 0, gradient if factor is None else gradient * factor)
