"""Tensors whose rows are divided among the ranks, as FSDP2 divides axis 0."""

from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from samestep._torch import own_rows


def is_sharded(value: Any) -> bool:
    return own_rows(value) is not value


def rows_each(tensor: Any) -> int:
    """Of a sharded tensor. The last ranks may have fewer."""
    return -(-len(tensor) // tensor.device_mesh.size())


def _first_row(tensor: Any) -> int:
    return rows_each(tensor) * tensor.device_mesh.get_coordinate()[0] if is_sharded(tensor) else 0


def has_rows_of(whole: Tensor, sharded: Tensor) -> bool:
    own, first = own_rows(sharded), _first_row(sharded)
    return torch.allclose(whole[first : first + len(own)], own, rtol=0, atol=0, equal_nan=True)


@dataclass(frozen=True)
class Pieces:
    """Some or all rows of a tensor, as a checkpoint or a copy holds them."""

    shape: torch.Size
    pieces: list[tuple[int, Tensor]]
    """Each with the number of its first row."""

    @classmethod
    def in_a_row(cls, pieces: list[Tensor]) -> "Pieces":
        *starts, rows = accumulate(map(len, pieces), initial=0)
        return cls(torch.Size([rows, *pieces[0].shape[1:]]), list(zip(starts, pieces, strict=True)))

    @classmethod
    def copy_of(cls, sharded: Tensor) -> "Pieces":
        """This rank's rows, in the host's memory."""
        own = own_rows(sharded).detach().to("cpu", copy=True)
        return cls(sharded.shape, [(_first_row(sharded), own)])


@torch.no_grad()
def copy_into(target: Tensor, source: Tensor | Pieces) -> Tensor:
    """`target.copy_(source)`, however either is divided. Only the rows needed are read."""
    if isinstance(source, Tensor) and not is_sharded(target):
        return target.copy_(source)
    if source.shape != target.shape:
        raise RuntimeError(f"a tensor of shape {[*source.shape]} was saved for {[*target.shape]}")
    own, first = own_rows(target), _first_row(target)
    for start, piece in source.pieces if isinstance(source, Pieces) else [(0, source)]:
        low, high = max(start, first), min(start + len(piece), first + len(own))
        if low < high:
            own[low - first : high - first].copy_(piece[low - start : high - start])
    return target
