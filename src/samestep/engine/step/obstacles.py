"""Tells, on any device, why a step could not be replayed as a CUDA graph.

A graph repeats the operations of one step with the same shapes and host values. So two different
steps must dispatch the very same operations, move nothing between the host and the device, read
no text, and leave Python's state alone.
"""

import traceback
from collections.abc import Callable, Iterable
from itertools import zip_longest
from pathlib import Path, PurePath
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from samestep.engine.batches import moves_itself
from samestep.engine.step.attributes import attributes, changed, held_tensors, snapshot
from samestep.engine.step.step import Step
from samestep.engine.step.tracing import Trace, place_in_task
from samestep.loading.feed import Feed
from samestep.loading.reading import LocalBatch
from samestep.nested import leaves, map_leaves

_READS_TEXT = "reads text of the batch, which a graph would never renew; make it a tensor"


def find_obstacle(step: Step, feed: Feed, first: int, on_host: Iterable[Tensor] = ()) -> str | None:
    """Takes the step `first` and the next for real, and returns the first obstacle seen.

    On a CPU, `on_host` are the task's tensors that would stay on the host beside a GPU.
    """
    if not step.state.optimizer.is_fused:
        return "Muon or the task's own optimiser may use the host; optimizer.name's do not"
    if rare := [phase.name for phase in step.state.optimizer.phases if phase.every > 1]:
        return f"the phase {rare[0]!r} runs in only some steps"
    if any(parameter.is_complex() for parameter in step.state.task.parameters()):
        return "the fused optimisers take no complex weights"
    if any(buffer.layout != torch.strided for buffer in step.state.task.buffers()):
        return "the model has a sparse buffer"
    for leaf in leaves(feed.peek(first).microbatches, moves_itself):
        is_empty = leaf is None or (isinstance(leaf, dict | list | tuple) and not leaf)
        if not (is_empty or isinstance(leaf, Tensor | str | Path)):
            return (
                f"the batch holds a Python {type(leaf).__name__}, which a graph would never "
                "renew; make it a tensor"
            )
    one, other = (Trace(step.state.task, on_host) for _ in range(2))
    if reason := _traced(step, step.prepare(first, feed.copy(first)), one):
        return reason
    if reason := _traced_without_text(step, step.prepare(first + 1, feed.copy(first + 1)), other):
        return reason
    end = ("nothing", (), "the step's end")
    for this, that in zip_longest(one.operations, other.operations, fillvalue=end):
        if this[:2] != that[:2]:
            return (
                f"two steps differ at {this[2]}: one runs {this[0]}{this[1]}, the next "
                f"{that[0]}{that[1]}; keep shapes fixed and branch with torch.where"
            )
    return None


def _traced(step: Step, batch: LocalBatch, trace: Trace) -> str | None:
    task = step.state.task
    before, held = snapshot(task, tensors=False), dict(attributes(task))
    addresses = _addresses(task)
    with trace.recording(), step.seeds.watching() as draws:
        step.compute(batch)
    if trace.problem:
        return trace.problem
    if moved := changed(addresses, _addresses(task)):
        return f"the step gives {moved[0]} new memory, as `.data =` does; change it with copy_()"
    # A graph would go on reading the old tensor. One that is only written does no harm.
    replaced = [n for n, v in attributes(task) if v is not held.get(n) and trace.read(held.get(n))]
    if names := changed(before, snapshot(task, tensors=False)) + replaced:
        return (
            f"the step changes the Python attribute {names[0]}; keep it in a buffer, or in place "
            "of a generator use torch's global one"
        )
    for name, value in attributes(task):
        # Its autograd nodes would tie the capture to the stream of an earlier step.
        if any(tensor.grad_fn is not None for tensor in held_tensors(value)):
            return f"the step keeps a tensor with its autograd history in {name}; detach() it"
    if any(draws):
        return "the step draws from Python's or NumPy's generator; use torch's, with device="
    return None


def _addresses(task: nn.Module) -> dict[str, int]:
    return {name: t.data_ptr() for name, t in (*task.named_parameters(), *task.named_buffers())}


def _traced_without_text(step: Step, batch: LocalBatch, trace: Trace) -> str | None:
    """Comparing two steps would miss a use of text whose values happen to be the same in both."""
    if not any(isinstance(leaf, str | PurePath) for leaf in leaves(batch.microbatches)):
        return _traced(step, batch, trace)

    def hidden(leaf: Any) -> Any:
        is_text = isinstance(leaf, str | PurePath)
        return _HiddenText(type(leaf), lambda: trace.report(_READS_TEXT)) if is_text else leaf

    microbatches = map_leaves(hidden, batch.microbatches)
    try:
        return _traced(step, batch._replace(microbatches=microbatches), trace)
    except (TypeError, ValueError) as error:  # Code in C asks an object for nothing but its type.
        frames = reversed(list(traceback.walk_tb(error.__traceback__)))
        return trace.problem or f"{place_in_task(frames)} {_READS_TEXT}"


class _HiddenText:
    """A stand-in for a `str` or a `Path` that can be passed around, and fails at any other use."""

    def __init__(self, kind: type, on_use: Callable[[], None]) -> None:
        self._kind, self._on_use = kind, on_use

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return self._kind

    def _use(self, *_arguments: Any) -> NoReturn:
        self._on_use()
        raise TypeError("the batch's text is hidden")

    def __getattr__(self, name: str) -> NoReturn:
        getattr(self._kind, name)  # Probing for what text does not have is no use of it.
        self._use()

    __eq__ = __hash__ = __len__ = __getitem__ = __str__ = __repr__ = __format__ = _use
