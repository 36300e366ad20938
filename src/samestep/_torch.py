"""PyTorch's private names, and what differs between its versions. No other module has either.

`torch._foreach_*` is the exception: despite the underscore, PyTorch documents it.
"""

# ruff: noqa: F401

from typing import Any

import torch
from torch import Tensor, nn
from torch._utils import _flatten_dense_tensors as flatten_tensors
from torch._utils import _unflatten_dense_tensors as unflatten_tensors
from torch.nn.modules.batchnorm import _BatchNorm as BatchNorm
from torch.nn.modules.conv import _ConvNd as Convolution
from torch.nn.modules.dropout import _DropoutNd as Dropout
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map, tree_map_only, tree_unflatten

fused_adam, fused_adamw, fused_sgd = torch._fused_adam_, torch._fused_adamw_, torch._fused_sgd_


def own_buffers(module: nn.Module) -> dict[str, Tensor | None]:
    """The module's live table of buffers, without those of its children."""
    return module._buffers


def unsaved_buffer_names(module: nn.Module) -> set[str]:
    return module._non_persistent_buffers_set


def forget_weights(module: nn.Module) -> None:
    """Take the layers and tensors out of a shallow copy, leaving the original's alone."""
    vars(module).update(_modules={}, _parameters={}, _buffers={})


def is_in_place(operator: Any) -> bool:
    return bool(operator._schema.is_mutable)


def stored_values(sparse: Tensor) -> Tensor:
    """The values of a sparse tensor, in a form that may be changed in place."""
    return sparse._values()


def silence_uncaptured_warning(optimizer: torch.optim.Optimizer) -> None:
    """PyTorch warns that a capturable optimiser is slow outside a graph. A fused one is not."""
    optimizer._warned_capturable_if_run_uncaptured = True


def register_generator(graph: "torch.cuda.CUDAGraph", generator: torch.Generator) -> None:
    """From 2.14 on, a capture finds its generators by itself, and this call is deprecated."""
    if torch.__version__ < "2.14.0a0":
        graph.register_generator_state(generator)


def shut_down_workers(iterator: Any) -> list[Any]:
    """Ask a DataLoader's worker processes to end, and return them."""
    iterator._shutdown_workers()
    return list(iterator._workers)


def default_compile_cache() -> str:
    from torch._inductor.runtime.cache_dir_utils import default_cache_dir

    return default_cache_dir()


def is_compile_error(error: BaseException) -> bool:
    from torch._dynamo.exc import TorchDynamoException

    return isinstance(error, TorchDynamoException)
