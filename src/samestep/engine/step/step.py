"""One training step: from this rank's batch to the updated weights."""

import logging
import math
from collections.abc import Callable
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor

from samestep.engine.batches import to_device
from samestep.engine.buffers import SavedBuffers, TensorGroups
from samestep.engine.runtime import Runtime
from samestep.engine.state import State
from samestep.engine.step.gradients import BatchLoss, Gradients, copy_of
from samestep.engine.step.graph import Graph, Scalars
from samestep.engine.step.parallel import Parallel
from samestep.engine.step.result import StepResult
from samestep.engine.step.seeds import Seeds
from samestep.loading.reading import LocalBatch
from samestep.optim.sam import perturbed
from samestep.optim.schedules import Schedule
from samestep.randomness import Rng, Stream, derive
from samestep.task import overrides

log = logging.getLogger(__name__)


class Step:
    """A function from a step's number and batch to the next weights: augment, gradient, update.

    With an optimiser that is `on_device`, `compute` reads nothing from the device, so the whole
    of it can be one CUDA graph.
    """

    def __init__(
        self, state: State, schedule: Schedule, runtime: Runtime, parallel: Parallel
    ) -> None:
        task = state.task
        self.state, self.schedule, self.world = state, schedule, parallel.world
        self.seeds = Seeds(task.config.seed, parallel.world.rank, runtime.device)
        self.gradients = Gradients(state, runtime, parallel, self.seeds)
        self.graph: Graph | None = None
        self._task, self._optimizer, self._settings = task, state.optimizer, task.config.optimizer
        self._parallel, self._device = parallel, runtime.device
        self._augments = overrides(task, "augment")
        self._has_after_step = overrides(task, "after_step")
        self._augment_key = torch.zeros((), dtype=torch.int64, device=runtime.device)
        self._buffers, self._parameters = state.buffers, list(task.parameters())
        self._captured_with: Any = None
        self.before_first_replay: Callable[[], None] | None = None
        """If set, the next step runs eagerly, and this is called after it."""
        # On the device, `after_step` runs in a bad step too, and may write to a momentum encoder.
        undone = self._has_after_step and self._optimizer.on_device
        self._frozen = TensorGroups(p for p in self._parameters if undone and not p.requires_grad)

    def run(self, number: int, batch: LocalBatch) -> StepResult:
        """Take the step `number`, from 1, on a batch that is still on the host."""
        if self.graph is not None and self._structure() != self._captured_with:
            log.warning(
                f"From step {number} on, the step runs without a CUDA graph, because the task "
                "freezes or unfreezes weights, or resizes a buffer."
            )
            self.drop_graph()
        if self.graph is not None and self.graph.fits(batch) and not self.before_first_replay:
            self.seeds.begin(number)
            return self.graph.replay(batch, self._scalars(number))
        result = self.compute(self.prepare(number, batch))
        if self.before_first_replay:
            self.before_first_replay()
            self.before_first_replay = None
        return result

    def _structure(self) -> Any:
        """What a graph takes to be fixed, beside the batch's shapes."""
        trains = [parameter.requires_grad for parameter in self._parameters]
        return self._buffers.layout, id(self._optimizer.freezing.trained), trains

    def prepare(self, number: int, batch: LocalBatch) -> LocalBatch:
        """Set all that depends on the step's number, and return the batch on the device."""
        for tensor, value in self._scalars(number):
            tensor.fill_(value)
        if not self._optimizer.on_device:
            self._optimizer.set_learning_rate(self.schedule(number))
        self.seeds.begin(number)
        return batch._replace(microbatches=to_device(batch.microbatches, self._device))

    def compute(self, batch: LocalBatch) -> StepResult:
        before, frozen = self._buffers.save(), self._frozen.save()
        try:
            batch = self.augment(batch)
            loss = self.gradients.compute(copy_of(batch) if self._settings.sam_rho else batch)
            if self._settings.sam_rho:
                self._gradient_nearby(batch, before)
        except BaseException:
            self._buffers.restore(before)  # So that the step can be tried again in smaller parts.
            self._frozen.restore(frozen)
            raise
        return self._update(batch, loss, before, frozen).packed()

    def augment(self, batch: LocalBatch) -> LocalBatch:
        if not self._augments:
            return batch
        spans = pairwise(accumulate(batch.sizes, initial=self._parallel.first_row))
        keys = (self._augment_key + torch.arange(*span, device=self._device) for span in spans)
        with torch.no_grad():
            augmented = list(map(self._task.augment, batch.microbatches, map(Rng, keys)))
        return batch._replace(microbatches=augmented)

    def _gradient_nearby(self, batch: LocalBatch, before: SavedBuffers) -> None:
        """SAM's second pass. It starts from the same buffers as the first, and leaves no trace."""
        after = self._buffers.save()
        self._buffers.restore(before)
        with perturbed(self._optimizer.parameters, self._settings.sam_rho):
            self.gradients.compute(batch)
        self._buffers.restore(after)

    @torch.no_grad()
    def _update(
        self, batch: LocalBatch, loss: BatchLoss, before: SavedBuffers, frozen: list[Tensor]
    ) -> StepResult:
        gradients, scale = self._optimizer.gradients(), self.state.loss_scale
        norm = self._parallel.norm(gradients)
        if self._settings.clip_norm is not None:
            torch._foreach_mul_(gradients, (self._settings.clip_norm / (norm + 1e-6)).clamp(max=1))
        applied = loss.value.abs() + norm < math.inf  # False for NaN too.
        if self._optimizer.on_device:
            self._optimizer.step(unless=~applied)
            self._after_update(batch, loss, applied)
            self._buffers.restore(before, only_if=~applied)
            self._frozen.restore(frozen, only_if=~applied)
        elif applied:
            self._optimizer.step()
            self._after_update(batch, loss, applied)
        else:
            self._buffers.restore(before)
        scale_search = scale.update(loss.value.isfinite(), applied) if scale else False
        return StepResult(loss.value, norm, applied, scale_search, loss.weight, loss.metrics)

    def _after_update(self, batch: LocalBatch, loss: BatchLoss, applied: Tensor) -> None:
        if self._has_after_step:
            self._task.after_step(self.gradients.joiner(batch).outputs(loss.outputs, strict=False))
        self._buffers.settle()
        self._parallel.agree_on(self._buffers)
        if self.state.average is not None:
            self.state.average.update(applied)

    def _scalars(self, number: int) -> Scalars:
        """The tensors through which a step learns its number, with their values."""
        scalars: Scalars = [
            (self._task.step, number),
            (self._task.progress, number / self.schedule.total),
        ]
        if self._augments:
            key = derive(self._task.config.seed, Stream.AUGMENT, number) >> 1
            scalars.append((self._augment_key, key))
        if self._optimizer.on_device:
            scalars += self._optimizer.learning_rate_tensors(self.schedule(number))
        return scalars

    def capture(self, number: int, batch: LocalBatch) -> None:
        """Run as a CUDA graph from now on. This takes real steps, which the caller must undo."""
        self.graph = Graph(self.compute, self.seeds, number, batch, self._scalars(number))
        self._captured_with = self._structure()

    def drop_graph(self) -> None:
        """Run eagerly from now on, and give the graph's memory back."""
        if self._device.type == "cuda":
            self.graph = self.before_first_replay = None
            self.gradients.clear()
            torch.cuda.empty_cache()
