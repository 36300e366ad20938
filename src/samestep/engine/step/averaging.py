"""Averages gradients over the ranks after the backward pass, whatever their kind."""

from functools import reduce

import torch
from torch import Tensor, nn

from samestep.cluster.world import World
from samestep.engine.buffers import TensorGroups


def average_gradients(parameters: list[nn.Parameter], world: World) -> None:
    """A parameter that no rank has used keeps no gradient."""
    if not parameters:
        return
    own = [None if p.grad is None else p.grad.is_sparse for p in parameters]
    dense: list[Tensor] = []
    for parameter, *is_sparse in zip(parameters, *world.all_gather(own), strict=True):
        gradient = parameter.grad
        if False in is_sparse:
            gradient = torch.zeros_like(parameter) if gradient is None else gradient.to_dense()
            dense.append(gradient)
        elif True in is_sparse:
            parts = world.all_gather(None if gradient is None else gradient.cpu())
            total = reduce(torch.add, (part for part in parts if part is not None))
            gradient = total.to(parameter.device) / world.size
        parameter.grad = gradient
    groups = TensorGroups(dense)
    groups.restore([world.all_reduce(flat).div_(world.size) for flat in groups.save()])
