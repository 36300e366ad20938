"""How the ranks share a step's passes, and sum their gradients."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from itertools import accumulate, pairwise
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from samestep._torch import BatchNorm
from samestep.cluster.batchnorm import SharedBatchNorm
from samestep.cluster.world import World
from samestep.engine.joining import BatchJoiner
from samestep.engine.state import State
from samestep.engine.step.averaging import average_gradients
from samestep.engine.step.losses import weighted_means
from samestep.engine.step.seeds import Seeds
from samestep.errors import InputError
from samestep.loading.division import BatchSplit, Span
from samestep.loading.reading import LocalBatch
from samestep.nested import map_tensors
from samestep.optim.sam import total_norm

Value = TypeVar("Value")

PassLoss = tuple[Any, dict[str, Tensor]]
"""The weight and the metrics of one pass."""


class Totals(NamedTuple):
    """The global batch's loss and weight, and this rank's metrics with what they count for."""

    loss: Tensor
    total_weight: Tensor
    metrics: dict[str, Tensor]
    weight: Tensor | float


class Parallel:
    """Data parallelism: each rank has the whole model and some rows of the batch.

    This class averages the gradients after the last backward pass. Its subclasses do so during
    that pass, add them in a fixed order, or shard the model. A gradient is computed as:

        parallel.begin(parameters, only)
        for index in parallel.passes(count, repeated):
            parallel.backward(objective, last)
        parallel.end(unfrozen)

    In a world of one, nothing is exchanged. A `trial` of one rank's rows computes as it would among
    others, and so takes as much memory.
    """

    may_overlap = True
    """False under a graph, which cannot hold an exchange during the backward pass."""

    def __init__(self, state: State, world: World, split: BatchSplit, trial: bool = False) -> None:
        self._task = task = state.task
        self.world, self.batch_size = world, split.batch_size
        self.seeds = Seeds(task.config.seed, world.rank, task.step.device)
        self.divisor = world.size
        """What the exchange divides the sum of the ranks' gradients by."""
        self.shares_statistics = task.sync_batch_norm and (world.size > 1 or trial)
        self.receivers: list[Any] = list(task.parameters())
        """The tensors in which a backward pass leaves its gradient."""
        self.only: list[Any] | None = None
        self._buffers, self._trained = state.buffers, list[nn.Parameter]()
        self._rows = [[span] for span in split.of_ranks()]
        self._agreed: object = None

    @property
    def overlaps(self) -> bool:
        """Whether gradients are exchanged during the backward pass."""
        return False

    def obstacle(self) -> str | None:
        """Why the step cannot be a CUDA graph, whatever the task's code."""
        if self.shares_statistics and any(isinstance(m, BatchNorm) for m in self._task.modules()):
            return "sync_batch_norm exchanges statistics inside the forward pass"
        return None

    # The batch

    def spans(self, batch: LocalBatch) -> list[Span]:
        """The rows of the global batch that this rank's microbatches are."""
        return list(pairwise(accumulate(batch.sizes, initial=self._rows[self.world.rank][0][0])))

    def joiner(self, batch: LocalBatch) -> BatchJoiner:
        return BatchJoiner(self.world, batch.sizes, self._rows)

    def is_one_pass(self, batch: LocalBatch) -> bool:
        """Whether a whole-batch loss may be differentiated together with the model."""
        return len(batch.sizes) == 1

    # The task's code

    def stepping(self) -> AbstractContextManager[Any]:
        """The context of a whole step."""
        return nullcontext()

    def forward_pass(self) -> AbstractContextManager[Any]:
        """The context of each call of the model."""
        self.world.tick()
        if not self.shares_statistics:
            return nullcontext()
        if self.world.size > 1:
            self.world.enter_collective()  # For the whole pass: compiled code cannot count.
        return SharedBatchNorm(alone=self.world.size == 1)

    def after_update(self) -> AbstractContextManager[Any]:
        """The context of the task's `after_step`."""
        return nullcontext()

    def call(self, work: Callable[[], Value]) -> Value:
        """For code that may use the model, and that no backward pass follows."""
        return work()

    def augmentations(self, count: int) -> Iterator[int]:
        """Counts this rank's microbatches, ready to augment each."""
        return iter(range(count))

    def passes(self, count: int, repeated: bool) -> Iterator[int]:
        """Counts this rank's passes, ready to run each. `repeated` ones draw the same each time."""
        for index in range(count):
            if repeated:
                self.seeds.enter_pass(index)
            yield index

    # The gradient

    def begin(self, trained: list[nn.Parameter], only: bool) -> None:
        """Call before a gradient's passes, with the parameters that may get one.

        With `only`, the others get none, even where the loss depends on them.
        """
        self._trained = trained
        self.only = [p for p in trained if p.requires_grad] if only else None

    def backward(self, objective: Callable[[], Tensor], last: bool) -> None:
        """Run one pass, and add the gradient of `objective()`."""
        self._differentiate(objective(), self.only)

    def backward_to(self, outputs: list[Tensor], objective: Callable[[], Tensor]) -> None:
        """For a loss that every rank computes alike, before the passes that gave `outputs`.

        It reaches the parameters that only the loss uses, too.
        """
        self._differentiate(objective(), self.only and [*self.only, *outputs])

    def _differentiate(self, value: Tensor, inputs: list[Any] | None) -> None:
        try:
            value.backward(inputs=inputs)
        except RuntimeError as error:
            if inputs is None or not recomputes_reentrantly(value):
                raise
            raise InputError(
                "Reentrant checkpointing cannot keep a gradient to one phase's parameters. "
                "Give checkpoint() use_reentrant=False."
            ) from error

    def owned(self, outputs: Any) -> Any:
        """Mark the outputs whose gradient only this rank has, so that averaging sums it."""
        if self.divisor == 1:
            return outputs
        return map_tensors(partial(_amplified, factor=self.divisor), outputs)

    def end(self, unfrozen: list[nn.Parameter]) -> None:
        """Call after the passes, with the parameters that were unfrozen during them."""
        if self.world.size > 1:
            average_gradients([*self._trained, *unfrozen], self.world)

    def totals(self, parts: list[PassLoss]) -> Totals:
        metrics, weight = weighted_means(parts), sum(part[0] for part in parts)
        sums = torch.stack([weight * metrics["loss"], weight + torch.zeros_like(metrics["loss"])])
        loss_sum, total = self.world.all_reduce(sums)
        return Totals(loss_sum / (total + (total == 0)), total, metrics, weight)

    def norm(self, gradients: list[Tensor]) -> Tensor:
        return total_norm(gradients)

    def agree_on_buffers(self) -> None:
        """Take rank 0's, or each rank would validate with other statistics than are saved."""
        if self.world.size == 1:
            return
        saved = self._buffers.save()
        if saved.layout is not self._agreed:
            self._agreed, shapes = saved.layout, self.world.all_gather(saved.layout.shapes)
            if any(own != shapes[0] for own in shapes):
                raise InputError(
                    "A buffer has another shape in each process, so they cannot share it. Register "
                    "it at its full size, or fill it in after_step, which sees the whole batch."
                )
        for flat in saved.values:
            self.world.broadcast(flat.view(torch.uint8))
        self._buffers.restore(saved)


def _amplified(tensor: Tensor, factor: int) -> Tensor:
    """The same values, with `factor` times the gradient."""
    if tensor.requires_grad:
        tensor = tensor.view_as(tensor)
        tensor.register_hook(lambda gradient: gradient * factor)
    return tensor


def nodes_behind(loss: Tensor) -> set[Any]:
    """Those of autograd's graph."""
    waiting, seen = [loss.grad_fn], set()
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [before for before, _ in node.next_functions]
    return seen


def recomputes_reentrantly(loss: Tensor) -> bool:
    """`checkpoint(use_reentrant=True)` hides its parameters until the backward pass."""
    return any(node.name() == "CheckpointFunctionBackward" for node in nodes_behind(loss))
