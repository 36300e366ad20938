"""Sharpness-aware minimisation (Foret et al., arXiv:2010.01412)."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor


def total_norm(tensors: list[Tensor]) -> Tensor:
    return torch.linalg.vector_norm(torch.stack(torch._foreach_norm(tensors)))


@contextmanager
def perturbed(parameters: list[Tensor], rho: float) -> Iterator[None]:
    """Move the weights a distance `rho` up their gradient for the length of this block."""
    moved = [p for p in parameters if p.grad is not None]
    with torch.no_grad():
        gradients = [p.grad.to_dense() for p in moved if p.grad is not None]
        # A copy, because adding and then subtracting does not give the same bits back.
        originals = [torch.empty_like(p) for p in moved]
        torch._foreach_copy_(originals, moved)
        torch._foreach_mul_(gradients, rho / (total_norm(gradients) + 1e-12))
        torch._foreach_add_(moved, gradients)
        del gradients
    try:
        yield
    finally:
        with torch.no_grad():
            torch._foreach_copy_(moved, originals)
