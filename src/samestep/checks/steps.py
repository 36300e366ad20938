"""Examines the training step, on small batches."""

import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor, nn

from samestep._torch import BatchNorm, Dropout, tree_leaves
from samestep.checks.diagnosis import diagnose
from samestep.checks.finding import Verdict, explain
from samestep.checks.repeating import collates_randomly
from samestep.checks.sandbox import FirstStarts, StepSandbox
from samestep.cluster.world import World
from samestep.data.messages import progress, some
from samestep.engine.cautions import cautions
from samestep.engine.evaluation.rehearsal import rehearse_validation
from samestep.engine.evaluation.sets import Evaluators
from samestep.engine.memory import is_out_of_memory
from samestep.engine.runtime import Runtime
from samestep.engine.step.attributes import attributes, plain_tensors
from samestep.engine.step.obstacles import find_obstacle
from samestep.loading.reading import LocalBatch
from samestep.nested import leaves, map_tensors
from samestep.optim.schedules import schedule_of
from samestep.settings import Config
from samestep.task import Task, overrides

_STEPS = 4
_SEARCH_STEPS, _SEARCH_SECONDS = 100, 10.0  # For a parameter that few samples use.
_SPLIT_BATCHES, _SPLIT_SECONDS = 4, 1.0  # In one batch, the parts may weigh the same by chance.
_SPLIT_TOLERANCE = 2e-3  # Of the gradient's norm. Rounding in fp32 stays far below it.
_OVERFIT_STEPS, _OVERFIT_SECONDS = 200, 10.0

_Quiet = Callable[[nn.Module], bool]
_RANDOM_OR_SHARED = Dropout | BatchNorm
# Ways to turn dropout and batch statistics off: which modules go into eval mode. The last is for
# models that return their losses only in training mode.
_QUIET: tuple[_Quiet, ...] = (
    lambda module: not isinstance(module, Task),
    lambda module: True,
    lambda module: isinstance(module, _RANDOM_OR_SHARED),
)
_NOISE_FROM_THE_DATASET = (
    "Draw noise that forward or loss need in the dataset's __getitem__, which is seeded for each "
    "sample in training and validation alike."
)
_PART_FAILS = (
    "That happens only on a part of a batch, as microbatches and processes get. Take the number "
    "of samples from the batch, not from the config, and set group_size if some belong together."
)


