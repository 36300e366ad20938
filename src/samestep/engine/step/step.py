"""One training step: from this rank's batch to the updated weights."""

import logging
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial, reduce
from typing import Any

import torch
from torch import Tensor

from samestep._torch import own_rows
from samestep.derivation import Stream, derive
from samestep.engine.batches import to_device
from samestep.engine.buffers import SavedBuffers, TensorGroups
from samestep.engine.runtime import Runtime
from samestep.engine.state import State
from samestep.engine.step.gradients import BatchLoss, Gradients, copy_of
from samestep.engine.step.graph import Graph, Scalars
from samestep.engine.step.parallel import Parallel
from samestep.engine.step.phases import explained, joined
from samestep.engine.step.result import StepResult
from samestep.loading.reading import LocalBatch
from samestep.optim.groups import Phase
from samestep.optim.sam import perturbed
from samestep.optim.schedules import Schedule
from samestep.randomness import Rng
from samestep.task import overrides

log = logging.getLogger(__name__)


class Step:
    """A function from a step's number and batch to the next weights: augment, gradient, update.

    A task with phases has a gradient and an update for each.

    With an optimiser that is `on_device`, `compute` reads nothing from the device, so the whole
    of it can be one CUDA graph.
    """

    def __init__(
        self, state: State, schedule: Schedule, runtime: Runtime, parallel: Parallel
    ) -> None:
        task = state.task
        self.state, self.schedule, self.world = state, schedule, parallel.world
        self.parallel, self.seeds = parallel, parallel.seeds
        self.gradients = Gradients(state, runtime, parallel)
        self.graph: Graph | None = None
        self._task, self._optimizer, self._settings = task, state.optimizer, task.config.optimizer
        self._device = runtime.device
        self._augments = overrides(task, "augment")
        self._has_after_step = overrides(task, "after_step")
        self._augment_key = torch.zeros((), dtype=torch.int64, device=runtime.device)
        self._buffers, self._parameters = state.buffers, list(task.parameters())
        self._captured_with: Any = None
        """None while no rank has a graph."""
        self._due = self._optimizer.phases
        self.is_trial = False
        """A trial takes every phase, whatever its number."""
        self.has_updated = False
        """A step has failed after one of its phases, so it cannot simply be taken again."""
        self.before_first_replay: Callable[[], None] | None = None
        """If set, the next step runs eagerly, and this is called after it."""
        self.on_gradient: Callable[[list[Any]], None] | None = None
        """If set, steps run eagerly, and this gets the parameters of each gradient."""
        # On the device, `after_step` runs in a bad step too, and may write to a momentum encoder.
        undone = self._has_after_step and self._optimizer.on_device
        self._frozen = TensorGroups(
            own_rows(p) for p in self._parameters if undone and not p.requires_grad
        )

    def run(self, number: int, batch: LocalBatch) -> StepResult:
        """Take the step `number`, from 1, on a batch that is still on the host."""
        if self._replays(number, batch) and self.graph is not None:
            self.seeds.begin(number)
            return self.graph.replay(batch, self._scalars(number))
        result = self.compute(self.prepare(number, batch))
        if self.before_first_replay:
            self.before_first_replay()
            self.before_first_replay = None
        return result

    def _replays(self, number: int, batch: LocalBatch) -> bool:
        """All ranks do, or none."""
        if self.graph is not None and self._structure() != self._captured_with:
            log.warning(
                f"From step {number} on, the step runs without a CUDA graph, because the task "
                "freezes or unfreezes weights, or resizes a buffer."
            )
            self.drop_graph()
        if self._captured_with is None:
            return False
        is_watched = self.before_first_replay or self.on_gradient
        fits = self.graph is not None and self.graph.fits(batch) and not is_watched
        votes = self.world.vote(eager=not fits, dropped=self.graph is None)
        if votes.dropped:
            self._captured_with = None
            self.drop_graph()
        return not votes.eager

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
        phases = self._optimizer.phases
        self._due = [p for p in phases if self.is_trial or number % p.every == 0]
        return batch._replace(microbatches=to_device(batch.microbatches, self._device))

    def compute(self, batch: LocalBatch) -> StepResult:
        """The step that was prepared."""
        with self.parallel.stepping():
            return self._compute(batch)

    def _compute(self, batch: LocalBatch) -> StepResult:
        self.has_updated = False
        before, frozen = self._buffers.save(), self._frozen.save()
        with self._undone_if_it_fails(before, frozen):
            batch = self.augment(batch)
        results: dict[Phase, StepResult] = {}
        applied = None
        for phase in self._due:
            is_last = phase is self._due[-1]
            before = self._buffers.save() if results else before
            with self._undone_if_it_fails(before, frozen), explained(phase):
                loss = self._gradient(batch if is_last else copy_of(batch), phase, before)
            with torch.no_grad():
                norm, applied = self._update(phase, loss, applied)
                self._settle(applied, before, frozen, (batch, loss) if is_last else None)
            results[phase] = StepResult(
                loss.value, norm, applied, False, loss.weight, loss.metrics, loss.total_weight
            )
            self.has_updated = True
            if not (is_last or self._optimizer.on_device or applied):
                break
        self.has_updated = False
        return self._with_loss_scale(joined(results)).packed()

    @contextmanager
    def _undone_if_it_fails(self, before: SavedBuffers, frozen: list[Tensor]) -> Iterator[None]:
        """So that the step can be tried again in smaller parts."""
        try:
            yield
        except BaseException:
            self._buffers.restore(before)
            self._frozen.restore(frozen)
            raise

    def augment(self, batch: LocalBatch) -> LocalBatch:
        if not self._augments:
            return batch
        parallel, spans, augmented = self.parallel, self.parallel.spans(batch), []
        with torch.no_grad():
            for i in parallel.augmentations(len(spans)):
                rng = Rng(self._augment_key + torch.arange(*spans[i], device=self._device))
                augment = partial(self._task.augment, batch.microbatches[i], rng)
                augmented.append(parallel.call(augment))
        return batch._replace(microbatches=augmented)

    def _gradient(self, batch: LocalBatch, phase: Phase, before: SavedBuffers) -> BatchLoss:
        if phase.name:
            self.seeds.enter_phase(phase.name)
        if not (rho := self._settings.sam_rho):
            return self.gradients.compute(batch, phase)
        loss = self.gradients.compute(copy_of(batch), phase)
        # SAM's second pass starts from the same buffers as the first, and leaves no trace.
        after = self._buffers.save()
        self._buffers.restore(before)
        with perturbed(self._optimizer.parameters_of(phase), rho):
            self.gradients.compute(batch, phase)
        self._buffers.restore(after)
        return loss

    def _update(
        self, phase: Phase, loss: BatchLoss, earlier: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """Returns the gradient's norm, and whether it was applied, which needs `earlier` true."""
        gradients = self._optimizer.gradients(phase)
        if self.on_gradient is not None:
            self.on_gradient(self._optimizer.parameters_of(phase))
        norm = self.parallel.norm(gradients)
        if self._settings.clip_norm is not None:
            torch._foreach_mul_(gradients, (self._settings.clip_norm / (norm + 1e-6)).clamp(max=1))
        applied = loss.value.abs() + norm < math.inf  # False for NaN too.
        applied = applied if earlier is None else applied & earlier
        if self._optimizer.on_device:
            self._optimizer.step(phase, unless=~applied)
        elif applied:
            self._optimizer.step(phase)
        return norm, applied

    def _settle(
        self,
        applied: Tensor,
        before: SavedBuffers,
        frozen: list[Tensor],
        last: tuple[LocalBatch, BatchLoss] | None,
    ) -> None:
        """All that follows an update, or is undone with it. `last` is given in the last phase."""
        if not (self._optimizer.on_device or applied):
            self._buffers.restore(before)
            return
        if last and self._has_after_step:
            batch, loss = last
            outputs = self.parallel.joiner(batch).outputs(loss.outputs, strict=False)
            with self.parallel.after_update():
                self._task.after_step(outputs)
        self._buffers.settle()
        self.parallel.agree_on_buffers()
        if last and self.state.average is not None:
            self.state.average.update(applied)
        if self._optimizer.on_device:
            self._buffers.restore(before, only_if=~applied)
            self._frozen.restore(frozen, only_if=~applied)

    @torch.no_grad()
    def _with_loss_scale(self, result: StepResult) -> StepResult:
        if (scale := self.state.loss_scale) is None:
            return result
        losses = reduce(torch.add, [each.loss for each in result.phases.values() or [result]])
        return result._replace(scale_search=scale.update(losses.isfinite(), result.applied))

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
        self._captured_with, scalars = self._structure(), self._scalars(number)
        self.graph = Graph(self.compute, self.seeds, self.world, number, batch, scalars)

    def drop_graph(self) -> None:
        """Run eagerly from now on, and give the graph's memory back."""
        if self._device.type == "cuda":
            self.graph = self.before_first_replay = None
            self.gradients.clear()
            torch.cuda.empty_cache()
