"""The default on several ranks: DDP, which averages gradients during the backward pass."""

from collections.abc import Callable
from contextlib import nullcontext

from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from samestep.cluster.world import World
from samestep.engine.state import State
from samestep.engine.step.averaging import average_gradients
from samestep.engine.step.parallel import Parallel, recomputes_reentrantly
from samestep.loading.division import BatchSplit
from samestep.processes import stderr_silenced


class Overlapped(Parallel):
    """Uses DDP wherever it can take the gradients.

    It cannot take sparse ones, those of reentrant checkpointing, or those of a phase, which has
    only some of the parameters and may differentiate twice. The first step, which is always a
    rehearsal, shows whether there are any.
    """

    def __init__(self, state: State, world: World, split: BatchSplit) -> None:
        super().__init__(state, world, split)
        self._ddp: DistributedDataParallel | None = None
        self._is_first_step = True
        self._suits_ddp = not any(getattr(m, "sparse", None) is True for m in state.task.modules())

    @property
    def overlaps(self) -> bool:
        return self.may_overlap and self._suits_ddp and not self._is_first_step

    def begin(self, trained: list[nn.Parameter], only: bool) -> None:
        self._suits_ddp = self._suits_ddp and not only
        if not self.overlaps or trained is not self._trained:
            self._ddp = None  # Frees its buckets first.
        if self.overlaps and self._ddp is None:
            self._ddp = _wrapped(trained, self.world)
        super().begin(trained, only)

    def backward(self, objective: Callable[[], Tensor], last: bool) -> None:
        if self._ddp is None:
            value = objective()
            if self._is_first_step and recomputes_reentrantly(value):
                self._suits_ddp = False
            self._differentiate(value, self.only)
            return
        with nullcontext() if last else self._ddp.no_sync():
            value = self._ddp(objective)
            if last:
                self.world.enter_collective()
            value.backward()

    def end(self, unfrozen: list[nn.Parameter]) -> None:
        average_gradients([*(() if self._ddp else self._trained), *unfrozen], self.world)
        if self._is_first_step:
            self._is_first_step = False
            is_sparse = any(p.grad is not None and p.grad.is_sparse for p in self._trained)
            self._suits_ddp = not self.world.vote(unfit=is_sparse or not self._suits_ddp).unfit
            if self.overlaps:  # Now, so that the rehearsal finds out whether its buckets fit.
                self._ddp = _wrapped(self._trained, self.world)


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
