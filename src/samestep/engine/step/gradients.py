"""The gradient of the global batch's loss, however the batch is divided."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from samestep.engine.runtime import Runtime
from samestep.engine.state import State
from samestep.engine.step.losses import Loss, NoGradUnlessNeeded, read_loss
from samestep.engine.step.parallel import Parallel, PassLoss
from samestep.engine.step.phases import unknown_phase
from samestep.engine.step.weighting import Weighting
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

    def __init__(self, state: State, runtime: Runtime, parallel: Parallel) -> None:
        task = state.task
        self.parallel = parallel
        self.forward: Callable[..., Any] = task
        self.loss: Callable[..., Any] = task.loss
        self._state, self._autocast, self._seeds = state, runtime.autocast, parallel.seeds
        self._world, self._parameters = parallel.world, list(task.parameters())
        self._couples_samples = task.whole_batch_loss
        self._keeps_outputs = overrides(task, "after_step")
        self._uses_sam = task.config.optimizer.sam_rho > 0
        self._without_gradients = NoGradUnlessNeeded()
        self._phase = Phase()
        self._weighting = Weighting(state, parallel)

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
        elif self.parallel.is_one_pass(batch):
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

    def _mean_over_microbatches(self, batch: LocalBatch) -> tuple[BatchLoss, Tensor | None]:
        """Also returns what to divide the gradient by: a weight is known only at the end."""
        parts: list[PassLoss] = []
        outputs: list[Any] = []
        ranks = self.parallel.divisor  # They average their gradients, where we need the sum.
        is_whole = self._world.size == 1 and len(batch.sizes) == 1

        def objective(index: int) -> Tensor:
            output = self._forward(batch, index)
            loss, size = self._loss(output, batch.microbatches[index]), batch.sizes[index]
            if self._keeps_outputs:
                outputs.append(detached(output))
            if loss.weight is None:
                parts.append((float(size), loss.metrics))
                share = size * ranks / self.parallel.batch_size
                return self._scaled(loss.value if share == 1 else loss.value * share)
            parts.append((loss.weight, loss.metrics))
            return self._scaled(self._weighting.apply(loss.value, loss.weight, output, is_whole))

        self._accumulate(objective, batch, repeated=self._uses_sam)
        if is_whole:
            weight, metrics = parts[0]
            total = weight if isinstance(weight, Tensor) else None
            return BatchLoss(metrics["loss"], weight, metrics, outputs, total), None
        value, total, metrics, weight = self.parallel.totals(parts)
        if not any(isinstance(own, Tensor) for own, _ in parts):
            return BatchLoss(value, weight, metrics, outputs), None
        return BatchLoss(value, weight, metrics, outputs, total), (total + (total == 0)) / ranks

    def _whole_batch(self, batch: LocalBatch) -> BatchLoss:
        """Every rank computes the whole loss, and carries back the gradient of its own rows."""
        results: list[BatchLoss] = []

        def objective(index: int) -> Tensor:
            output = self._forward(batch, index)
            loss = self._whole_loss([output], batch)
            results.append(_of_whole_batch(loss, [detached(output)]))
            return self._scaled(loss.value)

        self._accumulate(objective, batch, repeated=self._uses_sam)
        return results[0]

    def _whole_batch_in_two_stages(self, batch: LocalBatch) -> BatchLoss:
        """Find the loss's gradient at the outputs, then carry it back a microbatch at a time."""
        parallel, before, losses = self.parallel, self._state.buffers.save(), list[Loss]()

        def first_stage() -> tuple[LocalBatch, list[Any]]:
            own, passes = copy_of(batch), parallel.passes(len(batch.sizes), repeated=True)
            return own, [detached(parallel.call(partial(self._forward, own, i))) for i in passes]

        first, outputs = self._without_gradients(first_stage)
        self._state.buffers.restore(before)  # The second stage updates them.
        leaves = map_tensors(lambda t: t.detach().requires_grad_(t.is_floating_point()), outputs)

        def whole_loss() -> Tensor:
            losses.append(self._whole_loss(leaves, first))
            return self._scaled(losses[0].value)

        parallel.backward_to([t for t in tensors_in(leaves) if t.requires_grad], whole_loss)

        def objective(index: int) -> Any:
            output = self._forward(batch, index)
            pairs = zip(tensors_in(output), tensors_in(leaves[index]), strict=True)
            return sum((new * old.grad).sum() for new, old in pairs if old.grad is not None)

        self._accumulate(objective, batch, repeated=True)
        return _of_whole_batch(losses[0], outputs)

    def _whole_loss(self, outputs: list[Any], batch: LocalBatch) -> Loss:
        outputs = self.parallel.owned(outputs)
        if self._world.size > 1 or len(outputs) > 1:
            self._seeds.enter_shared()
        joiner = self.parallel.joiner(batch)
        return self._loss(joiner.outputs(outputs, strict=True), joiner.batch(batch.microbatches))

    def _accumulate(
        self, objective: Callable[[int], Tensor], batch: LocalBatch, repeated: bool
    ) -> None:
        for index in self.parallel.passes(count := len(batch.sizes), repeated):
            with self._weighting.hooks:
                self.parallel.backward(partial(objective, index), last=index == count - 1)

    def _forward(self, batch: LocalBatch, index: int) -> Any:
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
