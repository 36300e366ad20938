"""One training step: from this process's microbatches to the updated weights.

The gradient is that of the global batch's loss, however the batch is divided. Nothing in `run`
reads from the device when the updater is `on_device`, so the whole of it can be one CUDA graph.
"""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils._pytree import tree_map_only

from samestep.cluster.batchnorm import SharedBatchNorm
from samestep.cluster.world import World
from samestep.engine.batches import Joiner, detached, tensors_in
from samestep.engine.runtime import Runtime
from samestep.engine.state import Buffers, State
from samestep.engine.step.losses import Loss, read_loss, weighted_means
from samestep.engine.step.seeds import Seeds
from samestep.errors import InputError
from samestep.loading.order import Shares
from samestep.optim.sam import perturbed, total_norm
from samestep.optim.schedules import Schedule
from samestep.processes import stderr_silenced
from samestep.randomness import Rng, derive
from samestep.task import overrides


class Outcome(NamedTuple):
    """What a step reports, still on the device."""

    loss: Tensor
    grad_norm: Tensor
    applied: Tensor
    scale_search: Tensor | None
    """In fp16: the step was dropped only because the loss scale was too high."""
    weight: Tensor | float
    """What this process's `figures` count for beside those of the others."""
    figures: dict[str, Tensor]


class _Pass(NamedTuple):
    loss: Tensor
    weight: Tensor | float
    figures: dict[str, Tensor]
    outputs: list[Any]


