"""How the ranks share a step."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from samestep._torch import tree_map_only
from samestep.cluster.batchnorm import SharedBatchNorm
from samestep.cluster.world import World
from samestep.engine.state import Buffers
from samestep.loading.order import BatchSplit
from samestep.optim.sam import total_norm
from samestep.processes import stderr_silenced
from samestep.task import Task


class Parallel:
    """Data parallelism: each rank has the whole model and some rows of the batch.

    Gradients are averaged over the ranks by DDP. In a world of one, nothing is exchanged.
    A `trial` of one rank's rows computes as it would among others, and so takes as much memory.
    """

    def __init__(self, task: Task, world: World, split: BatchSplit, trial: bool = False) -> None:
        self.world, self.batch_size = world, split.batch_size
        self.first_row = split.of_ranks()[world.rank][0]
        self.rows_by_rank = [stop - start for start, stop in split.of_ranks()]
        self._shares_statistics = task.sync_batch_norm and (world.size > 1 or trial)
        self._ddp = _wrapped(task, world) if world.size > 1 else None

    def forward_pass(self) -> AbstractContextManager[Any]:
        """The context of each call of the model."""
        self.world.tick()
        if not self._shares_statistics:
            return nullcontext()
        if self.world.size > 1:
            self.world.enter_collective()  # For the whole pass: compiled code cannot count.
        return SharedBatchNorm(alone=self.world.size == 1)

    def backward(self, objective: Callable[[], Tensor], last: bool) -> None:
        """Add `objective()`'s gradient. The `last` pass also averages the sum over the ranks."""
        if self._ddp is None:
            objective().backward()
            return
        with nullcontext() if last else self._ddp.no_sync():
            value = self._ddp(objective)
            if last:
                self.world.enter_collective()
            value.backward()

    def owned(self, outputs: Any) -> Any:
        """Mark the outputs whose gradient only this rank has, so that averaging sums it."""
        if self._ddp is None:
            return outputs
        return tree_map_only(Tensor, partial(_amplified, factor=self.world.size), outputs)

    def norm(self, gradients: list[Tensor]) -> Tensor:
        return total_norm(gradients)

    def agree_on(self, buffers: Buffers) -> None:
        """Take rank 0's, or each rank would validate with other statistics than are saved."""
        if self._ddp is not None:
            saved = buffers.save()
            for flat in saved:
                self.world.broadcast(flat.view(torch.uint8))
            buffers.restore(saved)


def _amplified(tensor: Tensor, factor: int) -> Tensor:
    """The same values, with `factor` times the gradient."""
    if tensor.requires_grad:
        tensor = tensor.view_as(tensor)
        tensor.register_hook(lambda gradient: gradient * factor)
    return tensor


class _Objective(nn.Module):
    """A module for DDP whose forward pass includes the loss, which may have parameters too."""

    def __init__(self, task: nn.Module) -> None:
        super().__init__()
        self.weights = nn.ParameterList(task.parameters())

    def forward(self, objective: Callable[[], Tensor]) -> Tensor:
        return objective()


def _wrapped(task: nn.Module, world: World) -> DistributedDataParallel:
    world.enter_collective()
    # Looking for unused parameters also stops DDP from rebuilding its buckets in the order of the
    # first backward pass, which would make a resumed run round differently.
    ddp = DistributedDataParallel(_Objective(task), find_unused_parameters=True)
    # So DDP's advice to turn it off is wrong here. It is given once, from C++: get it over with.
    with stderr_silenced():
        ddp(lambda: sum(p.sum() for p in task.parameters() if p.requires_grad)).backward()
    return ddp
