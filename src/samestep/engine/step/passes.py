"""`optimizer.passes`: a step whose bits do not depend on the number of ranks."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import reduce

import torch
from torch import Tensor, nn

from samestep._torch import as_if_alone
from samestep.cluster.world import World
from samestep.derivation import Stream
from samestep.engine.state import State
from samestep.engine.step.ordered_sum import OrderedSum, ordered_sum
from samestep.engine.step.parallel import Parallel, PassLoss, Totals
from samestep.engine.step.seeds import Seeds
from samestep.errors import InputError
from samestep.loading.division import BatchSplit, Span
from samestep.loading.reading import LocalBatch


class FixedPasses(Parallel):
    """The batch is always cut into the same passes, and pass i runs on rank i mod N.

    Each is seeded by its number and starts from the same buffers, and those of pass 0 are kept.
    Gradients, weights and metrics are added in the order of the passes. The task's code sees no
    process group, so it cannot compute otherwise among other ranks.
    """

    def __init__(self, state: State, world: World, split: BatchSplit) -> None:
        super().__init__(state, world, split)
        self.seeds = Seeds(state.task.config.seed, 0, state.task.step.device)
        self.divisor, self.shares_statistics = 1, False
        self._rows = [split.of_microbatches(rank) for rank in range(world.size)]
        self._count = sum(map(len, self._rows))
        self._sum: OrderedSum | None = None

    def spans(self, batch: LocalBatch) -> list[Span]:
        return super().spans(batch) if self.world.size == 1 else self._rows[self.world.rank]

    def is_one_pass(self, batch: LocalBatch) -> bool:
        return self._count == 1

    @contextmanager
    def stepping(self) -> Iterator[None]:
        try:
            with as_if_alone():
                yield
        except ValueError as error:
            if "process group has not been initialized" not in str(error):
                raise
            raise InputError(
                "With optimizer.passes, the task cannot exchange with other processes in a step. "
                "Ask torch.distributed.is_initialized() each time, which is then false, or let "
                'whole_batch_loss or the loss\'s "weight" do the exchange.'
            ) from error

    def augmentations(self, count: int) -> Iterator[int]:
        return self._each(count, f"{Stream.AUGMENT} {Stream.PASS}")

    def passes(self, count: int, repeated: bool) -> Iterator[int]:
        return self._each(count, Stream.PASS)

    def _each(self, count: int, label: str) -> Iterator[int]:
        buffers, world = self._buffers, self.world
        start = buffers.save() if count > 1 else None
        self.seeds.enter(f"{label} {world.rank}")
        yield 0
        if start is not None:
            kept = buffers.save()
            for index in range(1, count):
                buffers.restore(start)
                self.seeds.enter(f"{label} {world.rank + index * world.size}")
                yield index
            buffers.restore(kept)
        self.agree_on_buffers()

    def begin(self, trained: list[nn.Parameter], only: bool) -> None:
        super().begin(trained, only)
        self._sum = None

    def backward_to(self, outputs: list[Tensor], objective: Callable[[], Tensor]) -> None:
        """The gradient of the loss's own parameters counts once, as a part of pass 0."""
        super().backward_to(outputs, objective)
        for parameter in () if self.world.is_main else self.receivers:
            if parameter.grad is not None:
                parameter.grad.fill_(-0.0)  # Changes no bit of what is added to it.

    def backward(self, objective: Callable[[], Tensor], last: bool) -> None:
        super().backward(objective, last)
        if self._sum is None:  # Only now, since a forward pass may unfreeze some.
            trained = self.only or [p for p in self.receivers if p.requires_grad]
            self._sum = ordered_sum(trained, self.world, self._count)
        self._sum.add_pass()

    def end(self, unfrozen: list[nn.Parameter]) -> None:
        assert self._sum is not None
        self._sum.finish()
        self._sum = None
        self.seeds.enter(Stream.UPDATE)

    def totals(self, parts: list[PassLoss]) -> Totals:
        """Every rank gets the global batch's metrics."""
        world, zero = self.world, torch.zeros_like(parts[0][1]["loss"])
        own = list(dict.fromkeys(name for _, metrics in parts for name in metrics))
        names = list(dict.fromkeys(name for each in world.all_gather(own) for name in each))
        rows = []
        for weight, metrics in parts:
            weight = zero + weight
            rows += [metrics.get(name, zero) for name in names]
            rows += [weight if name in metrics else zero for name in names]
        table = torch.stack(rows).view(len(parts), 2, len(names))
        if world.size > 1:  # Adding the other ranks' zeros changes nothing.
            whole = table.new_zeros(self._count, 2, len(names))
            whole[world.rank :: world.size] = table
            table = world.all_reduce(whole)
        values, weights = table.unbind(1)
        sums, total = reduce(torch.add, torch.stack([values * weights, weights], 1))
        means = dict(zip(names, sums / (total + (total == 0)), strict=True))
        return Totals(means["loss"], total[names.index("loss")], means, 1.0)