class Step:
    def __init__(
        self, state: State, schedule: Schedule, choices: Runtime, group: World, shares: Shares
    ) -> None:
        task = state.task
        self._state, self._task, self._updater = state, task, state.updater
        self._schedule, self._autocast, self._group = schedule, choices.autocast, group
        self._settings = task.config.optimizer
        self._task_parameters = list(task.parameters())
        self._augments, self._follows_up = overrides(task, "augment"), overrides(task, "after_step")
        self._key = torch.zeros((), dtype=torch.int64, device=choices.device)
        self._shares_statistics = task.sync_batch_norm and group.size > 1
        self._ddp = _distribute(task, group)
        self._undo = state.buffers
        if self._follows_up and self._updater.on_device:  # There it runs on a bad step too.
            self._undo = Buffers(task, [p for p in task.parameters() if not p.requires_grad])
        self.seeds = Seeds(task.config.seed, group.rank, choices.device)
        self.forward: Callable[[Any], Any] = task
        self.loss: Callable[[Any, Any], Any] = task.loss
        self.divide(shares)

    def divide(self, shares: Shares) -> None:
        self._spans = shares.of_microbatches(self._group.rank)
        self._sizes = [stop - start for start, stop in self._spans]
        counts = [stop - start for start, stop in shares.of_processes()]
        self._joiner = Joiner(self._group, self._sizes, counts)
        self._batch_size = shares.batch_size
        self._undivided = len(self._spans) == 1 and self._group.size == 1
        self._two_stages = self._task.whole_batch_loss and len(self._spans) > 1
        self._repeats = self._two_stages or self._settings.sam_rho > 0

    def prepare(self, step: int) -> None:
        """All that depends on the step's number. It is set in place, for a captured graph."""
        self._task.step.fill_(step)
        self._task.progress.fill_(step / self._schedule.total)
        if self._augments:
            self._key.fill_(derive(self._task.config.seed, "augment", step) >> 1)
        self._updater.set_rate(self._schedule(step))
        self.seeds.begin(step)

    def run(self, batches: list[Any]) -> Outcome:
        before = self._undo.save()
        try:
            batches = self.augment(batches)
            first = self._gradient(batches)
            if self._settings.sam_rho:
                self._gradient_nearby(batches, before)
        except BaseException:
            self._undo.restore(before)  # So that the step can be tried again in smaller parts.
            raise
        return self._update(first, before)

    @torch.no_grad()
    def augment(self, batches: list[Any]) -> list[Any]:
        if not self._augments:
            return batches
        rows = (torch.arange(*span, device=self._key.device) for span in self._spans)
        return [
            self._task.augment(b, Rng(self._key + r)) for b, r in zip(batches, rows, strict=True)
        ]

    def _gradient(self, batches: list[Any]) -> _Pass:
        """Leave the global batch's gradient in the parameters."""
        for parameter in self._task_parameters:
            parameter.grad = None
        if self._task.whole_batch_loss:
            stages = self._whole_batch_in_two_stages if self._two_stages else self._whole_batch
            result, divisor = stages(batches), None
        else:
            result, divisor = self._mean_over_microbatches(batches)
        if self._state.scale is not None:
            divisor = self._state.scale.value * (1.0 if divisor is None else divisor)
        if divisor is not None:
            torch._foreach_div_(self._updater.gradients(), divisor)
        return result

    def _gradient_nearby(self, batches: list[Any], before: list[Tensor]) -> None:
        """SAM's second pass. It starts from the same buffers as the first, and leaves no trace."""
        after = self._undo.save()
        self._undo.restore(before)
        with perturbed(self._updater.parameters, self._settings.sam_rho):
            self._gradient(batches)
        self._undo.restore(after)

    def _mean_over_microbatches(self, batches: list[Any]) -> tuple[_Pass, Tensor | None]:
        """Also returns what to divide the gradient by: a weight is known only at the end."""
        parts: list[tuple[Any, dict[str, Tensor]]] = []
        outputs: list[Any] = []
        processes = self._group.size  # DDP averages over them, where we need a sum.

        def objective(number: int) -> Tensor:
            output = self._forward(number, batches[number])
            loss = self._loss(output, batches[number])
            if self._follows_up:
                outputs.append(detached(output))
            if loss.weight is None:
                parts.append((float(self._sizes[number]), loss.figures))
                share = self._sizes[number] * processes / self._batch_size
                return loss.value if share == 1 else loss.value * share
            parts.append((loss.weight, loss.figures))
            self._silence_if_weightless(output, loss.weight)
            return loss.value if self._undivided else loss.value * loss.weight

        for number in range(len(batches)):
            self._backward(partial(objective, number), last=number == len(batches) - 1)
        if self._undivided:
            return _Pass(parts[0][1]["loss"], *parts[0], outputs), None
        figures, weight = weighted_means(parts), sum(part[0] for part in parts)
        sums = torch.stack([weight * figures["loss"], weight + torch.zeros_like(figures["loss"])])
        loss_sum, total = self._group.sum(sums)
        total = total + (total == 0)
        divisor = total / processes if isinstance(weight, Tensor) else None
        return _Pass(loss_sum / total, weight, figures, outputs), divisor

    def _silence_if_weightless(self, output: Any, weight: Tensor) -> None:
        """A microbatch whose mean is 0/0 must not spoil the gradient of the others."""
        if self._updater.on_device or weight == 0:
            for tensor in tensors_in(output):
                if tensor.grad_fn is not None:
                    tensor.register_hook(partial(_zero_where, weight == 0))

    def _whole_batch(self, batches: list[Any]) -> _Pass:
        """Every process computes the whole loss, and carries back the gradient of its own rows."""
        results: list[_Pass] = []

        def objective() -> Tensor:
            output = self._forward(0, batches[0])
            loss = self._whole_loss([output], batches)
            results.append(_Pass(loss.figures["loss"], 1.0, loss.figures, [detached(output)]))
            return loss.value

        self._backward(objective, last=True)
        return results[0]

    def _whole_batch_in_two_stages(self, batches: list[Any]) -> _Pass:
        """Find the loss's gradient at the outputs, then carry it back a microbatch at a time."""
        before = self._state.buffers.save()
        with torch.no_grad():
            outputs = [self._forward(number, batch) for number, batch in enumerate(batches)]
        self._state.buffers.restore(before)  # The second stage updates them.
        leaves = tree_map_only(
            Tensor, lambda t: t.detach().requires_grad_(t.is_floating_point()), outputs
        )
        loss = self._whole_loss(leaves, batches)
        self._scaled(loss.value).backward()  # Reaches the parameters that only `loss` uses, too.

        def objective(number: int) -> Any:
            output = self._forward(number, batches[number])
            pairs = zip(tensors_in(output), tensors_in(leaves[number]), strict=True)
            return sum((new * old.grad).sum() for new, old in pairs if old.grad is not None)

        for number in range(len(batches)):
            self._backward(partial(objective, number), last=number == len(batches) - 1, scale=False)
        return _Pass(loss.figures["loss"], 1.0, loss.figures, outputs)

    def _whole_loss(self, outputs: list[Any], batches: list[Any]) -> Loss:
        if self._group.size > 1:
            # DDP averages. That is right for a parameter of the loss, whose gradient every process
            # has in full, but each row's gradient exists only once.
            outputs = tree_map_only(Tensor, partial(_amplify, factor=self._group.size), outputs)
        if not self._undivided:
            self.seeds.enter_shared()
        return self._loss(self._joiner.outputs(outputs, strict=True), self._joiner.batch(batches))

    def _forward(self, number: int, batch: Any) -> Any:
        self._group.tick()
        if self._repeats:
            self.seeds.enter_pass(number)
        statistics = SharedBatchNorm(self._group) if self._shares_statistics else nullcontext()
        with self._autocast(), statistics:
            return self.forward(batch)

    def _loss(self, output: Any, batch: Any) -> Loss:
        with self._autocast():
            return read_loss(self.loss(output, batch))

    def _scaled(self, loss: Tensor) -> Tensor:
        if not getattr(loss, "requires_grad", False):
            raise InputError(
                "The loss does not depend on any trained parameter. Look for a detach(), an item() "
                "or a no_grad() between the model and the loss."
            )
        return loss if self._state.scale is None else loss * self._state.scale.value

    def _backward(self, objective: Callable[[], Tensor], last: bool, scale: bool = True) -> None:
        """Gradients are exchanged once, while the last microbatch's backward pass runs."""
        quiet: AbstractContextManager[Any] = nullcontext()
        if self._ddp is not None:
            objective, quiet = partial(self._ddp, objective), quiet if last else self._ddp.no_sync()
        with quiet:
            value = objective()
            if last and self._ddp is not None:
                self._group.exchanging()
            (self._scaled(value) if scale else value).backward()

    @torch.no_grad()
    def _update(self, first: _Pass, before: list[Tensor]) -> Outcome:
        state, gradients = self._state, self._updater.gradients()
        norm = total_norm(gradients)
        if self._settings.clip_norm is not None:
            torch._foreach_mul_(gradients, (self._settings.clip_norm / (norm + 1e-6)).clamp(max=1))
        applied = first.loss.abs() + norm < math.inf  # False for NaN too.
        if self._updater.on_device:
            self._updater.apply(unless=~applied)
            self._after_update(first, applied)
            self._undo.restore(before, only_if=~applied)
        elif applied:
            self._updater.apply()
            self._after_update(first, applied)
        else:
            self._undo.restore(before)
        search = state.scale.update(first.loss.isfinite(), applied) if state.scale else None
        return Outcome(first.loss, norm, applied, search, first.weight, first.figures)

    def _after_update(self, first: _Pass, applied: Tensor) -> None:
        if self._follows_up:
            self._task.after_step(self._joiner.outputs(first.outputs, strict=False))
        self._state.buffers.settle()
        self._state.buffers.take_mains(self._group)
        if self._state.average is not None:
            self._state.average.update(applied)


