"""Computes each CUDA kernel's result with the CPU's kernel, in the same memory.

During a capture it computes nothing, but notes the kernels with their addresses and host values.
A replay runs the notes.
"""

import ctypes
import os

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode, _pop_mode

from simulated_gpu import runtime

_CPU, _HALVES = torch.device("cpu"), (torch.float16, torch.bfloat16)
_NO_KERNEL = {
    *("empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided", "_unsafe_view"),
    *("set_", "resize_", "record_stream", "is_pinned", "_has_compatible_shallow_copy_type"),
}
# These need a real driver even to start: cuBLAS, cuDNN, cuFFT, and kernels compiled at run time.
_LIBRARY = {"mm", "bmm", "addmm", "baddbmm", "mv", "addmv", "dot", "_fft_r2c", "_fft_c2r"}
_LIBRARY |= {"convolution", "convolution_backward"}
_SHAPED_BY_DATA = {"nonzero", "masked_select", "bincount", "histc", "_unique2", "unique_dim"}
_MASKED = {"index", "index_put", "index_put_", "_index_put_impl_"}

_notes = []  # The kernels of the capture that is under way.
_shapes = {}  # What each call of a library returns.
_computing = True


def computing(wanted):
    global _computing
    _computing = wanted
    torch.backends.cuda.enable_flash_sdp(not wanted)
    torch.backends.cuda.enable_mem_efficient_sdp(not wanted)


def _map(function, tree):
    if isinstance(tree, list | tuple):
        return [_map(function, item) for item in tree]
    if isinstance(tree, dict):
        return {key: _map(function, item) for key, item in tree.items()}
    return function(tree)


def _leaves(tree):
    found = []
    _map(found.append, tree)
    return found


def _on_host(value):
    """The same memory as a CPU tensor. Like a kernel's argument, it keeps nothing alive."""
    if isinstance(value, torch.device | torch.Generator):
        return _CPU if isinstance(value, torch.device) else None
    if not isinstance(value, Tensor):
        return value
    if not value.is_cuda:  # A scalar on the host travels by value.
        return value.clone() if value.ndim == 0 and _is_capturing() else value
    memory = value.untyped_storage()
    memory = torch._C._construct_storage_from_data_pointer(memory.data_ptr(), _CPU, memory.nbytes())
    layout = value.storage_offset(), value.shape, value.stride()
    return torch.empty(0, dtype=value.dtype).set_(memory, *layout)


def _is_capturing():
    return torch._C._cuda_isCurrentStreamCapturing()


def _philox(generator):
    """Draws from the real generator, and returns how a kernel would read its seed and offset."""
    state = (ctypes.c_uint64 * 4)()
    probe = torch.empty(1, device="cuda")
    runtime.sim_spy(state)
    try:
        probe.uniform_(generator=generator)
    finally:
        runtime.sim_spy(None)
    seed, offset, within, captured = state
    if not captured & 0xFF:
        return lambda: (seed, offset)
    read = ctypes.c_uint64.from_address
    return lambda: (read(seed).value, read(offset).value + within)


def _lstm_cell(from_input, from_hidden, cell, input_bias=None, hidden_bias=None):
    gates = from_input + from_hidden + (0 if input_bias is None else input_bias + hidden_bias)
    i, f, g, o = gates.chunk(4, 1)
    i, f, g, o = i.sigmoid(), f.sigmoid(), g.tanh(), o.sigmoid()
    cell = f * cell + i * g
    return o * cell.tanh(), cell, torch.cat([i, f, g, o], 1)


def _lstm_cell_backward(d_hidden, d_cell, before, after, gates, has_bias):
    (i, f, g, o), squashed = gates.chunk(4, 1), after.tanh()
    d_hidden = 0 if d_hidden is None else d_hidden
    d = d_hidden * o * (1 - squashed**2) + (0 if d_cell is None else d_cell)
    parts = d * g * i * (1 - i), d * before * f * (1 - f), d * i * (1 - g**2)
    d_gates = torch.cat([*parts, d_hidden * squashed * o * (1 - o)], 1)
    return d_gates, d * f, d_gates.sum(0) if has_bias else None


_STAND_INS = {
    "_thnn_fused_lstm_cell": _lstm_cell,
    "_thnn_fused_lstm_cell_backward_impl": _lstm_cell_backward,
    "_softmax": lambda x, axis, _: x.softmax(axis),
    "_log_softmax": lambda x, axis, _: x.log_softmax(axis),
    "_softmax_backward_data": lambda d, y, axis, _: y * (d - (d * y).sum(axis, keepdim=True)),
    "_log_softmax_backward_data": lambda d, y, axis, _: d - y.exp() * d.sum(axis, keepdim=True),
}


def _widened(value):
    return value.float() if isinstance(value, Tensor) and value.dtype in _HALVES else value


def _allocated_like(value):
    if not isinstance(value, Tensor):
        return value
    return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device="cuda")


def _launch(func, name, args, kwargs):
    """PyTorch's own CUDA code, which checks and allocates. Returns the outputs, not yet filled."""
    if name not in _LIBRARY:
        runtime.sim_dry(True)
        try:
            return func(*args, **kwargs)
        except RuntimeError as error:
            if "cuModuleLoadData" not in str(error):
                raise
            _LIBRARY.add(name)
        finally:
            runtime.sim_dry(False)
    runtime.sim_note(b"kernel")
    tensors = [x for x in _leaves((args, kwargs)) if isinstance(x, Tensor)]
    if any(x.ndim and not x.is_cuda for x in tensors):
        raise RuntimeError(f"Expected all tensors to be on the same device, in {name}")
    if len({x.dtype for x in tensors}) > 1:
        raise RuntimeError(f"Expected all tensors to have the same dtype, in {name}")
    if func._schema.is_mutable:
        return kwargs.get("out", args[0])
    key = func, *(_layout(x) for x in _leaves((args, kwargs)))
    if key not in _shapes:
        given = _map(lambda x: x.to("meta") if isinstance(x, Tensor) else x, (args, kwargs))
        _shapes[key] = func(*given[0], **given[1])
    return _as_returned(_map(_allocated_like, _shapes[key]))


