"""The gradient of the global batch's loss, however the batch is divided."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from samestep._torch import tree_map_only
from samestep.engine.batches import BatchJoiner, detached, tensors_in
from samestep.engine.runtime import Runtime
from samestep.engine.state import State
from samestep.engine.step.losses import Loss, read_loss, weighted_means
from samestep.engine.step.parallel import Parallel
from samestep.engine.step.seeds import Seeds
from samestep.errors import InputError
from samestep.loading.reading import LocalBatch
from samestep.task import overrides


class BatchLoss(NamedTuple):
    """The global batch's loss, with this rank's metrics, their weight and its detached outputs."""

    value: Tensor
    weight: Tensor | float
    metrics: dict[str, Tensor]
    outputs: list[Any]


class Gradients:
    """The forward and backward passes of a step, which leave the gradient in the parameters."""

    def __init__(self, state: State, runtime: Runtime, parallel: Parallel, seeds: Seeds) -> None:
        task = state.task
        self.parallel = parallel
        self.forward: Callable[[Any], Any] = task
        self.loss: Callable[[Any, Any], Any] = task.loss
        self._state, self._autocast, self._seeds = state, runtime.autocast, seeds
        self._world, self._parameters = parallel.world, list(task.parameters())
        self._couples_samples = task.whole_batch_loss
        self._keeps_outputs = overrides(task, "after_step")
        self._uses_sam = task.config.optimizer.sam_rho > 0

    def wrap_model(self, wrapper: Callable[[Any], Any]) -> None:
        """Call the task through `wrapper`, such as `torch.compile`, in place of any earlier one."""
        task = self._state.task
        self.forward = wrapper(task)
        # A whole-batch loss gathers its batch as it reads it.
        self.loss = task.loss if self._couples_samples else wrapper(task.loss)

    def clear(self) -> None:
        for parameter in self._parameters:
            parameter.grad = None

    def compute(self, batch: LocalBatch) -> BatchLoss:
        self.clear()
        divisor = None
        if not self._couples_samples:
            loss, divisor = self._mean_over_microbatches(batch)
        elif len(batch.sizes) == 1:
            loss = self._whole_batch(batch)
        else:
            loss = self._whole_batch_in_two_stages(batch)
        if (scale := self._state.loss_scale) is not None:
            divisor = scale.value * (1.0 if divisor is None else divisor)
        if divisor is not None:
            torch._foreach_div_(self._state.optimizer.gradients(), divisor)
        return loss

    def joiner(self, batch: LocalBatch) -> BatchJoiner:
        return BatchJoiner(self._world, batch.sizes, self.parallel.rows_by_rank)

    def _mean_over_microbatches(self, batch: LocalBatch) -> tuple[BatchLoss, Tensor | None]:
        """Also returns what to divide the gradient by: a weight is known only at the end."""
        parts: list[tuple[Any, dict[str, Tensor]]] = []
        outputs: list[Any] = []
        ranks = self._world.size  # They average their gradients, where we need the sum.
        is_whole = ranks == 1 and len(batch.sizes) == 1

        def objective(index: int) -> Tensor:
            output = self._forward(batch, index, repeated=self._uses_sam)
            loss, size = self._loss(output, batch.microbatches[index]), batch.sizes[index]
            if self._keeps_outputs:
                outputs.append(detached(output))
            if loss.weight is None:
                parts.append((float(size), loss.metrics))
                share = size * ranks / self.parallel.batch_size
                return self._scaled(loss.value if share == 1 else loss.value * share)
            parts.append((loss.weight, loss.metrics))
            self._silence_if_weightless(output, loss.weight)
            return self._scaled(loss.value if is_whole else loss.value * loss.weight)

        self._accumulate(objective, batch)
        if is_whole:
            return BatchLoss(parts[0][1]["loss"], *parts[0], outputs), None
        metrics, weight = weighted_means(parts), sum(part[0] for part in parts)
        sums = torch.stack([weight * metrics["loss"], weight + torch.zeros_like(metrics["loss"])])
        loss_sum, total = self._world.all_reduce(sums)
        total = total + (total == 0)
        divisor = total / ranks if isinstance(weight, Tensor) else None
        return BatchLoss(loss_sum / total, weight, metrics, outputs), divisor

    def _silence_if_weightless(self, output: Any, weight: Tensor) -> None:
        """A microbatch whose mean is 0/0 must not spoil the gradient of the others."""
        if self._state.optimizer.on_device or weight == 0:
            for tensor in tensors_in(output):
                if tensor.grad_fn is not None:
                    tensor.register_hook(partial(_zero_where, weight == 0))

    def _whole_batch(self, batch: LocalBatch) -> BatchLoss:
        """Every rank computes the whole loss, and carries back the gradient of its own rows."""
        results: list[BatchLoss] = []

        def objective(index: int) -> Tensor:
            output = self._forward(batch, index, repeated=self._uses_sam)
            loss = self._whole_loss([output], batch)
            results.append(BatchLoss(loss.metrics["loss"], 1.0, loss.metrics, [detached(output)]))
            return self._scaled(loss.value)

        self._accumulate(objective, batch)
        return results[0]

    def _whole_batch_in_two_stages(self, batch: LocalBatch) -> BatchLoss:
        """Find the loss's gradient at the outputs, then carry it back a microbatch at a time."""
        before = self._state.buffers.save()
        with torch.no_grad():
            outputs = [self._forward(batch, i, repeated=True) for i in range(len(batch.sizes))]
        self._state.buffers.restore(before)  # The second stage updates them.
        leaves = tree_map_only(
            Tensor, lambda t: t.detach().requires_grad_(t.is_floating_point()), outputs
        )
        loss = self._whole_loss(leaves, batch)
        self._scaled(loss.value).backward()  # Reaches the parameters that only `loss` uses, too.

        def objective(index: int) -> Any:
            output = self._forward(batch, index, repeated=True)
            pairs = zip(tensors_in(output), tensors_in(leaves[index]), strict=True)
            return sum((new * old.grad).sum() for new, old in pairs if old.grad is not None)

        self._accumulate(objective, batch)
        return BatchLoss(loss.metrics["loss"], 1.0, loss.metrics, outputs)

    def _whole_loss(self, outputs: list[Any], batch: LocalBatch) -> Loss:
        outputs = self.parallel.owned(outputs)
        if self._world.size > 1 or len(outputs) > 1:
            self._seeds.enter_shared()
        joiner = self.joiner(batch)
        return self._loss(joiner.outputs(outputs, strict=True), joiner.batch(batch.microbatches))

    def _accumulate(self, objective: Callable[[int], Tensor], batch: LocalBatch) -> None:
        for index in range(count := len(batch.sizes)):
            self.parallel.backward(partial(objective, index), last=index == count - 1)

    def _forward(self, batch: LocalBatch, index: int, repeated: bool) -> Any:
        if repeated:
            self._seeds.enter_pass(index)
        with self._autocast(), self.parallel.forward_pass():
            return self.forward(batch.microbatches[index])

    def _loss(self, output: Any, microbatch: Any) -> Loss:
        with self._autocast():
            return read_loss(self.loss(output, microbatch))

    def _scaled(self, loss: Tensor) -> Tensor:
        if not loss.requires_grad:
            raise InputError(
                "The loss does not depend on any trained parameter. Look for a detach(), an item() "
                "or a no_grad() between the model and the loss."
            )
        return loss if self._state.loss_scale is None else loss * self._state.loss_scale.value


def _zero_where(condition: Tensor, gradient: Tensor | None) -> Tensor | None:
    return None if gradient is None else torch.where(condition, 0.0, gradient)
