"""Stores nested state without pickle: tensors for safetensors, and their arrangement as JSON."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from samestep._torch import stored_indices, stored_values
from samestep.errors import InputError


def take_apart(value: Any, tensors: dict[str, Tensor], name: str = "") -> Any:
    """Put the tensors of `value` into `tensors`, named by their paths, and return the rest."""
    if isinstance(value, Tensor):
        return _tensor_apart(value, tensors, name)
    if isinstance(value, torch.dtype):
        return {"dtype": str(value).removeprefix("torch.")}
    if isinstance(value, np.ndarray):
        return {"array": take_apart(torch.from_numpy(value.copy()), tensors, name)}
    if isinstance(value, np.generic):
        value = value.item()
    prefix = f"{name}." if name else ""
    if isinstance(value, Mapping):
        return {
            "dict": [
                [take_apart(key, tensors), take_apart(item, tensors, f"{prefix}{key}")]
                for key, item in value.items()
            ]
        }
    if isinstance(value, list | tuple):
        items = [take_apart(item, tensors, f"{prefix}{i}") for i, item in enumerate(value)]
        return {"tuple": items} if isinstance(value, tuple) else items
    if isinstance(value, bytes):
        return {"bytes": value.hex()}
    if isinstance(value, float):
        return {"float": repr(value)}  # JSON has no infinity.
    if value is None or isinstance(value, str | int):
        return value
    raise InputError(
        f"The state {name!r} is a {type(value).__name__}, which only pickle could store. "
        "Keep state as tensors, numbers and text, in lists and dicts."
    )


def _tensor_apart(value: Tensor, tensors: dict[str, Tensor], name: str) -> Any:
    """safetensors takes only dense, real ones."""
    if value.layout == torch.sparse_coo:
        parts = stored_indices(value), stored_values(value), tuple(value.shape)
        return {"coo": take_apart(parts, tensors, name), "coalesced": value.is_coalesced()}
    if value.layout == torch.sparse_csr:
        rows = value.crow_indices(), value.col_indices(), value.values(), tuple(value.shape)
        return {"csr": take_apart(rows, tensors, name)}
    if value.layout != torch.strided or value.is_quantized:
        kind = value.dtype if value.is_quantized else value.layout
        raise InputError(
            f"The state {name!r} is a {kind} tensor, which cannot be saved. Keep it as a plain "
            "tensor, or make it in __init__ as a buffer with persistent=False."
        )
    if value.is_complex():
        return {"complex": take_apart(torch.view_as_real(value.resolve_conj()), tensors, name)}
    tensors[name] = value
    return {"tensor": name}


def put_together(value: Any, tensors: Mapping[str, Tensor]) -> Any:
    match value:
        case {"tensor": name}:
            return tensors[name]
        case {"coo": parts, "coalesced": coalesced}:
            parts = put_together(parts, tensors)
            return torch.sparse_coo_tensor(*parts, is_coalesced=coalesced, check_invariants=True)
        case {"csr": parts}:
            return torch.sparse_csr_tensor(*put_together(parts, tensors), check_invariants=True)
        case {"complex": tensor}:
            return torch.complex(*put_together(tensor, tensors).unbind(-1))
        case {"dtype": name}:
            return getattr(torch, name)
        case {"array": tensor}:
            return put_together(tensor, tensors).numpy()
        case {"dict": pairs}:
            return {put_together(k, tensors): put_together(v, tensors) for k, v in pairs}
        case {"tuple": items}:
            return tuple(put_together(items, tensors))
        case {"bytes": text}:
            return bytes.fromhex(text)
        case {"float": text}:
            return float(text)
        case list():
            return [put_together(item, tensors) for item in value]
    return value