def _layout(value):
    return (value.shape, value.stride(), value.dtype) if isinstance(value, Tensor) else value


def _as_returned(outputs):
    return tuple(outputs) if isinstance(outputs, list) else outputs


def _is_shaped_by_data(name, args):
    if name not in _MASKED:
        return name in _SHAPED_BY_DATA or name == "repeat_interleave"
    fills = name != "index" and len(args[1]) == 1 and args[2].numel() == 1 and args[2].is_cpu
    return not fills and any(i is not None and i.is_cuda and i.dtype == torch.bool for i in args[1])


class _Kernels(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        name, kwargs = func.overloadpacket.__name__, kwargs or {}
        devices = (getattr(x, "device", x) for x in _leaves((args, kwargs)))
        on_gpu = any(isinstance(d, torch.device) and d.type == "cuda" for d in devices)
        if any(kind.__name__ in ("DTensor", "AsyncCollectiveTensor") for kind in types):
            return NotImplemented  # It comes back here with its plain tensor.
        if torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE):
            return func(*args, **kwargs)  # DTensor only asks for the shapes.
        if on_gpu and func.namespace in ("fsdp", "_c10d_functional"):  # Made of other kernels.
            with self:
                return func.redispatch(
                    torch._C.DispatchKeySet(torch._C.DispatchKey.CUDA), *args, **kwargs
                )
        if on_gpu and func.namespace == "c10d":
            return _exchange(func, args, kwargs)
        if not on_gpu or func.namespace != "aten" or name in _NO_KERNEL or _is_view(func):
            return func(*args, **kwargs)
        if _is_shaped_by_data(name, args) and "output_size" not in kwargs:
            torch.cuda.current_stream().synchronize()
            found = func(*_map(_on_host, args), **_map(_on_host, kwargs))
            return args[0] if func._schema.is_mutable else _as_returned(_map(Tensor.cuda, found))
        seeded = torch.Tag.nondeterministic_seeded in func.tags
        philox = _philox(kwargs.get("generator")) if seeded else None
        outputs = _launch(func, name, args, kwargs)
        if not _computing:
            return outputs
        operands, options, targets = _map(_on_host, (args, kwargs, outputs))

        def kernel():
            widen = (name in _LIBRARY or name in _STAND_INS) and not func._schema.is_mutable
            given = _map(_widened, operands) if widen else operands
            if seeded:
                kept = torch.get_rng_state()
                torch.default_generator.manual_seed(hash(philox()) % 2**32)
            values = _STAND_INS.get(name, func)(*given, **options)
            if seeded:
                torch.set_rng_state(kept)
            for target, value in zip(_leaves(targets), _leaves(values), strict=False):
                # In eval mode, the CPU's BatchNorm returns empty statistics.
                is_new = isinstance(value, Tensor) and value is not target and value.numel()
                if is_new and isinstance(target, Tensor):
                    target.copy_(value.view_as(target) if value.ndim != target.ndim else value)
            return values

        if _is_capturing():
            _notes.append(kernel)
            return outputs
        values = kernel()
        return values if isinstance(outputs, int | float | complex) else outputs


def _exchange(func, args, kwargs):
    """gloo does the collective at once, in the same memory."""
    if _is_capturing():
        raise RuntimeError("the simulated device cannot capture a collective")
    runtime.sim_note(b"exchange")
    returned = func(*_map(_on_host, args), **kwargs)
    work = returned[-1] if isinstance(returned, tuple) else returned
    torch.distributed.Work.unbox(work).wait()
    return (args[0], work) if isinstance(returned, tuple) else work


def _join_with_gloo(backend, **options):
    _join("gloo" if backend == "nccl" else backend, **options)


def _is_view(func):
    return func.is_view or torch.Tag.inplace_view in func.tags


_join = torch.distributed.init_process_group
_begin, _replay = torch.cuda.CUDAGraph.capture_begin, torch.cuda.CUDAGraph.replay


def _capture_begin(graph, *args, **kwargs):
    global _notes
    graph.kernels = _notes = []
    _begin(graph, *args, **kwargs)


def _replay_notes(graph):
    runtime.sim_replaying(True)
    try:
        _replay(graph)  # Which hands each generator's seed and offset to the device.
    finally:
        runtime.sim_replaying(False)
    with torch._C._DisableTorchDispatch(), torch.no_grad():
        for kernel in graph.kernels:
            kernel()


def _leave_in_a_worker():
    if torch._C._len_torch_dispatch_stack():
        _pop_mode()


def install():
    torch.cuda.CUDAGraph.capture_begin, torch.cuda.CUDAGraph.replay = _capture_begin, _replay_notes
    torch.distributed.init_process_group = _join_with_gloo
    torch.backends.cudnn.enabled = False
    torch.backends.cuda.enable_cudnn_sdp(False)
    computing(True)
    _Kernels().__enter__()
    os.register_at_fork(after_in_child=_leave_in_a_worker)
