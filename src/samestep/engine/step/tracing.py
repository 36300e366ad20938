"""Records a step's operations, and notices those that a CUDA graph cannot repeat."""

import sys
import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import FrameType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from samestep._torch import UPLOADS_ASSIGNED_NUMBERS, TorchDispatchMode, is_in_place, tree_leaves
from samestep.engine.step.attributes import attributes, held_tensors
from samestep.task import Task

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
_MOVES = {Tensor.to, Tensor.cuda, Tensor.type_as, torch.as_tensor}
_NOT_THE_TASK = (str(Path(torch.__file__).parent), str(Path(__file__).parents[1]))
_UPLOADS = "copies from the host to the device; make that tensor with device=, or keep a buffer"


def place_in_task(frames: Iterable[tuple[FrameType, int]]) -> str:
    """The first line of the task's own code, among frames that run from the innermost outwards."""
    for frame, line in frames:
        package = frame.f_globals.get("__name__", "").partition(".")[0]
        is_ours = frame.f_code.co_filename.startswith(_NOT_THE_TASK)
        if not (is_ours or package in sys.stdlib_module_names):
            return f"{Path(frame.f_code.co_filename).name}:{line}"
    return "an unknown place"


class Trace:
    """The operations of one step, and the first that would make a graph wrong.

    On a CPU it works out which tensors would be on the host if the task were on a GPU: `on_host`,
    those made without naming a device, and whatever is computed from such alone.
    """

    def __init__(self, task: Task, on_host: Iterable[Tensor]) -> None:
        self.operations: list[tuple[str, tuple[Any, ...], str]] = []
        """The name, the shapes and numbers given, and the line."""
        self.problem: str | None = None
        self.excused = False
        self._task, self._on_gpu = task, task.step.is_cuda
        self._on_host = {id(tensor): tensor for tensor in on_host}
        self._held: dict[int, Tensor] = {}
        self._read: set[int] = set()

    @contextmanager
    def recording(self) -> Iterator[None]:
        self._held = {id(t): t for _, value in attributes(self._task) for t in held_tensors(value)}
        with _Operators(self), _Calls(self):
            yield

    def report(self, what: str) -> None:
        if not self.excused:
            self.problem = self.problem or f"{place_in_task(traceback.walk_stack(None))} {what}"

    def note(self, name: str, inputs: list[Any]) -> None:
        self._read.update(id(x) for x in inputs if self.holds(x))
        place = place_in_task(traceback.walk_stack(None))
        self.operations.append((name, tuple(map(_describe, inputs)), place))

    def holds(self, value: Any) -> bool:
        """Whether this is a tensor that the task had in an attribute before the step."""
        return id(value) in self._held

    def read(self, held: Any) -> bool:
        return id(held) in self._read

    def is_on_host(self, tensor: Tensor) -> bool:
        return tensor.is_cpu if self._on_gpu else id(tensor) in self._on_host

    def put_on_host(self, tensors: Any) -> None:
        self._on_host |= {id(tensor): tensor for tensor in held_tensors(tensors)}


def _describe(value: Any) -> Any:
    if isinstance(value, Tensor):
        return tuple(value.shape)
    return repr(value) if isinstance(value, int | float) else type(value).__name__


class _Operators(TorchDispatchMode):
    """The part of a trace that sees each operator, also in the backward pass."""

    def __init__(self, trace: Trace) -> None:
        super().__init__()
        self._trace = trace

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        trace, name, kwargs = self._trace, func.overloadpacket.__name__, kwargs or {}
        inputs = tree_leaves((args, kwargs))
        on_host = [trace.is_on_host(x) for x in inputs if isinstance(x, Tensor)]
        if "c10d" in func.namespace:
            trace.report(
                "exchanges with other processes, which a graph cannot hold; let whole_batch_loss "
                'or the loss\'s "weight" do that'
            )
        elif name in _READS:
            trace.report(
                "reads a tensor on the host, as item() and `if` do; keep it a tensor, give "
                "one_hot its num_classes, and mask sequences instead of packing them"
            )
        elif name in _CHECKED:
            trace.report(
                "checks a factorisation on the host; use an _ex form, as linalg.inv_ex, or for "
                "svd and eig, which have none, set cuda_graph=false"
            )
        elif _is_shaped_by_data(name, args, kwargs):
            trace.report(
                "makes a tensor whose shape depends on the data; multiply by a mask instead"
            )
        elif name == "lift_fresh" and args[0].ndim:
            trace.report("makes a tensor from host values; keep it in a buffer")
        elif (name in _INDEXING or name == "copy_") and any(on_host) and not on_host[0]:
            trace.report(_UPLOADS)
        elif is_in_place(func) and any(on_host[:1]) and trace.holds(inputs[0]):
            trace.report("changes a tensor that stays on the host; keep it in a buffer")
        trace.note(name, inputs)
        result = func(*args, **kwargs)
        if name == "lift_fresh" and UPLOADS_ASSIGNED_NUMBERS:
            trace.put_on_host(result)
        return result


def _is_shaped_by_data(name: str, args: Any, kwargs: dict[str, Any]) -> bool:
    if name in _INDEXING:
        return any(index is not None and index.dtype == torch.bool for index in args[1])
    return name in _DATA_SHAPED or (name == "repeat_interleave" and "output_size" not in kwargs)


class _Calls(TorchFunctionMode):
    """The part of a trace that sees the transfers which, on a CPU, reach no operator."""

    def __init__(self, trace: Trace) -> None:
        super().__init__()
        self._trace = trace

    def __torch_function__(
        self, func: Callable, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        trace, kwargs = self._trace, kwargs or {}
        given = (*args, *kwargs.values())
        on_host = [trace.is_on_host(tensor) for tensor in held_tensors(given)]
        targets = [x for x in given if func is Tensor.to and isinstance(x, torch.device | str)]
        names_a_device = kwargs.get("device") is not None or func is Tensor.cuda or bool(targets)
        to_device = func is Tensor.new_tensor or (func in _FROM_HOST and names_a_device)
        if func in _COPIES_TO_HOST or "cpu" in targets:
            trace.report("copies a tensor to the host; leave it on the device")
        elif func in _DRAWS and not names_a_device:
            trace.report("draws random numbers on the host; give it a device")
        elif to_device and not any(isinstance(data, Tensor) for data in args[-1:]):
            trace.report("makes a tensor from host values; use torch.full or a buffer")
        elif func in _MOVES and any(on_host[:1]) and (names_a_device or not all(on_host)):
            trace.report(_UPLOADS)
        # Given the number of classes, one_hot reads its input only on a CPU, to check it.
        trace.excused = func is F.one_hot and len(given) > 1
        try:
            result = func(*args, **kwargs)
        finally:
            trace.excused = False
        if all(on_host) and not names_a_device:
            trace.put_on_host(result)
        return result
