"""Lets an optimiser that treats each element alone update a sharded model."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch.optim import Optimizer

from samestep._torch import own_rows


@contextmanager
def on_own_rows(optimizer: Optimizer) -> Iterator[None]:
    """In the block, its weights, gradients and state are plain tensors of this rank's rows."""
    state, groups = optimizer.state, [group["params"] for group in optimizer.param_groups]
    views = {p: own_rows(p).detach() for group in groups for p in group if p.grad is not None}
    for parameter, view in views.items():
        view.grad = own_rows(parameter.grad)
    optimizer.state = type(state)(
        dict, {view: {k: own_rows(t) for k, t in state[p].items()} for p, view in views.items()}
    )
    for group in optimizer.param_groups:
        group["params"] = [views[p] for p in group["params"] if p in views]
    try:
        yield
    finally:
        optimizer.state = state
        for group, parameters in zip(optimizer.param_groups, groups, strict=True):
            group["params"] = parameters
