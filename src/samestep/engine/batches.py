"""Moves batches to the device."""

from functools import cache
from typing import Any

import torch
from torch import Tensor

from samestep.nested import leaves, map_leaves, map_tensors


def moves_itself(node: Any) -> bool:
    """Its own `to` knows what must stay on the host, as a `PackedSequence`'s sizes must."""
    return not isinstance(node, Tensor) and callable(getattr(type(node), "to", None))


def to_device(tree: Any, device: torch.device) -> Any:
    """On a GPU the copy runs on its own stream, beside the step before."""
    if device.type == "cpu":
        return tree
    if device.type != "cuda" or any(map(moves_itself, leaves(tree, moves_itself))):
        return map_leaves(lambda leaf: _moved(leaf, device), tree, moves_itself)
    compute, copier = torch.cuda.current_stream(device), copy_stream(device)

    def send(tensor: Tensor) -> Tensor:
        tensor = tensor.to(device, non_blocking=True)
        tensor.record_stream(compute)
        return tensor

    with torch.cuda.stream(copier):
        tree = map_tensors(send, tree)
    compute.wait_stream(copier)
    return tree


def _moved(leaf: Any, device: torch.device) -> Any:
    return leaf.to(device) if isinstance(leaf, Tensor) or moves_itself(leaf) else leaf


@cache
def copy_stream(device: torch.device) -> "torch.cuda.Stream":
    return torch.cuda.Stream(device)
