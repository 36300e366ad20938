"""Reads what a task's `loss` returns."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from samestep.errors import InputError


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
    metrics = {name: _scalar(name, item, value.device) for name, item in named.items()}
    weight = metrics.pop("weight", None)
    if weight is not None:  # A mean over nothing is 0/0, but it adds nothing to the whole.
        metrics = {name: torch.where(weight == 0, 0.0, item) for name, item in metrics.items()}
    return Loss(value.reshape(()) if value.ndim else value, weight, metrics)


def _scalar(name: str, value: Any, device: torch.device) -> Tensor:
    if not isinstance(value, Tensor):
        return torch.full((), float(value), device=device)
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
