"""Examines the training step, on small batches."""

import copy
import time
from typing import Any

import torch
from torch import Tensor, nn

from samestep.checks.finding import Verdict, some
from samestep.engine.batches import tensors_in
from samestep.engine.capture import changed_attributes, obstacle, python_state
from samestep.engine.choices import Choices
from samestep.engine.stepper import order_of
from samestep.engine.weights import build, give_first_weights
from samestep.engine.workbench import Workbench
from samestep.settings import Config
from samestep.task import Task

_STEPS = 4
_SPLIT_TOLERANCE = 2e-3  # Of the gradient's norm. Rounding in fp32 stays far below it.
_OVERFIT_STEPS, _OVERFIT_SECONDS = 200, 10.0


class Trials:
    def __init__(self, kind: type[Task], config: Config, dataset: Any, choices: Choices) -> None:
        self._kind, self._config, self._dataset, self._choices = kind, config, dataset, choices
        first = build(kind, config)
        give_first_weights(first)
        self._weights = copy.deepcopy(first.state_dict())

    def _bench(self, on_device: bool = False, **changes: Any) -> Workbench:
        task = build(self._kind, self._config.replace(**changes))
        task.load_state_dict(self._weights)
        return Workbench(
            task, self._dataset, order_of(task, self._dataset), self._choices, on_device
        )

    def gradients(self) -> Verdict:
        bench = self._bench()
        trained = {n: p for n, p in bench.task.named_parameters() if p.requires_grad}
        reached, moved, applied = set(), set(), 0
        for number in range(1, _STEPS + 1):
            applied += int(bench.take(number).applied)
            reached |= {n for n, p in trained.items() if p.grad is not None}
            moved |= {
                n for n, p in trained.items() if p.grad is not None and p.grad.to_dense().any()
            }
        optimised = set(bench.state.updater.parameters)
        if not applied:
            return "fault", (
                f"The loss or its gradient is not finite in any of the first {_STEPS} steps. Look "
                "for a division by zero, or a logarithm or root of zero."
            )
        if missing := [name for name in trained if name not in reached]:
            return "fault", (
                f"{some(missing)} got no gradient in {_STEPS} steps. Use them in the loss, remove "
                "them, or freeze them with requires_grad_(False)."
            )
        if forgotten := [name for name, p in trained.items() if p not in optimised]:
            return (
                "fault",
                f"{some(forgotten)} would never be updated. Add them to parameter_groups(), or "
                "freeze them.",
            )
        if still := [name for name in trained if name not in moved]:
            return (
                "warning",
                f"The gradient of {some(still)} was zero in all {_STEPS} steps. Look for a dead "
                "activation or a factor of zero.",
            )
        return "ok", f"All {len(trained)} trained tensors get a gradient."

    def splitting(self) -> Verdict:
        groups = self._config.batch_size // (size := self._bench().task.group_size)
        if groups < 2:
            return "ok", "A batch is one group, which is never split."
        try:
            whole, again, split = self._three_gradients(-(-groups // 2) * size, eval_mode=True)
        except Exception:  # Some models return their losses only in training mode.
            whole, again, split = self._three_gradients(-(-groups // 2) * size, eval_mode=False)
        noise, change = (float((other - whole).norm() / whole.norm()) for other in (again, split))
        if not noise <= _SPLIT_TOLERANCE:
            return "warning", (
                "Cannot tell, since the gradient is random or not finite even with dropout off. "
                "Draw random numbers in augment, from its rng, to have them on any process."
            )
        if change > _SPLIT_TOLERANCE:
            fix = (
                "With whole_batch_loss, only `loss` may couple samples; set group_size if "
                "`forward` or `augment` does."
                if self._bench().task.whole_batch_loss
                else "If the loss couples samples, set whole_batch_loss = True. If it is a mean over "
                'tokens, a mask or class weights, return that denominator as "weight". If it is a '
                "sum, make it a mean. If samples are mixed, set group_size."
            )
            return (
                "fault",
                f"Splitting the batch in two changes the gradient by {change:.1%}, so microbatches "
                f"and processes would change the result. {fix}",
            )
        return "ok", f"Splitting the batch changes the gradient by {change:.0e} of its norm."

    def _three_gradients(self, half: int, eval_mode: bool) -> list[Tensor]:
        """Whole; whole with other dropout masks; in two microbatches."""
        found = []
        for microbatch, masks in ((None, 1), (None, 2), (half, 1)):
            bench = self._bench(optimizer={"sam_rho": 0.0, "clip_norm": None, "name": "adam"})
            bench.divide(microbatch)
            random_or_shared = nn.modules.dropout._DropoutNd | nn.modules.batchnorm._BatchNorm
            for module in bench.task.modules():
                if eval_mode or isinstance(module, random_or_shared):
                    module.training = False
            batches = bench.batches(1)
            bench.step.prepare(1)
            bench.step.seeds.begin(masks)
            bench.step.run(batches)
            found.append(torch.cat([g.flatten() for g in bench.state.updater.gradients()]).double())
        return found

    def resume(self) -> Verdict:
        straight, half = self._bench(), _STEPS // 2
        attributes, tensors = python_state(straight.task), _unsaved_tensors(straight.task)
        for number in range(1, half + 1):
            straight.take(number)
        resumed = self._bench()
        resumed.state.load_state_dict(straight.state.copy())
        for bench in (straight, resumed):
            for number in range(half + 1, _STEPS + 1):
                bench.take(number)
        now = _unsaved_tensors(straight.task)
        outside = changed_attributes(attributes, python_state(straight.task))
        outside += [name for name in now if name in tensors and not _same(now[name], tensors[name])]
        fix = "Keep state that changes in a buffer: self.register_buffer(name, tensor)."
        ends = (tensors_in(bench.state.state_dict()) for bench in (straight, resumed))
        if not all(_same(*pair) for pair in zip(*ends, strict=True)):
            cause = f"{some(outside)} changes" if outside else "Something changes"
            return (
                "fault",
                f"A resumed run ends with other weights. {cause} outside the state_dict. {fix}",
            )
        if outside:
            return (
                "warning",
                f"{some(outside)} changes outside the state_dict, and a resume would reset it. "
                f"{fix}",
            )
        return "ok", "A resumed run ends with the same bits."

    def capture(self) -> Verdict:
        bench = self._bench(on_device=True)
        bench.take(1)  # A first step may set things up once, as it does in a rehearsal.
        steps = [(number, bench.batches(number)) for number in (2, 3)]
        if reason := obstacle(bench.step, bench.state, steps):
            return (
                "warning",
                f"On a GPU the step would run without a CUDA graph, so more slowly: {reason}.",
            )
        return "ok", "Nothing was found that keeps the step from being one CUDA graph."

    def overfit(self, steps: int | None) -> Verdict:
        """Without `steps`, only until the loss has halved or a few seconds are up."""
        bench, deadline = self._bench(), time.monotonic() + _OVERFIT_SECONDS
        batches, losses = bench.batches(1), []
        for _ in range(steps or _OVERFIT_STEPS):
            bench.step.prepare(1)
            losses.append(float(bench.step.run(copy.deepcopy(batches)).loss))
            halved = losses[-1] < losses[0] - abs(losses[0]) / 2
            if steps is None and (halved or time.monotonic() > deadline):
                break
        text = f"On one batch the loss went from {losses[0]:.4g} to {losses[-1]:.4g} in {len(losses)} steps."
        if halved:
            return "ok", text
        return "warning", (
            f"{text} If --overfit with more steps does not halve it either, look at optimizer.lr, "
            "the labels and the loss."
        )


def _unsaved_tensors(task: Task) -> dict[str, Tensor]:
    found = {}
    for prefix, module in task.named_modules():
        hidden = {name: module._buffers.get(name) for name in module._non_persistent_buffers_set}
        for name, value in (vars(module) | hidden).items():
            if isinstance(value, Tensor) and (
                module is not task or name not in ("step", "progress")
            ):
                found[f"{prefix}.{name}".lstrip(".")] = value.detach().clone()
    return found


def _same(first: Tensor, second: Tensor) -> bool:
    return first.shape == second.shape and bool(((first == second) | (first != first)).all())
