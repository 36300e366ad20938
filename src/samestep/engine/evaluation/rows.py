"""Checks what `predict` returns for each batch, and joins it in the dataset's order."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from samestep.errors import InputError
from samestep.nested import map_tensors


def checked_rows(predicted: Any, size: int) -> dict[str, Any]:
    if not isinstance(predicted, Mapping):
        raise InputError(f"predict() returned a {type(predicted).__name__}. Return a dict.")
    for name, column in predicted.items():
        is_sequence = hasattr(column, "__len__") and not isinstance(column, Mapping | str)
        if not is_sequence or getattr(column, "ndim", 1) == 0 or len(column) != size:
            raise InputError(
                f"predict() must return one entry per sample, but for {size} samples {name!r} is "
                "not a tensor or list of that length. Compute totals in score()."
            )
    return map_tensors(_on_host, dict(predicted))


def _on_host(tensor: Tensor) -> Tensor:
    """A copy, so that a view does not hold its whole batch until the evaluation ends."""
    half = tensor.dtype in (torch.bfloat16, torch.float16)
    return tensor.detach().to("cpu", torch.float32 if half else tensor.dtype, copy=True)


def join_rows(parts: list[dict[str, Any]]) -> dict[str, Any]:
    """Tensors whose shapes differ between batches become a list with a tensor for each sample."""
    joined: dict[str, Any] = {}
    for name in parts[0] if parts else ():
        if not all(name in part for part in parts):
            raise InputError(
                f"predict() returned {name!r} for only some batches. Return the same entries for "
                "each."
            )
        column = [part[name] for part in parts]
        stackable = len({getattr(piece, "shape", (0, id(piece)))[1:] for piece in column}) == 1
        if stackable and isinstance(column[0], Tensor):
            joined[name] = torch.cat(column)
        elif stackable and isinstance(column[0], np.ndarray):
            joined[name] = np.concatenate(column)
        else:
            joined[name] = [row for piece in column for row in piece]
    return joined
