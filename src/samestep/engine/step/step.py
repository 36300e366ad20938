"""One training step: from this rank's batch to the updated weights."""

import math
from itertools import accumulate, pairwise

import torch
from torch import Tensor

from samestep.engine.batches import to_device
from samestep.engine.runtime import Runtime
from samestep.engine.state import Buffers, State
from samestep.engine.step.gradients import BatchLoss, Gradients
from samestep.engine.step.graph import Graph, Scalars
from samestep.engine.step.parallel import Parallel
from samestep.engine.step.result import StepResult
from samestep.engine.step.seeds import Seeds
from samestep.loading.reading import LocalBatch
from samestep.optim.sam import perturbed
from samestep.optim.schedules import Schedule
from samestep.randomness import Rng, Stream, derive
from samestep.task import overrides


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
        self._undo = state.buffers
        if self._has_after_step and self._optimizer.on_device:  # There it runs on a bad step too.
            self._undo = Buffers(task, [p for p in task.parameters() if not p.requires_grad])

    def run(self, number: int, batch: LocalBatch) -> StepResult:
        """Take the step `number`, from 1, on a batch that is still on the host."""
        if self.graph is not None and self.graph.fits(batch):
            self.seeds.begin(number)
            return self.graph.replay(batch, self._scalars(number))
        return self.compute(self.prepare(number, batch))

    def prepare(self, number: int, batch: LocalBatch) -> LocalBatch:
        """Set all that depends on the step's number, and return the batch on the device."""
        for tensor, value in self._scalars(number):
            tensor.fill_(value)
        if not self._optimizer.on_device:
            self._optimizer.set_learning_rate(self.schedule(number))
        self.seeds.begin(number)
        return to_device(batch, self._device)

    def compute(self, batch: LocalBatch) -> StepResult:
        before = self._undo.save()
        try:
            batch = self.augment(batch)
            loss = self.gradients.compute(batch)
            if self._settings.sam_rho:
                self._gradient_nearby(batch, before)
        except BaseException:
            self._undo.restore(before)  # So that the step can be tried again in smaller parts.
            raise
        return self._update(batch, loss, before).packed()

    def augment(self, batch: LocalBatch) -> LocalBatch:
        if not self._augments:
            return batch
        spans = pairwise(accumulate(batch.sizes, initial=self._parallel.first_row))
        keys = (self._augment_key + torch.arange(*span, device=self._device) for span in spans)
        with torch.no_grad():
            augmented = list(map(self._task.augment, batch.microbatches, map(Rng, keys)))
        return batch._replace(microbatches=augmented)

    def _gradient_nearby(self, batch: LocalBatch, before: list[Tensor]) -> None:
        """SAM's second pass. It starts from the same buffers as the first, and leaves no trace."""
        after = self._undo.save()
        self._undo.restore(before)
        with perturbed(self._optimizer.parameters, self._settings.sam_rho):
            self.gradients.compute(batch)
        self._undo.restore(after)

    @torch.no_grad()
    def _update(self, batch: LocalBatch, loss: BatchLoss, before: list[Tensor]) -> StepResult:
        gradients, scale = self._optimizer.gradients(), self.state.loss_scale
        norm = self._parallel.norm(gradients)
        if self._settings.clip_norm is not None:
            torch._foreach_mul_(gradients, (self._settings.clip_norm / (norm + 1e-6)).clamp(max=1))
        applied = loss.value.abs() + norm < math.inf  # False for NaN too.
        if self._optimizer.on_device:
            self._optimizer.step(unless=~applied)
            self._after_update(batch, loss, applied)
            self._undo.restore(before, only_if=~applied)
        elif applied:
            self._optimizer.step()
            self._after_update(batch, loss, applied)
        else:
            self._undo.restore(before)
        scale_search = scale.update(loss.value.isfinite(), applied) if scale else False
        return StepResult(loss.value, norm, applied, scale_search, loss.weight, loss.metrics)

    def _after_update(self, batch: LocalBatch, loss: BatchLoss, applied: Tensor) -> None:
        if self._has_after_step:
            self._task.after_step(self.gradients.joiner(batch).outputs(loss.outputs, strict=False))
        self.state.buffers.settle()
        self._parallel.agree_on(self.state.buffers)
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

    def drop_graph(self) -> None:
        """Run eagerly from now on, and give the graph's memory back."""
        if self._device.type == "cuda":
            self.graph = None
            self.gradients.clear()
            torch.cuda.empty_cache()
