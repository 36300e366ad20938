"""Finds the sample and the layer at which a step goes non-finite."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import torch

from samestep._torch import BatchNorm
from samestep.checks.sandbox import StepSandbox
from samestep.engine.step.losses import read_loss
from samestep.loading.division import Span
from samestep.nested import tensors_in
from samestep.optim.groups import Phase

_Place = tuple[str, str, Any]  # The stage, the layer, and what tells it from other places there.

_METHODS = ("forward", "loss")
_STAGES = {
    "data": "The batch itself holds non-finite values",
    "forward": "The forward pass goes non-finite",
    "loss": "The model's outputs are finite, but the loss is not",
    "backward": "The loss is finite, but its gradient is not",
}


class Diagnosis(NamedTuple):
    """The place where a step first went non-finite."""

    stage: str
    """One of data, forward, loss and backward."""
    layer: str | None
    """A module's name, or "forward" or "loss" for the task's own code in that method."""
    rows: list[int]
    """Of the global batch. Empty if no sample in particular is to blame."""
    phase: str | None = None

    def __str__(self) -> str:
        place = f"{self.layer}()" if self.layer in _METHODS else f"the layer {self.layer}"
        stage = _STAGES[self.stage] + (f" in the phase {self.phase!r}" if self.phase else "")
        return f"{stage}{f', first seen in {place}' if self.layer else ''}."


def non_finite_rows(tree: Any, size: int) -> list[int] | None:
    """None if all is finite. Empty if what is not has no row for each of `size` samples."""
    floats = (t.detach().to_dense() for t in tensors_in(tree) if t.is_floating_point())
    if not (bad := [t for t in floats if not t.isfinite().all()]):
        return None
    masks = [~t.isfinite().reshape(size, -1).all(1) for t in bad if t.ndim and len(t) == size]
    return torch.stack(masks).any(0).nonzero().flatten().tolist() if masks else []


def diagnose(sandbox: StepSandbox, number: int) -> Diagnosis | None:
    """The sandbox holds the state before step `number`. None if the step is finite this time."""
    before = sandbox.state.copy()
    watch = _WatchedStep(sandbox, number)
    if watch.result.applied:
        return None
    failed = (name for name, result in watch.result.phases.items() if not result.applied)
    phase = Phase(next(failed, None))
    # Masks of minus infinity and labels of NaN are no cause, and a sound step has them too.
    other = _WatchedStep(sandbox, number + 1)
    sandbox.state.load_state_dict(before)
    usual = other.seen if other.result.applied else {}
    seen = {place: rows for place, rows in watch.seen.items() if place not in usual} or watch.seen
    if not seen:  # Every gradient is finite, but their norm overflows.
        return Diagnosis("backward", None, [], phase.name)
    (stage, *_), rows = next(iter(seen.items()))
    layer = next((layer for kind, layer, _ in seen if kind != "data"), None)
    blamed = sorted(rows) or _rows_that_fail_alone(sandbox, number, phase)
    return Diagnosis(stage, layer, blamed, phase.name)


class _WatchedStep:
    """One step, taken with hooks that note in order each place that gives a non-finite value."""

    def __init__(self, sandbox: StepSandbox, number: int) -> None:
        self.seen: dict[_Place, set[int]] = {}
        """The rows affected."""
        self._spans = list(pairwise(accumulate(sandbox.feed.peek(number).sizes, initial=0)))
        self._whole_batch_loss = sandbox.task.whole_batch_loss
        self._passes, self._open = -1, list[str]()
        self._settled: set[_Place] = set()
        self._nodes: set[Any] = set()
        for span, batch in zip(self._spans, sandbox.augmented(number), strict=True):
            for entry, tensor in enumerate(tensors_in(batch)):
                self._note(("data", "", entry), span, tensor)
        with ExitStack() as self._hooks, self._watching_loss(sandbox):
            for name, module in sandbox.task.named_modules():
                enter, leave = partial(self._enter, name or "forward"), self._leave
                self._hooks.enter_context(module.register_forward_pre_hook(enter))
                self._hooks.enter_context(module.register_forward_hook(leave, always_call=True))
            self.result = sandbox.take(number)

    @contextmanager
    def _watching_loss(self, sandbox: StepSandbox) -> Iterator[None]:
        plain: Callable[..., Any] = sandbox.step.gradients.loss

        def loss(*arguments: Any) -> Any:
            self._enter("loss", None, ())
            returned = plain(*arguments)
            read = read_loss(returned)
            self._leave(None, (), None if read.weight == 0 else read.value)
            return returned

        sandbox.step.gradients.loss = loss
        try:
            yield
        finally:
            sandbox.step.gradients.loss = plain

    def _enter(self, layer: str, _module: Any, inputs: Any) -> None:
        if self._open:  # The inputs are the work of the layer that calls this one.
            self._inspect(inputs, f"into {layer}")
        elif layer == "forward":
            self._passes += 1
            if self._passes % len(self._spans) == 0:  # In SAM's second round, all rows are spoilt.
                self._settled = set(self.seen)
        self._open.append(layer)

    def _leave(self, _module: Any, _inputs: Any, output: Any) -> None:
        self._inspect(output, "out")
        self._open.pop()

    def _inspect(self, values: Any, where: str) -> None:
        """Also claims the backward operations behind `values` that no layer has claimed yet."""
        stage, layer = self._open[0], self._open[-1]
        if stage not in _METHODS:  # A layer run by augment, or again by activation checkpointing.
            return
        span = self._spans[self._passes % len(self._spans)]
        if stage == "loss" and self._whole_batch_loss:
            span = 0, self._spans[-1][1]
        self._note((stage, layer, where), span, values)
        nodes = [tensor.grad_fn for tensor in tensors_in(values)]
        while nodes:
            if (node := nodes.pop()) is not None and node not in self._nodes:
                self._nodes.add(node)
                note = partial(self._note, ("backward", layer, node.name()), span)
                self._hooks.enter_context(node.register_hook(note))
                nodes += [earlier for earlier, _ in node.next_functions]

    def _note(self, place: _Place, span: Span, values: Any, *_: Any) -> None:
        rows = non_finite_rows(values, span[1] - span[0])
        if rows is not None and place not in self._settled:
            self.seen.setdefault(place, set()).update(span[0] + row for row in rows)


def _rows_that_fail_alone(sandbox: StepSandbox, number: int, phase: Phase) -> list[int]:
    task, size, rows = sandbox.task, sandbox.task.group_size, list[int]()
    sandbox.feed.divide(size)
    for module in task.modules():
        if isinstance(module, BatchNorm):
            module.eval()
    for group, batch in enumerate([] if task.whole_batch_loss else sandbox.augmented(number)):
        task.zero_grad()
        with suppress(ValueError, RuntimeError):  # Not every task can run on so few samples.
            loss = read_loss(task.loss(task(batch, *phase.arguments), batch, *phase.arguments))
            loss.value.backward()
            spoilt = non_finite_rows([loss.value, *(p.grad for p in task.parameters())], 1)
            if spoilt is not None and loss.weight != 0:
                rows += range(group * size, (group + 1) * size)
    return rows
