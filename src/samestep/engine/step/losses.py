"""Calls a task's `loss` outside training, and reads what it returns."""

import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from samestep.errors import InputError

Value = TypeVar("Value")


class NoGradUnlessNeeded:
    """`no_grad`, until the task turns out to take gradients itself, as a PINN or a penalty does."""

    def __init__(self) -> None:
        self._is_needed = False

    def __call__(self, work: Callable[[], Value]) -> Value:
        """`work` may be done twice."""
        if not self._is_needed:
            try:
                with torch.no_grad():
                    return work()
            except RuntimeError as error:
                if not self.is_to_blame(error):
                    raise
            self._is_needed = True
        with torch.enable_grad():
            return work()

    def is_to_blame(self, error: Exception) -> bool:
        lacks = isinstance(error, RuntimeError) and re.search("requires?[ _]grad", str(error))
        return bool(lacks) and not self._is_needed


class Loss(NamedTuple):
    """The result of one call of a task's `loss`."""

    value: Tensor
    weight: Tensor | None
    """The denominator of the mean, where that is not the number of samples."""
    metrics: dict[str, Tensor]
    """Detached float32 scalars, "loss" among them. Zero where the weight is."""


def read_loss(returned: Any) -> Loss:
    named = dict(returned) if isinstance(returned, Mapping) else {"loss": returned}
    value = named.get("loss")
    if not isinstance(value, Tensor):
        found = f"the keys {list(named)}" if "loss" not in named else f"a {type(value).__name__}"
        raise InputError(
            f'loss() returned {found}. Return a scalar tensor, or a dict with one under "loss".'
        )
    metrics = {k: _scalar(k, item, value.device) for k, item in named.items() if item is not None}
    weight = metrics.pop("weight", None)
    if weight is not None:  # A mean over nothing is 0/0, but it adds nothing to the whole.
        metrics = {name: torch.where(weight == 0, 0.0, item) for name, item in metrics.items()}
    return Loss(value.reshape(()) if value.ndim else value, weight, metrics)


def _scalar(name: str, value: Any, device: torch.device) -> Tensor:
    if not isinstance(value, Tensor):
        try:
            return torch.full((), float(value), device=device)
        except (TypeError, ValueError):
            raise InputError(
                f"loss() returned a {type(value).__name__} as {name!r}. Beside the loss, return "
                "only single numbers to log."
            ) from None
    if value.numel() != 1:
        raise InputError(
            f"loss() returned {name!r} with shape {tuple(value.shape)}. Return its mean over the "
            "batch, a scalar."
        )
    scalar = value.detach().float().to(device)
    return scalar.reshape(()) if scalar.ndim else scalar


def weighted_means(parts: Iterable[tuple[Any, Mapping[str, Any]]]) -> dict[str, Any]:
    """Each metric's mean over the (weight, metrics) that have it. For tensors or floats."""
    sums: dict[str, Any] = {}
    weights: dict[str, Any] = {}
    for weight, metrics in parts:
        for name, value in metrics.items():
            sums[name] = sums.get(name, 0.0) + weight * value
            weights[name] = weights.get(name, 0.0) + weight
    return {name: sums[name] / (weights[name] + (weights[name] == 0)) for name in sums}
