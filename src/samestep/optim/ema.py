"""An exponential moving average of the trained parameters."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import Tensor, nn


class WeightAverage:
    """The moving average of a model's trained parameters.

    average ← decay × average + (1 − decay) × weights, starting from the initial weights.
    Buffers are not averaged: the averaged model uses those of the trained one.
    """

    def __init__(self, model: nn.Module, decay: float) -> None:
        named = [
            (n, p) for n, p in model.named_parameters(remove_duplicate=False) if p.requires_grad
        ]
        copies = {p: p.detach().clone() for _, p in named}
        self._weights: list[Tensor] = [p.detach() for p in copies]
        self._averages = list(copies.values())
        self._by_name = {name: copies[p] for name, p in named}
        self._decay = decay

    def update(self, applied: Tensor) -> None:
        moves = torch._foreach_sub(self._weights, self._averages)
        torch._foreach_mul_(moves, applied * (1 - self._decay))
        torch._foreach_add_(self._averages, moves)

    @contextmanager
    def swapped_in(self) -> Iterator[None]:
        trained = [weight.clone() for weight in self._weights]
        torch._foreach_copy_(self._weights, self._averages)
        try:
            yield
        finally:
            torch._foreach_copy_(self._weights, trained)

    def state_dict(self) -> dict[str, Tensor]:
        return dict(self._by_name)

    def load_state_dict(self, saved: Mapping[str, Tensor]) -> None:
        for name, average in self._by_name.items():
            average.copy_(saved[name])
