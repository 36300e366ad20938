"""PyTorch's private names, and what differs between its versions. No other module has either.

`torch._foreach_*` is the exception: despite the underscore, PyTorch documents it.
"""

# ruff: noqa: F401

import ctypes
import os
import re
import sys
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch._utils import _flatten_dense_tensors as flatten_tensors
from torch._utils import _rebuild_tensor_v2, _rebuild_tensor_v3
from torch._utils import _unflatten_dense_tensors as unflatten_tensors
from torch.nn.modules.batchnorm import _BatchNorm as BatchNorm
from torch.nn.modules.conv import _ConvNd as Convolution
from torch.nn.modules.dropout import _DropoutNd as Dropout
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.data._utils import signal_handling
from torch.utils.data._utils.collate import default_collate_fn_map as collate_functions

fused_adam, fused_adamw, fused_sgd = torch._fused_adam_, torch._fused_adamw_, torch._fused_sgd_

TENSOR_BUILDERS: dict[str, Callable[..., Any]] = {
    "torch._utils._rebuild_tensor_v2": _rebuild_tensor_v2,
    "torch._utils._rebuild_tensor_v3": _rebuild_tensor_v3,
    "torch._utils._rebuild_parameter": lambda tensor, *_: tensor,
    "torch._utils._rebuild_parameter_with_state": lambda tensor, *_: tensor,
}
"""By the names under which `torch.save` pickles a dense tensor."""

UPLOADS_ASSIGNED_NUMBERS = torch.__version__ < "2.15.0a0"
"""Whether `x[rows] = 0.0` makes a host tensor of the number, and copies that to the device."""


def own_buffers(module: nn.Module) -> dict[str, Tensor | None]:
    """The module's live table of buffers, without those of its children."""
    return module._buffers


def own_parameters(module: nn.Module) -> dict[str, nn.Parameter | None]:
    """The module's live table of parameters, without those of its children."""
    return module._parameters


def forward_hooks(module: nn.Module) -> list[dict[int, Any]]:
    """The module's live tables of hooks: those before a call, and those after it."""
    return [module._forward_pre_hooks, module._forward_hooks]


def own_rows(value: Any) -> Any:
    """This rank's part of a DTensor, in the same memory. Anything else is returned as it is."""
    return getattr(value, "_local_tensor", value)


def unsaved_buffer_names(module: nn.Module) -> set[str]:
    return module._non_persistent_buffers_set


def forget_weights(module: nn.Module) -> None:
    """Take the layers and tensors out of a shallow copy, leaving the original's alone."""
    vars(module).update(_modules={}, _parameters={}, _buffers={})


def is_in_place(operator: Any) -> bool:
    return bool(operator._schema.is_mutable)


def stored_indices(sparse: Tensor) -> Tensor:
    """The indices of a sparse tensor, without adding up those that repeat."""
    return sparse._indices()


def stored_values(sparse: Tensor) -> Tensor:
    """The values of a sparse tensor, in a form that may be changed in place."""
    return sparse._values()


def is_view(tensor: Tensor) -> bool:
    return tensor._base is not None


def version_of(tensor: Tensor) -> int:
    """A number that grows with each change in place."""
    return 0 if tensor.is_inference() else tensor._version


def module_versions(state: Any) -> dict[str, Any]:
    """What a `state_dict` carries beside its entries, by the modules' dotted names."""
    return getattr(state, "_metadata", {})


def with_module_versions(state: Mapping[str, Any], versions: dict[str, Any]) -> dict[str, Any]:
    marked: Any = OrderedDict(state)
    marked._metadata = versions
    return marked


@contextmanager
def as_if_alone() -> Iterator[None]:
    """Hide the process group from a task's code that the other ranks are not running too.

    Libraries such as torchmetrics would otherwise wait for them.
    """
    if not (dist.is_available() and dist.is_initialized()):
        yield
        return
    group, dist.group.WORLD = dist.group.WORLD, None
    try:
        yield
    finally:
        dist.group.WORLD = group


@contextmanager
def as_if_rank(rank: int, size: int) -> Iterator[None]:
    """Let a task's code believe that it is one of several processes. Collectives do nothing."""
    from unittest.mock import patch

    from torch.testing._internal.distributed.fake_pg import FakeStore

    hook = sys.excepthook  # PyTorch wraps it, to put the rank before each line.
    with patch.dict(os.environ, RANK=str(rank), WORLD_SIZE=str(size)):
        dist.init_process_group("fake", rank=rank, world_size=size, store=FakeStore())
        try:
            yield
        finally:
            dist.destroy_process_group()
            sys.excepthook = hook


def silence_uncaptured_warning(optimizer: torch.optim.Optimizer) -> None:
    """PyTorch warns that a capturable optimiser is slow outside a graph. A fused one is not."""
    optimizer._warned_capturable_if_run_uncaptured = True


def keeping_state_dtypes() -> AbstractContextManager[None]:
    """From 2.16 on, an optimiser can load its state without a cast, and warns if it casts."""
    return getattr(torch.optim, "preserve_state_dtype_on_load", nullcontext)()


def register_generator(graph: "torch.cuda.CUDAGraph", generator: torch.Generator) -> None:
    """From 2.14 on, a capture finds its generators by itself, and this call is deprecated."""
    if torch.__version__ < "2.14.0a0":
        graph.register_generator_state(generator)


def collectives_begun(group: Any) -> int:
    """How many collectives this process has begun in a process group, finished or not."""
    return int(group._get_sequence_number_for_group())


def workers_of(iterator: Any) -> list[Any]:
    """The processes behind a DataLoader's iterator."""
    return list(iterator._workers)


def watch_workers(iterator: Any) -> None:
    """Raise if a DataLoader's worker has died, and from now on as soon as one does.

    That error comes from a handler of SIGCHLD, and so out of whichever line is running.
    """
    if workers := getattr(iterator, "_workers", None):
        iterator._worker_pids_set = True
        signal_handling._set_worker_pids(id(iterator), tuple(worker.pid for worker in workers))
        signal_handling._error_if_any_worker_fails()


def unwatch_workers(iterator: Any) -> None:
    """PyTorch watches a new iterator's workers until they are shut down."""
    if getattr(iterator, "_worker_pids_set", False):
        signal_handling._remove_worker_pids(id(iterator))
        iterator._worker_pids_set = False


def shut_down_workers(iterator: Any) -> list[Any]:
    """Ask a DataLoader's worker processes to end, and return them."""
    iterator._shutdown_workers()
    return list(iterator._workers)


def openmp() -> Any:
    """The OpenMP that PyTorch runs on, as a C library with GNU's interface. None without one."""
    library = ctypes.CDLL(torch._C.__file__)
    return library if hasattr(library, "GOMP_parallel") else None


def default_compile_cache() -> str:
    from torch._inductor.runtime.cache_dir_utils import default_cache_dir

    return default_cache_dir()


def is_compile_error(error: BaseException) -> bool:
    """Also the one that compiled code raises when it is differentiated twice."""
    from torch._dynamo.exc import TorchDynamoException

    twice = isinstance(error, RuntimeError) and re.search("double backward|donated buf", str(error))
    return isinstance(error, TorchDynamoException) or bool(twice)
