"""BatchNorm with the statistics of all processes, on any device."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode


class SharedBatchNorm(TorchFunctionMode):
    """A context in which `F.batch_norm` in training mode takes the statistics of all ranks.

    Swapping modules for `SyncBatchNorm` would fail on the CPU, and lose what subclasses add.
    `alone` does the same arithmetic without the exchange.
    """

    def __init__(self, alone: bool) -> None:
        super().__init__()
        self._alone = alone

    def __torch_function__(
        self, func: Callable, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is F.batch_norm:
            return _batch_norm(self._alone, *args, **(kwargs or {}))
        return func(*args, **(kwargs or {}))


class _Sum(torch.autograd.Function):
    """A differentiable sum over all ranks."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor) -> Tensor:
        # Compiled by PyTorch 2.11, an output that was changed in place gets a gradient of zero.
        return _summed(tensor).clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:  # type: ignore[override]
        # What is not finite shows in this rank's own gradient, which may be of an empty mean.
        gradient = gradient.nan_to_num(0, 0, 0)
        # A gradient penalty differentiates this again.
        return _Sum.apply(gradient) if torch.is_grad_enabled() else _summed(gradient)


def _summed(tensor: Tensor) -> Tensor:
    dist.all_reduce(total := tensor.clone(memory_format=torch.contiguous_format))
    return total


def _batch_norm(
    alone: bool,
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """Takes `F.batch_norm`'s arguments, which the compiler passes as its caller wrote them."""
    x = input  # (samples, channels, ...)
    if not training:
        return F.batch_norm(x, running_mean, running_var, weight, bias, False, momentum, eps)
    values = x.to(torch.promote_types(x.dtype, torch.float32))
    local = torch.var_mean(values, [0, *range(2, x.ndim)], correction=0)
    # In float64, where the mean of squares minus the squared mean loses nothing that matters.
    var, mean = (statistic.double() for statistic in local)
    moments = torch.stack([torch.ones_like(mean), mean, var + mean**2]) * (x.numel() // x.shape[1])
    count, total, squares = moments if alone else _Sum.apply(moments)
    mean = total / count
    var = (squares / count - mean**2).clamp_min(0)
    if running_mean is not None and running_var is not None:
        with torch.no_grad():
            running_mean.lerp_(mean.to(running_mean.dtype), momentum)
            running_var.lerp_((var * count / (count - 1)).to(running_var.dtype), momentum)

    def per_channel(vector: Tensor) -> Tensor:
        return vector.to(values.dtype).view(-1, *[1] * (x.ndim - 2))

    scale = (var + eps).rsqrt() if weight is None else (var + eps).rsqrt() * weight
    normalised = (values - per_channel(mean)) * per_channel(scale)
    return (normalised if bias is None else normalised + per_channel(bias)).to(x.dtype)
