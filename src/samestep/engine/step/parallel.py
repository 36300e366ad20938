"""How the ranks share a step."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from samestep.cluster.batchnorm import SharedBatchNorm
from samestep.cluster.world import World
from samestep.engine.buffers import Buffers, Layout
from samestep.engine.step.averaging import average_gradients
from samestep.errors import InputError
from samestep.loading.order import BatchSplit
from samestep.nested import map_tensors
from samestep.optim.sam import total_norm
from samestep.processes import stderr_silenced
from samestep.task import Task


class Parallel:
    """Data parallelism: each rank has the whole model and some rows of the batch.

    Gradients are averaged over the ranks by DDP, during the backward pass. Those that DDP cannot
    take are averaged after it: sparse ones, and those of reentrant checkpointing. The first step,
    which is always a rehearsal, shows whether there are any. So are those of a phase, which has
    only some of the parameters and may differentiate twice.

    In a world of one, nothing is exchanged. A `trial` of one rank's rows computes as it would among
    others, and so takes as much memory.
    """

    def __init__(self, task: Task, world: World, split: BatchSplit, trial: bool = False) -> None:
        self.world, self.batch_size = world, split.batch_size
        self.first_row = split.of_ranks()[world.rank][0]
        self.rows_by_rank = [stop - start for start, stop in split.of_ranks()]
        self._shares_statistics = task.sync_batch_norm and (world.size > 1 or trial)
        self._ddp: DistributedDataParallel | None = None
        self._trained: list[nn.Parameter] = []
        self.only: list[Any] | None = None
        self._agreed: Layout | None = None
        self._is_first_step = world.size > 1
        self._suits_ddp = not any(getattr(m, "sparse", None) is True for m in task.modules())

    def begin(self, trained: list[nn.Parameter], only: bool) -> None:
        """Call before a gradient's passes, with the parameters that may get one.

        With `only`, the others get none, even where the loss depends on them.
        """
        self.only = (
            [parameter for parameter in trained if parameter.requires_grad] if only else None
        )
        self._suits_ddp = self._suits_ddp and not only
        if self._ddp is not None and trained is not self._trained:
            self._ddp = None  # Frees its buckets first.
            self._ddp = _wrapped(trained, self.world)
        self._trained = trained

    def end(self, unfrozen: list[nn.Parameter]) -> None:
        """Call after the passes, with the parameters that were unfrozen during them."""
        if self.world.size == 1:
            return
        average_gradients([*(() if self._ddp else self._trained), *unfrozen], self.world)
        if self._is_first_step:
            self._is_first_step = False
            is_sparse = any(p.grad is not None and p.grad.is_sparse for p in self._trained)
            if not self.world.vote(unfit=is_sparse or not self._suits_ddp).unfit:
                self._ddp = _wrapped(self._trained, self.world)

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
            value = objective()
            if self._is_first_step and _recomputes_reentrantly(value):
                self._suits_ddp = False
            try:
                value.backward(inputs=self.only)
            except RuntimeError as error:
                if self.only is None or not _recomputes_reentrantly(value):
                    raise
                raise InputError(
                    "Reentrant checkpointing cannot keep a gradient to one phase's parameters. "
                    "Give checkpoint() use_reentrant=False."
                ) from error
            return
        with nullcontext() if last else self._ddp.no_sync():
            value = self._ddp(objective)
            if last:
                self.world.enter_collective()
            value.backward()

    def owned(self, outputs: Any) -> Any:
        """Mark the outputs whose gradient only this rank has, so that averaging sums it."""
        if self.world.size == 1:
            return outputs
        return map_tensors(partial(_amplified, factor=self.world.size), outputs)

    def norm(self, gradients: list[Tensor]) -> Tensor:
        return total_norm(gradients)

    def agree_on(self, buffers: Buffers) -> None:
        """Take rank 0's, or each rank would validate with other statistics than are saved."""
        if self.world.size == 1:
            return
        saved = buffers.save()
        if saved.layout is not self._agreed:
            self._agreed, shapes = saved.layout, self.world.all_gather(saved.layout.shapes)
            if any(own != shapes[0] for own in shapes):
                raise InputError(
                    "A buffer has another shape in each process, so they cannot share it. Register "
                    "it at its full size, or fill it in after_step, which sees the whole batch."
                )
        for flat in saved.values:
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

    def __init__(self, trained: list[nn.Parameter]) -> None:
        super().__init__()
        self.weights = nn.ParameterList(trained)

    def forward(self, objective: Callable[[], Tensor]) -> Tensor:
        return objective()


def _wrapped(trained: list[nn.Parameter], world: World) -> DistributedDataParallel:
    world.enter_collective()
    before = [(p.requires_grad, p.grad) for p in trained]
    for parameter in trained:  # One that is frozen for now may train again.
        parameter.requires_grad, parameter.grad = True, None
    # Looking for unused parameters also stops DDP from rebuilding its buckets in the order of the
    # first backward pass, which would make a resumed run round differently.
    ddp = DistributedDataParallel(_Objective(trained), find_unused_parameters=True)
    # So DDP's advice to turn it off is wrong here. It is given once, from C++: get it over with.
    with stderr_silenced():
        ddp(lambda: sum(p.sum().real for p in trained)).backward()
    for parameter, held in zip(trained, before, strict=True):
        parameter.requires_grad, parameter.grad = held
    return ddp


def _recomputes_reentrantly(loss: Tensor) -> bool:
    """`checkpoint(use_reentrant=True)` hides its parameters from DDP until the backward pass."""
    waiting, seen = [loss.grad_fn], set()
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [before for before, _ in node.next_functions]
    return any(node.name() == "CheckpointFunctionBackward" for node in seen)
