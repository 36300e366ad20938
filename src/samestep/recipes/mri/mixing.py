"""Mixup (Zhang et al., 2018) and CutMix (Yun et al., 2019) between neighbours in a batch."""

import torch
from torch import Tensor

import samestep
from samestep.recipes.mri.settings import Mixing


def mix(
    volumes: Tensor, targets: Tensor, rng: samestep.Rng, mixing: Mixing
) -> tuple[Tensor, Tensor]:
    """Mix samples 0 and 1 with each other, then 2 and 3, and so on, with one draw for each pair.

    volumes: (batch, size, size, size, …). targets: (batch, outputs), one-hot for classes. The
    cross-entropy against a mixed target is λ·CE(y) + (1 − λ)·CE(y′).
    """
    size = volumes.shape[1]
    choice = rng.uniform()[::2, None, None]
    own_share = rng.beta(mixing.alpha, mixing.alpha)[::2]
    box = cutmix_box(own_share, rng.integers(0, size, 2)[::2], size)
    pasted = box & (choice < mixing.mixup + mixing.cutmix)
    taken = torch.where(choice < mixing.mixup, 1 - own_share[:, None, None], pasted.float())
    mixed = _blend(volumes.flatten(3), taken[..., None]).view(volumes.shape)
    return mixed, _blend(targets, taken.mean((1, 2))[:, None])


def cutmix_box(own_share: Tensor, centres: Tensor, size: int) -> Tensor:
    """The mask (pairs, size, size) of what is pasted. It spans the volume's whole third axis."""
    half = (size * (1 - own_share).sqrt()).long()[:, None, None] // 2
    offsets = torch.arange(size, device=centres.device) - centres[..., None]
    inside = (offsets >= -half) & (offsets < half)
    return inside[:, 0, :, None] & inside[:, 1, None, :]


def _blend(values: Tensor, taken: Tensor) -> Tensor:
    pairs = values.unflatten(0, (-1, 2))
    return torch.lerp(pairs, pairs.flip(1), taken[:, None]).flatten(0, 1)
