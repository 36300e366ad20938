"""Mirrored, slightly moved and rescaled training scans, for a whole batch on the device."""

import math

import torch
from torch import Tensor
from torch.nn import functional as F

import samestep
from samestep.recipes.mri.settings import Augment


def change(
    volumes: Tensor, rng: samestep.Rng, settings: Augment, span_mm: float, mode: str = "bilinear"
) -> Tensor:
    """volumes: float32 (batch, size, size, size), perhaps with channels as a last axis."""
    if settings == Augment():
        return volumes
    x = volumes.reshape(*volumes.shape[:4], -1)
    if settings.mirror:
        x = torch.where(rng.uniform(shape=(1, 1, 1, 1)) < 0.5, x.flip(1), x)
    if settings.rotation or settings.zoom or settings.shift_mm:
        angles = math.radians(settings.rotation) * rng.uniform(-1, 1, 3)
        zoom = 1 + settings.zoom * rng.uniform(-1, 1, (1, 1))
        shift = 2 * settings.shift_mm / span_mm * rng.uniform(-1, 1, 3)
        x = resample(x, rotation(angles) / zoom, shift, mode)
    if settings.intensity:
        draws = rng.uniform(-1, 1, (2, 1, 1, 1, x.shape[4]))
        gain, offset = settings.intensity * draws.movedim(1, 0)
        x = x * (1 + gain) + offset
    return x.reshape(volumes.shape)


def rotation(angles: Tensor) -> Tensor:
    """(batch, 3, 3): about the first axis, the second, then the third, by (batch, 3) radians."""
    one, zero = torch.ones_like(angles[:, 0]), torch.zeros_like(angles[:, 0])
    turns = []
    for axis, (cos, sin) in enumerate(zip(angles.cos().T, angles.sin().T, strict=True)):
        about_first = torch.stack([one, zero, zero, zero, cos, -sin, zero, sin, cos], 1)
        turns.append(about_first.view(-1, 3, 3).roll((axis, axis), (1, 2)))
    return turns[2] @ turns[1] @ turns[0]


def resample(volumes: Tensor, matrices: Tensor, shifts: Tensor, mode: str = "bilinear") -> Tensor:
    """Each place p gets the value at matrix @ p + shift. The sides lie at ±1, and are repeated.

    volumes: (batch, size, size, size, channels).
    """
    size = volumes.shape[1]
    centres = (2 * torch.arange(size, device=volumes.device) + 1) / size - 1
    # `grid_sample` names the axes from the last to the first.
    first, second, third = (centres[:, None] * c[:, None] for c in matrices.flip(1).unbind(2))
    planes = (first + shifts.flip(1)[:, None])[:, :, None] + second[:, None]
    # The clamp equals padding_mode="border", which Apple GPUs lack before PyTorch 2.13.
    grid = (planes[:, :, :, None] + third[:, None, None]).clamp_(1 / size - 1, 1 - 1 / size)
    return F.grid_sample(volumes.movedim(4, 1), grid, mode, align_corners=False).movedim(1, 4)
