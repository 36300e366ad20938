"""Finds the sample and the layer at which a step goes non-finite."""

from contextlib import ExitStack, suppress
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn

from samestep.engine.batches import tensors_in
from samestep.engine.losses import read_loss
from samestep.engine.workbench import Workbench


class Diagnosis(NamedTuple):
    stage: str | None
    """"data", "forward", "loss" or "backward"; None if the step was finite this time."""
    layer: str | None
    rows: list[int]
    """Of the global batch."""


def non_finite_rows(tree: Any, size: int) -> list[int] | None:
    """None if all is finite. Empty if what is not has no row for each of `size` samples."""
    bad = [t for t in tensors_in(tree) if t.is_floating_point() and not t.isfinite().all()]
    if not bad:
        return None
    masks = [~t.isfinite().reshape(size, -1).all(1) for t in bad if t.ndim and len(t) == size]
    return torch.stack(masks).any(0).nonzero().flatten().tolist() if masks else []


def diagnose(bench: Workbench, number: int) -> Diagnosis:
    """The bench holds the state before step `number`."""
    task, before, sizes = bench.task, bench.state.copy(), bench.read(number).sizes
    starts = [sum(sizes[:i]) for i in range(len(sizes))]
    parts = zip(bench.augmented(number), sizes, starts, strict=True)
    in_data = [start + row for b, size, start in parts for row in non_finite_rows(b, size) or ()]
    found: list[tuple[str, list[int]]] = []
    passes = 0

    def look(name: str, module: nn.Module, _inputs: Any, output: Any) -> None:
        nonlocal passes
        part = passes % len(sizes)
        if not found and (rows := non_finite_rows(output, sizes[part])) is not None:
            found.append((name or "forward", [starts[part] + row for row in rows]))
        passes += module is task

    with ExitStack() as hooks:
        for name, module in task.named_modules():
            hooks.enter_context(module.register_forward_hook(partial(look, name)))
        outcome = bench.take(number)
    if outcome.applied:
        return Diagnosis(None, None, [])
    layer, rows = found[0] if found else (None, [])
    stage = "data" if in_data else "forward" if found else "loss"
    if stage == "loss" and outcome.loss.isfinite():
        # The backward pass runs from the last layer to the first.
        spoilt = [n for n, p in task.named_parameters() if non_finite_rows(p.grad, 1) is not None]
        stage, layer = "backward", spoilt[-1].rpartition(".")[0] or spoilt[-1] if spoilt else None
    bench.state.load_state_dict(before)
    return Diagnosis(stage, layer, in_data or rows or _rows_that_fail_alone(bench, number))


def _rows_that_fail_alone(bench: Workbench, number: int) -> list[int]:
    task, size, rows = bench.task, bench.task.group_size, []
    bench.divide(size)
    for module in task.modules():
        if isinstance(module, nn.modules.batchnorm._BatchNorm):
            module.eval()
    for group, batch in enumerate([] if task.whole_batch_loss else bench.augmented(number)):
        task.zero_grad()
        with suppress(ValueError, RuntimeError):  # Not every task can run on so few samples.
            loss = read_loss(task.loss(task(batch), batch))
            loss.value.backward()
            spoilt = non_finite_rows([loss.value, *(p.grad for p in task.parameters())], 1)
            if spoilt is not None and (loss.weight is None or loss.weight != 0):
                rows += range(group * size, (group + 1) * size)
    return rows
