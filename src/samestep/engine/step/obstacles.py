"""Tells, on any device, why a step could not be replayed as a CUDA graph.

A graph repeats the operations of one step with the same shapes and host values. So two different
steps must dispatch the very same operations, read nothing back, and leave Python's state alone.
"""

import traceback
from collections.abc import Callable
from itertools import zip_longest
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from samestep._torch import TorchDispatchMode, tree_leaves
from samestep.engine.step.attributes import attributes, changed, snapshot
from samestep.engine.step.step import Step
from samestep.loading.feed import Feed

_READS = {"_local_scalar_dense", "is_nonzero", "equal", "allclose", "_pack_padded_sequence"}
_DATA_SHAPED = {
    "nonzero",
    "masked_select",
    "bincount",
    "_unique2",
    "unique_dim",
    "unique_consecutive",
}
_CHECKED = {"_linalg_check_errors", "_linalg_svd", "_linalg_eigh", "linalg_eig"}
_INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}
_COPIES_TO_HOST = {Tensor.tolist, Tensor.numpy, Tensor.cpu, Tensor.__array__, Tensor.__repr__}
_DRAWS = {torch.rand, torch.randn, torch.randint, torch.randperm}
_FROM_HOST = {torch.tensor, torch.as_tensor}
_NOT_THE_TASK = (str(Path(torch.__file__).parent), str(Path(__file__).parents[1]))


def find_obstacle(step: Step, feed: Feed, first: int) -> str | None:
    """Takes the step `first` and the next for real, and returns the first obstacle seen."""
    if not step.state.optimizer.built_in:
        return "the task's own optimiser may keep state on the host; optimizer.name's do not"
    for leaf in tree_leaves(feed.peek(first).microbatches):
        if not (leaf is None or isinstance(leaf, Tensor | str | Path)):
            return (
                f"the batch holds a Python {type(leaf).__name__}, which a graph would never "
                "renew; make it a tensor"
            )
    task, traces = step.state.task, []
    for number in (first, first + 1):
        batch = step.prepare(number, feed.copy(number))
        before, held = snapshot(task, tensors=False), dict(attributes(task))
        with _Operations(held) as operations, _Calls(operations), step.seeds.watching() as draws:
            step.compute(batch)
        if operations.problem:
            return operations.problem
        # A graph would go on reading the old tensor. One that is only written does no harm.
        replaced = [n for n, v in attributes(task) if n in operations.read and v is not held[n]]
        if names := changed(before, snapshot(task, tensors=False)) + replaced:
            return f"the step changes the Python attribute {names[0]}; keep it in a buffer"
        if any(draws):
            return (
                "the step draws from Python's or NumPy's generator; use torch's, or augment's rng"
            )
        traces.append(operations.trace)
    for first, second in zip_longest(*traces, fillvalue=("nothing", (), "the step's end")):
        if first[:2] != second[:2]:
            return (
                f"two steps differ at {first[2]}: one runs {first[0]}{first[1]}, the next "
                f"{second[0]}{second[1]}; keep shapes fixed and branch with torch.where"
            )
    return None


def _place() -> str:
    """The innermost line of the task's own code."""
    for frame, line in traceback.walk_stack(None):
        if not frame.f_code.co_filename.startswith(_NOT_THE_TASK):
            return f"{Path(frame.f_code.co_filename).name}:{line}"
    return "an unknown place"


def _describe(value: Any) -> Any:
    if isinstance(value, Tensor):
        return tuple(value.shape)
    return repr(value) if isinstance(value, int | float) else type(value).__name__


class _Operations(TorchDispatchMode):
    def __init__(self, held: dict[str, Any]) -> None:
        super().__init__()
        self._names = {id(value): n for n, value in held.items() if isinstance(value, Tensor)}
        self.read: set[str] = set()
        """The names of those `held` tensors that an operation took."""
        self.trace: list[tuple[str, tuple[Any, ...], str]] = []
        self.problem: str | None = None
        self.excused = False

    def report(self, what: str) -> None:
        if not self.excused:
            self.problem = self.problem or f"{_place()} {what}"

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func.overloadpacket.__name__
        if name in _READS:
            self.report("reads a tensor on the host, as item() and `if` do; keep it a tensor")
        elif name in _CHECKED:
            self.report("checks a factorisation on the host; use an _ex form, as linalg.inv_ex")
        elif _is_shaped_by_data(name, args, kwargs or {}):
            self.report(
                "makes a tensor whose shape depends on the data; multiply by a mask instead"
            )
        elif name == "lift_fresh" and args[0].ndim:
            self.report("makes a tensor from host values; keep it in a buffer")
        inputs = tree_leaves((args, kwargs))
        self.read.update(self._names[id(x)] for x in inputs if id(x) in self._names)
        self.trace.append((name, tuple(map(_describe, inputs)), _place()))
        return func(*args, **(kwargs or {}))


def _is_shaped_by_data(name: str, args: Any, kwargs: dict[str, Any]) -> bool:
    if name in _INDEXING:
        return any(index is not None and index.dtype == torch.bool for index in args[1])
    return name in _DATA_SHAPED or (name == "repeat_interleave" and "output_size" not in kwargs)


class _Calls(TorchFunctionMode):
    """Sees the transfers that, on a CPU, never reach the dispatcher."""

    def __init__(self, operations: _Operations) -> None:
        super().__init__()
        self._operations = operations

    def __torch_function__(
        self, func: Callable, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        words = [arg for arg in (*args, *kwargs.values()) if isinstance(arg, str)]
        if func in _COPIES_TO_HOST or (func is Tensor.to and "cpu" in words):
            self._operations.report("copies a tensor to the host; leave it on the device")
        if func in _DRAWS and kwargs.get("device") is None:
            self._operations.report("draws random numbers on the host; give it a device")
        to_device = func is Tensor.new_tensor or (func in _FROM_HOST and "device" in kwargs)
        if to_device and not isinstance(args[-1], Tensor):
            self._operations.report("makes a tensor from host values; use torch.full or a buffer")
        # Given the number of classes, one_hot reads its input only on a CPU, to check it.
        self._operations.excused = func is F.one_hot and len(args) + len(kwargs) > 1
        try:
            return func(*args, **kwargs)
        finally:
            self._operations.excused = False
