"""Lets each rank call a sharded model as often as it likes, as an evaluation does.

Under FSDP2 every call of a unit is a collective, so all ranks would have to make the same calls.
Here they say before each call which unit they need, and all gather those. A rank that has finished,
or that has nothing to do, goes on lending its rows until the last one has finished.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from samestep._torch import own_rows
from samestep.cluster.world import World
from samestep.engine.sharding.model import ShardedModel, explaining_shards
from samestep.engine.sharding.units import Slot, Unit
from samestep.sharded import rows_each


class Lender:
    """The other ranks' side of a model's calls outside the training step."""

    def __init__(self, model: ShardedModel, world: World) -> None:
        self._units, self._world = model.units, world
        self.has_failed = False
        """Some rank has raised in `lending`, and so all have."""

    @contextmanager
    def lending(self) -> Iterator[None]:
        """Every rank must enter it, and may use no other collective inside."""
        *called, root = self._units
        with ExitStack() as stack:
            for number, unit in enumerate(called):
                borrow, give_back = partial(self._borrow, number), partial(_put, unit.slots)
                stack.enter_context(unit.outside_training())
                stack.enter_context(unit.module.register_forward_pre_hook(borrow, prepend=True))
                stack.enter_context(unit.module.register_forward_hook(give_back, always_call=True))
            stack.callback(_put, root.slots)
            _put(self._gathered(root))
            try:
                with explaining_shards():
                    yield
            except Exception:
                self._lend_to_the_end(failed=True)
                raise
            self._lend_to_the_end(failed=False)
        if self.has_failed:
            raise dist.DistError("Another process has failed while it evaluated.")

    def _borrow(self, number: int, *_call: Any) -> None:
        _put(self._round(number)[0])

    def _lend_to_the_end(self, failed: bool) -> None:
        while self._round(None)[1]:
            pass
        self.has_failed = self._world.vote(failed=failed).failed

    def _round(self, own: int | None) -> tuple[dict[Slot, nn.Parameter], bool]:
        """Returns the weights of the unit `own`, and whether any rank needed one."""
        weights: dict[Slot, nn.Parameter] = {}
        wanted = {n for n in self._world.all_gather(own) if n is not None}
        for number in sorted(wanted):
            gathered = self._gathered(self._units[number])
            weights = gathered if number == own else weights
        return weights, bool(wanted)

    def _gathered(self, unit: Unit) -> dict[Slot, nn.Parameter]:
        distinct = dict.fromkeys(unit.slots.values())
        weights = {p: nn.Parameter(whole(p, self._world), p.requires_grad) for p in distinct}
        return {slot: weights[parameter] for slot, parameter in unit.slots.items()}


def _put(weights: dict[Slot, nn.Parameter], *_call: Any) -> None:
    for (module, name), parameter in weights.items():
        setattr(module, name, parameter)  # A recurrent layer keeps a list of them too.


@torch.no_grad()
def whole(sharded: Tensor, world: World) -> Tensor:
    """All rows, on every rank."""
    own = own_rows(sharded)
    parts = own.new_empty(world.size, rows_each(sharded), *own.shape[1:])
    padded = torch.zeros_like(parts[0])
    padded[: len(own)] = own
    world.all_gather_into(parts, padded)
    return parts.flatten(0, 1)[: len(sharded)]
