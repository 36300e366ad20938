"""Loads a `state_dict` that has been through a file, or that another program wrote."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from samestep._torch import module_versions, own_buffers, unsaved_buffer_names, with_module_versions
from samestep.sharded import Pieces, copy_into, is_sharded


def buffer_slots(model: nn.Module) -> dict[str, tuple[nn.Module, str]]:
    """The module and the name of each saved buffer, by its key. One that is None has a slot too."""
    return {
        f"{prefix}.{name}".lstrip("."): (module, name)
        for prefix, module in model.named_modules(remove_duplicate=False)
        for name, _ in own_buffers(module).items()  # A TorchScript module's cannot be iterated.
        if name not in unsaved_buffer_names(module)
    }


def load_own(model: nn.Module, state: Mapping[str, Any], device: torch.device) -> None:
    """Load what this model saved earlier. A buffer takes the shape and type that it had then."""
    for key, (module, name) in buffer_slots(model).items():
        now, saved = own_buffers(module)[name], state.get(key)
        if isinstance(saved, Tensor) and (now is None or not _can_hold(now, saved)):
            own_buffers(module)[name] = saved.to(device, copy=True)
    own = model.state_dict()
    in_parts = [
        k for k in own.keys() & state.keys() if is_sharded(own[k]) or isinstance(state[k], Pieces)
    ]
    state = {**state, **{key: copy_into(own[key], state[key]) for key in in_parts}}
    # A file keeps no versions, without which a module takes its weights for an ancient release's.
    model.load_state_dict(with_module_versions(state, module_versions(own)))


def _can_hold(buffer: Tensor, saved: Tensor) -> bool:
    is_dense = buffer.layout == saved.layout == torch.strided
    return is_dense and (buffer.shape, buffer.dtype) == (saved.shape, saved.dtype)


def load_foreign(model: nn.Module, state: Mapping[str, Any]) -> None:
    """Strictly, except that either side may be compiled, and a shared weight be named once."""
    own = model.state_dict(keep_vars=True)
    spelling = {uncompiled(key): key for key in own}
    fitted = {spelling.get(uncompiled(key), key): value for key, value in state.items()}
    tied = defaultdict(list)
    for key, value in own.items():
        tied[id(value)].append(key)
    for keys in tied.values():
        if isinstance(own[keys[0]], Tensor) and (given := [k for k in keys if k in fitted]):
            fitted |= {key: fitted[given[0]] for key in keys if key not in fitted}
    for key, (module, name) in buffer_slots(model).items():
        if key in fitted and (key not in own or own[key].shape == (0,)):  # Not filled yet.
            own_buffers(module)[name] = fitted[key].clone()
    # A module that misses a key may be able to fill it in, as it would for an old release's file.
    incomplete = {key.rpartition(".")[0] for key in own if key not in fitted}
    versions = {name: v for name, v in module_versions(own).items() if name not in incomplete}
    model.load_state_dict(with_module_versions(fitted, versions | module_versions(state)))


def uncompiled(key: str) -> str:
    """Without the prefix that `torch.compile` gives the keys of a module."""
    return key.replace("_orig_mod.", "")