def _zero_where(condition: Tensor, gradient: Tensor | None) -> Tensor | None:
    return None if gradient is None else torch.where(condition, 0.0, gradient)


def _amplify(tensor: Tensor, factor: int) -> Tensor:
    """The same values, with `factor` times the gradient."""
    if tensor.requires_grad:
        tensor = tensor.view_as(tensor)
        tensor.register_hook(lambda gradient: gradient * factor)
    return tensor


class _Caller(nn.Module):
    """Gives DDP a forward pass that takes in the loss, whose own parameters it would else miss."""

    def __init__(self, task: nn.Module) -> None:
        super().__init__()
        self.weights = nn.ParameterList(task.parameters())

    def forward(self, objective: Callable[[], Tensor]) -> Tensor:
        return objective()


def _distribute(task: nn.Module, group: World) -> DistributedDataParallel | None:
    if group.size == 1:
        return None
    group.exchanging()
    # Looking for unused parameters also stops DDP from rebuilding its buckets in the order of the
    # first backward pass, which would make a resumed run round differently.
    ddp = DistributedDataParallel(_Caller(task), find_unused_parameters=True)
    # So DDP's advice to turn it off is wrong here. It is given once, from C++: get it over with.
    with stderr_silenced():
        ddp(lambda: sum(p.sum() for p in task.parameters() if p.requires_grad)).backward()
    return ddp
