"""The gradient of the global batch's loss, however the batch is divided."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from samestep._torch import stored_values
from samestep.engine.joining import BatchJoiner
from samestep.engine.runtime import Runtime
from samestep.engine.state import State
from samestep.engine.step.losses import Loss, NoGradUnlessNeeded, read_loss, weighted_means
from samestep.engine.step.parallel import Parallel
from samestep.engine.step.phases import unknown_phase
from samestep.engine.step.seeds import Seeds
from samestep.errors import InputError
from samestep.loading.reading import LocalBatch
from samestep.nested import copied, detached, map_tensors, tensors_in
from samestep.optim.groups import Phase
from samestep.task import overrides


class BatchLoss(NamedTuple):
    """The global batch's loss, with this rank's metrics, their weight and its detached outputs."""

    value: Tensor
    weight: Tensor | float
    metrics: dict[str, Tensor]
    outputs: list[Any]
    total_weight: Tensor | None = None
    """Over all ranks, if the task's loss has a "weight"."""


class Gradients:
    """The forward and backward passes of a step, which leave the gradient in the parameters."""

    def __init__(self, state: State, runtime: Runtime, parallel: Parallel, seeds: Seeds) -> None:
        task = state.task
        self.parallel = parallel
        self.forward: Callable[..., Any] = task
        self.loss: Callable[..., Any] = task.loss
        self._state, self._autocast, self._seeds = state, runtime.autocast, seeds
        self._world, self._parameters = parallel.world, list(task.parameters())
        self._couples_samples = task.whole_batch_loss
        self._keeps_outputs = overrides(task, "after_step")
        self._uses_sam = task.config.optimizer.sam_rho > 0
        self._without_gradients = NoGradUnlessNeeded()
        self._phase = Phase()
        self._hooks = ExitStack()
        """On the parameters, for one backward pass."""

    def wrap_model(self, wrapper: Callable[[Any], Any]) -> None:
        """Call the task through `wrapper`, such as `torch.compile`, in place of any earlier one."""
        task = self._state.task
        self.forward = wrapper(task)
        # A whole-batch loss gathers its batch as it reads it.
        self.loss = task.loss if self._couples_samples else wrapper(task.loss)

    def clear(self) -> None:
        for parameter in self._parameters:
            parameter.grad = None

    def compute(self, batch: LocalBatch, phase: Phase) -> BatchLoss:
        state, self._phase, divisor = self._state, phase, None
        state.add_unfrozen()
        own = state.optimizer.parameters_of(phase) if phase.name else self._parameters
        for parameter in own:
            parameter.grad = None
        self.parallel.begin(
            own if phase.name else state.optimizer.freezing.trained, bool(phase.name)
        )
        if not self._couples_samples:
            loss, divisor = self._mean_over_microbatches(batch)
        elif len(batch.sizes) == 1:
            loss = self._whole_batch(batch)
        else:
            loss = self._whole_batch_in_two_stages(batch)
        self.parallel.end(unfrozen=state.add_unfrozen())
        if phase.name and all(parameter.grad is None for parameter in own):
            raise unknown_phase(phase, "its loss depends on none of its parameters")
        if (scale := state.loss_scale) is not None:
            divisor = scale.value * (1.0 if divisor is None else divisor)
        if divisor is not None:
            torch._foreach_div_(state.optimizer.gradients(phase), divisor)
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
            return self._scaled(self._weighted(loss.value, loss.weight, is_whole))

        self._accumulate(objective, batch)
        if is_whole:
            weight, metrics = parts[0]
            total = weight if isinstance(weight, Tensor) else None
            return BatchLoss(metrics["loss"], weight, metrics, outputs, total), None
        metrics, weight = weighted_means(parts), sum(part[0] for part in parts)
        sums = torch.stack([weight * metrics["loss"], weight + torch.zeros_like(metrics["loss"])])
        loss_sum, total = self._world.all_reduce(sums)
        divisor = total + (total == 0)
        loss = BatchLoss(loss_sum / divisor, weight, metrics, outputs)
        if not isinstance(weight, Tensor):
            return loss, None
        return loss._replace(total_weight=total), divisor / ranks

    def _weighted(self, mean: Tensor, weight: Tensor, is_whole: bool) -> Tensor:
        """What to differentiate, so that the parameters get `weight` times the mean's gradient.

        A mean over nothing is 0/0, and must add nothing. In fp16, a weight of many pixels would
        overflow on its way back. Both are dealt with where the gradient reaches the parameters.
        """
        factor = weight if self._state.loss_scale is not None and not is_whole else None
        if factor is not None or self._state.optimizer.on_device or weight == 0:
            hook = partial(_weighed, weight == 0, factor)
            for parameter in self._parameters:
                if parameter.requires_grad:
                    self._hooks.enter_context(parameter.register_hook(hook))
        return mean if is_whole or factor is not None else mean * weight

    def _whole_batch(self, batch: LocalBatch) -> BatchLoss:
        """Every rank computes the whole loss, and carries back the gradient of its own rows."""
        results: list[BatchLoss] = []

        def objective(index: int) -> Tensor:
            output = self._forward(batch, index, repeated=self._uses_sam)
            loss = self._whole_loss([output], batch)
            results.append(_of_whole_batch(loss, [detached(output)]))
            return self._scaled(loss.value)

        self._accumulate(objective, batch)
        return results[0]

    def _whole_batch_in_two_stages(self, batch: LocalBatch) -> BatchLoss:
        """Find the loss's gradient at the outputs, then carry it back a microbatch at a time."""
        before = self._state.buffers.save()

        def first_stage() -> tuple[LocalBatch, list[Any]]:
            own = copy_of(batch)
            passes = range(len(batch.sizes))
            return own, [detached(self._forward(own, index, repeated=True)) for index in passes]

        first, outputs = self._without_gradients(first_stage)
        self._state.buffers.restore(before)  # The second stage updates them.
        leaves = map_tensors(lambda t: t.detach().requires_grad_(t.is_floating_point()), outputs)
        loss = self._whole_loss(leaves, first)
        only = self.parallel.only
        inputs = only and [*only, *(leaf for leaf in tensors_in(leaves) if leaf.requires_grad)]
        # Reaches the parameters that only `loss` uses, too.
        self._scaled(loss.value).backward(inputs=inputs)

        def objective(index: int) -> Any:
            output = self._forward(batch, index, repeated=True)
            pairs = zip(tensors_in(output), tensors_in(leaves[index]), strict=True)
            return sum((new * old.grad).sum() for new, old in pairs if old.grad is not None)

        self._accumulate(objective, batch)
        return _of_whole_batch(loss, outputs)

    def _whole_loss(self, outputs: list[Any], batch: LocalBatch) -> Loss:
        outputs = self.parallel.owned(outputs)
        if self._world.size > 1 or len(outputs) > 1:
            self._seeds.enter_shared()
        joiner = self.joiner(batch)
        return self._loss(joiner.outputs(outputs, strict=True), joiner.batch(batch.microbatches))

    def _accumulate(self, objective: Callable[[int], Tensor], batch: LocalBatch) -> None:
        for index in range(count := len(batch.sizes)):
            with self._hooks:
                self.parallel.backward(partial(objective, index), last=index == count - 1)

    def _forward(self, batch: LocalBatch, index: int, repeated: bool) -> Any:
        if repeated:
            self._seeds.enter_pass(index)
        with self._autocast(), self.parallel.forward_pass():
            return self.forward(batch.microbatches[index], *self._phase.arguments)

    def _loss(self, output: Any, microbatch: Any) -> Loss:
        with self._autocast():
            returned = self.loss(output, microbatch, *self._phase.arguments)
        if returned is None and self._phase.name:
            raise unknown_phase(self._phase, "loss() returned None")
        return read_loss(returned)

    def _scaled(self, loss: Tensor) -> Tensor:
        if not loss.requires_grad:
            raise InputError(
                "The loss does not depend on any trained parameter. Look for a detach(), an item() "
                "or a no_grad() between the model and the loss."
            )
        return loss if self._state.loss_scale is None else loss * self._state.loss_scale.value


def _of_whole_batch(loss: Loss, outputs: list[Any]) -> BatchLoss:
    return BatchLoss(loss.metrics["loss"], 1.0, loss.metrics, outputs, loss.weight)


def copy_of(batch: LocalBatch) -> LocalBatch:
    """For a pass that will be repeated, since `forward` may change its batch in place."""
    return batch._replace(microbatches=copied(batch.microbatches))


def _weighed(is_empty: Tensor, factor: Tensor | None, gradient: Tensor | None) -> Tensor | None:
    if gradient is None:
        return None
    if gradient.is_sparse:
        gradient = gradient.clone()
        stored_values(gradient).copy_(_weighed(is_empty, factor, stored_values(gradient)))  # type: ignore[arg-type]
        return gradient
    return torch.where(is_empty, 0, gradient if factor is None else gradient * factor)
