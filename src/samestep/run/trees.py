"""Stores nested state without pickle: tensors for safetensors, and their arrangement as JSON."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from samestep.errors import InputError


def take_apart(value: Any, tensors: dict[str, Tensor], name: str = "") -> Any:
    """Put the tensors of `value` into `tensors`, named by their paths, and return the rest."""
    if isinstance(value, Tensor):
        tensors[name] = value
        return {"tensor": name}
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
    if isinstance(value, float):
        return {"float": repr(value)}  # JSON has no infinity.
    if value is None or isinstance(value, str | int):
        return value
    raise InputError(
        f"The state {name!r} is a {type(value).__name__}, which only pickle could store. "
        "Keep state as tensors, numbers and text, in lists and dicts."
    )


def put_together(value: Any, tensors: Mapping[str, Tensor]) -> Any:
    match value:
        case {"tensor": name}:
            return tensors[name]
        case {"array": tensor}:
            return put_together(tensor, tensors).numpy()
        case {"dict": pairs}:
            return {put_together(k, tensors): put_together(v, tensors) for k, v in pairs}
        case {"tuple": items}:
            return tuple(put_together(items, tensors))
        case {"float": text}:
            return float(text)
        case list():
            return [put_together(item, tensors) for item in value]
    return value