class StepChecks:
    """The checks of a task's step. `gradients` comes first.

    Each builds the task anew, so none sees another's traces.
    """

    def __init__(self, kind: type[Task], config: Config, runtime: Runtime) -> None:
        self._kind, self._config, self._runtime = kind, config, runtime
        self.runs = False
        """A step has been applied, so the other checks can tell something."""

    @cached_property
    def _start(self) -> FirstStarts:
        return FirstStarts(self._kind, self._config)

    def _sandbox(self, on_device: bool = False, **changes: Any) -> StepSandbox:
        task, train, _ = self._start(self._config.replace(**changes))
        return StepSandbox(task, train, self._runtime, on_device)

    def gradients(self) -> Verdict:
        sandbox = self._sandbox()
        trained = {n: p for n, p in sandbox.task.named_parameters() if p.requires_grad}
        missing, still, applied = dict(trained), dict(trained), False
        for number in _within(_SEARCH_SECONDS, _SEARCH_STEPS, least=_STEPS):
            if sandbox.take(number).applied:
                applied = True
                missing = {n: p for n, p in missing.items() if p.grad is None}
                still = {n: p for n, p in still.items() if p.grad is None or _is_zero(p.grad)}
            if number >= _STEPS and not (applied and still):
                break
        if not applied:
            return "fault", (
                f"None of the first {number} steps is finite. {diagnose(sandbox, 1) or ''} Look "
                "for a division by zero, or a logarithm or root of zero."
            )
        self.runs, optimised = True, set(sandbox.state.optimizer.parameters)
        if missing:
            return "fault", (
                f"{some(missing)} got no gradient in {number} steps. Use them in the loss, "
                "remove them, or freeze them with requires_grad_(False)."
            )
        if forgotten := [name for name, p in trained.items() if p not in optimised]:
            return "fault", (
                f"{some(forgotten)} would never be updated. Add them to parameter_groups(), or "
                "freeze them."
            )
        if loose := _unregistered(sandbox.task):
            return "fault", (
                f"The weights in {some(loose)} get a gradient, but are neither updated nor saved. "
                "Keep them in an nn.ModuleList, nn.ModuleDict or nn.Parameter."
            )
        if still:
            return "warning", (
                f"The gradient of {some(still)} was zero in all {number} steps. Look for a "
                "dead activation or a factor of zero."
            )
        return "ok", f"All {len(trained)} trained tensors get a gradient."

    def validation(self) -> Verdict:
        task, train, val = self._start(self._config)
        evaluators = Evaluators.of(task, val, replace(self._runtime, workers=0), World())
        with StepSandbox(task, train, self._runtime).state.evaluating():
            try:
                for evaluator in evaluators.values():
                    evaluator.predict_alone(evaluator.batch_size)
            except Exception as error:
                if is_out_of_memory(error) or not overrides(task, "augment"):
                    raise
                return "fault", (
                    f"{explain(error, 'Fix that.')} Note that validation does not run augment. "
                    f"{_NOISE_FROM_THE_DATASET}"
                )
            rehearse_validation(task, evaluators, World())
        return "ok", "A validation is predicted, scored and written, as far as the task has one."

    def settings(self, of_the_run: Config) -> Verdict:
        """What `train` would warn of."""
        task, train, _ = self._start(of_the_run)
        microbatch = None if of_the_run.microbatch == "auto" else of_the_run.microbatch
        runtime = replace(self._runtime, microbatch=microbatch, passes=of_the_run.optimizer.passes)
        sandbox = StepSandbox(task, train, runtime)
        schedule_of(task, sandbox.feed.steps_per_epoch)
        found = " ".join(cautions(sandbox.step, sandbox.feed))
        return ("warning", found) if found else ("ok", "No setting is overruled.")

    def splitting(self) -> Verdict:
        task, train, _ = self._start(self._config)
        if (groups := self._config.batch_size // task.group_size) < 2:
            return "ok", "A batch is one group, which is never split."
        microbatch, tolerance = -(-groups // 3) * task.group_size, _tolerance(task)
        # Parts that are collated alone would get other draws, whatever the loss.
        cut = collates_randomly(task, train)
        if cut and not _has_only_rows(self._sandbox().feed.pop(1)):
            return "warning", (
                "Cannot tell, since collate draws random numbers. Draw them in the dataset's "
                "__getitem__."
            )
        for quiet in _QUIET:
            with suppress(Exception):  # The model has no loss in this mode.
                whole = self._gradient(1, quiet)
                if _distance(whole, self._gradient(1, quiet, masks=2)) <= tolerance:
                    break
        else:
            return "warning", (
                "Cannot tell, since the gradient is random or not finite even with dropout off. "
                f"{_NOISE_FROM_THE_DATASET} In augment, draw only from its rng."
            )
        change = 0.0
        for number in _within(_SPLIT_SECONDS, _SPLIT_BATCHES):
            whole = whole if number == 1 else self._gradient(number, quiet)
            if not whole.isfinite().all():
                continue
            try:
                in_parts = self._gradient(number, quiet, microbatch, cut=cut)
            except Exception as error:
                return "fault", explain(error, _PART_FAILS)
            if (change := max(change, _distance(whole, in_parts))) > tolerance:
                return "fault", _split_fault(change, task.whole_batch_loss)
        return "ok", f"Splitting the batch changes the gradient by {change:.0e} of its norm."

    def _gradient(
        self,
        number: int,
        quiet: _Quiet,
        microbatch: int | None = None,
        masks: int = 1,
        cut: bool = False,
    ) -> Tensor:
        """Of a step's batch at the first weights. `masks` seeds whatever dropout is left.

        With `cut`, the microbatches are rows of the whole batch.
        """
        sandbox = self._sandbox(optimizer={"sam_rho": 0.0, "clip_norm": None})
        # An earlier phase's update would magnify the rounding in a later one's gradient.
        sandbox.step.schedule = sandbox.shaped(lambda _: 0)
        whole = sandbox.feed.pop(number).microbatches[0] if cut else None
        sandbox.feed.divide(microbatch)
        batch = sandbox.feed.pop(number)
        if cut:
            spans = sandbox.feed.split.of_microbatches(0)
            parts = [map_tensors(itemgetter(slice(*span)), whole) for span in spans]
            batch = batch._replace(microbatches=parts)
        for module in filter(quiet, sandbox.task.modules()):
            module.training = False
        batch = sandbox.step.prepare(number, batch)
        sandbox.step.seeds.begin(masks)
        # cuDNN rounds to TF32, and its recurrent layers have no gradient in eval mode.
        with torch.backends.cudnn.flags(enabled=False):
            sandbox.step.compute(batch)
        parameters = sandbox.state.optimizer.parameters
        found = [torch.zeros_like(p) if p.grad is None else p.grad.to_dense() for p in parameters]
        return torch.cat([gradient.flatten() for gradient in found])

    def capture(self) -> Verdict:
        sandbox = self._sandbox(on_device=True)
        on_host = plain_tensors(sandbox.task)
        sandbox.take(1)  # A first step may set things up once, as it does in a rehearsal.
        if reason := find_obstacle(sandbox.step, sandbox.feed, 2, on_host):
            return "warning", f"On a GPU the step would run without a CUDA graph: {reason}."
        return "ok", "Nothing was found that keeps the step from being one CUDA graph."

    def overfit(self, steps: int | None) -> Verdict:
        """Without `steps`, only until the loss has halved or a few seconds are up."""
        sandbox, losses = self._sandbox(), []
        if len(sandbox.state.optimizer.phases) > 1:
            return "ok", "Not tried, since phases may work against each other."
        brief = _within(_OVERFIT_SECONDS, _OVERFIT_STEPS)
        for _ in progress(range(steps), "Overfitting") if steps else brief:
            losses.append(float(sandbox.step.run(1, sandbox.feed.copy(1)).loss))
            halved = losses[-1] <= losses[0] - abs(losses[0]) / 2
            if halved and not steps:
                break
        change = f"from {losses[0]:.4g} to {losses[-1]:.4g}"
        text = f"On one batch the loss went {change} in {len(losses)} steps."
        if halved:
            return "ok", text
        if not steps and len(losses) < _OVERFIT_STEPS:
            return "warning", (
                f"{text} That was all the time that a quick check has, and too few steps to tell. "
                f"--overfit {_OVERFIT_STEPS} goes on."
            )
        return "warning", (
            f"{text} If --overfit with more steps does not halve it either, look at optimizer.lr, "
            "the labels and the loss."
        )


def _within(seconds: float, most: int, least: int = 1) -> Iterator[int]:
    """Counts from 1 for as long as there is time."""
    deadline = time.monotonic() + seconds
    for number in range(1, most + 1):
        yield number
        if number >= least and time.monotonic() > deadline:
            return


def _has_only_rows(batch: LocalBatch) -> bool:
    rows = (batch.sizes[0],)
    return all(isinstance(x, Tensor) and x.shape[:1] == rows for x in leaves(batch.microbatches))


def _tolerance(task: Task) -> float:
    """Weights that are stored in half precision round by more."""
    types = {p.dtype for p in task.parameters() if p.is_floating_point()}
    return max([_SPLIT_TOLERANCE, *(4 * torch.finfo(dtype).eps for dtype in types)])


def _is_zero(gradient: Tensor) -> bool:
    return not gradient.to_dense().any()


def _unregistered(task: Task) -> list[str]:
    """Attributes, such as a plain list of layers, with weights that the task does not know of."""
    known, found = set(task.parameters()), []
    for name, value in attributes(task):
        held = tree_leaves(value)
        weights = [x for x in held if isinstance(x, Tensor) and x.is_leaf]
        weights += [p for x in held if isinstance(x, nn.Module) for p in x.parameters()]
        if any(weight.grad is not None and weight not in known for weight in weights):
            found.append(name)
    return found


def _distance(reference: Tensor, other: Tensor) -> float:
    """As a share of the reference's norm. Infinite if either is not finite."""
    share = (other - reference).norm() / reference.norm().clamp_min(1e-30)
    return float(share.nan_to_num(torch.inf, torch.inf))


def _split_fault(change: float, whole_batch_loss: bool) -> str:
    effect = f"changes the gradient by {change:.1%}"
    if change == torch.inf:
        effect = "makes the gradient non-finite"
    fix = (
        "If the loss couples samples, set whole_batch_loss = True. If it is a mean over tokens, a "
        'mask or class weights, return that denominator as "weight". If it is a sum, make it a '
        "mean. If samples are mixed, set group_size and mix only within those groups."
    )
    if whole_batch_loss:
        fix = (
            "Only `loss` sees the whole batch. If `forward` or `augment` mixes samples, set "
            "group_size and mix only within those groups."
        )
    return f"Splitting the batch {effect}, so microbatches and processes would too. {fix}"
