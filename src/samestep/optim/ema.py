"""An exponential moving average of the trained parameters."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from samestep._torch import own_rows
from samestep.sharded import copy_into


class WeightAverage:
    """The moving average of a model's `trained` parameters.

    average ← decay × average + (1 − decay) × weights, starting from the initial weights.
    Buffers are not averaged: the averaged model uses those of the trained one.
    """

    def __init__(self, model: nn.Module, decay: float, trained: list[nn.Parameter]) -> None:
        self._model, self._decay = model, decay
        self._by_weight: dict[Tensor, Tensor] = {}
        self.follow(trained)

    def follow(self, trained: list[nn.Parameter]) -> None:
        """Average these from now on. A new one starts from its present value."""
        known = self._by_weight
        self._by_weight = {p: known[p] if p in known else _in_full_precision(p) for p in trained}
        self._weights = list(map(own_rows, self._by_weight))
        self._averages = list(map(own_rows, self._by_weight.values()))

    def update(self, applied: Tensor) -> None:
        moves = torch._foreach_sub(self._weights, self._averages)
        torch._foreach_mul_(moves, applied * (1 - self._decay))
        torch._foreach_add_(self._averages, moves)

    @contextmanager
    def swapped_in(self) -> Iterator[None]:
        with torch.no_grad():
            trained = [weight.clone() for weight in self._weights]
            torch._foreach_copy_(self._weights, self._averages)
        try:
            yield
        finally:
            with torch.no_grad():
                torch._foreach_copy_(self._weights, trained)

    def state_dict(self) -> dict[str, Tensor]:
        named = self._model.named_parameters(remove_duplicate=False)
        return {name: self._by_weight[p] for name, p in named if p in self._by_weight}

    def load_state_dict(self, saved: Mapping[str, Tensor]) -> None:
        for name, average in self.state_dict().items():
            copy_into(average, saved[name])


def _in_full_precision(weight: Tensor) -> Tensor:
    """In bfloat16, the small moves of an average would round away."""
    return weight.detach().to(torch.promote_types(weight.dtype, torch.float32), copy=True)
