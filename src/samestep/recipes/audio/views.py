"""Random views of spectrograms (batch, bands, frames), batched and with fixed shapes."""

import torch
from torch import Tensor
from torch.nn import functional as F

import samestep
from samestep.recipes.audio.features import EPSILON

MIXUP_GROUP = 4
"""Mixup takes its partners from this many consecutive samples."""


def vary_level(spectrograms: Tensor, rng: samestep.Rng) -> Tensor:
    """Another loudness, tone colour and noise floor, for unstandardised log-mels."""
    ramp = torch.linspace(-1, 1, spectrograms.shape[1], device=spectrograms.device)[:, None]
    gain, tilt = rng.uniform(-3, 3, (1, 1)), rng.uniform(-2, 2, (1, 1))
    noise = rng.normal(rng.uniform(-16, -7, (1, 1)), 0.5, spectrograms.shape[1:])
    return torch.logaddexp(spectrograms + gain + tilt * ramp, noise)


def mild_crop(spectrograms: Tensor, rng: samestep.Rng) -> Tensor:
    """Another tempo and onset, and a slightly different pitch."""
    return resample(spectrograms, *mild_positions(spectrograms, rng))


def mild_positions(spectrograms: Tensor, rng: samestep.Rng) -> tuple[Tensor, Tensor]:
    """Where each frame and each band of such a crop comes from. The axes run from -1 to 1."""
    _, bands, frames = spectrograms.shape

    def positions(size: int, low: float, high: float, shift: float) -> Tensor:
        axis = torch.linspace(-1, 1, size, device=spectrograms.device)  # of length 2
        return axis * rng.uniform(low, high, 1) + 2 * rng.uniform(-shift, shift, 1)

    return positions(frames, 0.7, 1.4, 0.15), positions(bands, 0.93, 1.07, 0.02)


def resample(spectrograms: Tensor, x: Tensor, y: Tensor) -> Tensor:
    """Edges are repeated."""
    grid = torch.stack(torch.broadcast_tensors(x[:, None, :], y[:, :, None]), dim=-1)
    # The clamp equals padding_mode="border", which Apple GPUs lack before PyTorch 2.13.
    return F.grid_sample(spectrograms[:, None], grid.clamp(-1, 1), align_corners=True)[:, 0]


def follow(targets: Tensor, x: Tensor) -> Tensor:
    """Move targets (batch, steps, classes) as `resample` moves their spectrograms' frames."""
    _, steps, classes = targets.shape
    step_of = ((x[:, :-1] + 1) / 2 * steps).long().clamp(0, steps - 1)
    moved = targets.gather(1, step_of[..., None].expand(-1, -1, classes))
    return moved.unflatten(1, (steps, -1)).mean(2)


def overlay(waveforms: Tensor, targets: Tensor, rng: samestep.Rng) -> tuple[Tensor, Tensor]:
    """Add its neighbour to half of the samples, at about their loudness, if neither is a mixture.

    So single calls teach what two sound like at once. targets: boolean (batch, classes).
    """
    others, theirs = (x.unflatten(0, (-1, 2)).flip(1).flatten(0, 1) for x in (waveforms, targets))
    are_single = (targets.sum(1, keepdim=True) <= 1) & (theirs.sum(1, keepdim=True) <= 1)
    chosen = are_single & (rng.uniform(shape=1) < 0.5)
    own, other = (x.abs().amax(1, keepdim=True) + 1e-4 for x in (waveforms, others))
    gain = chosen * own / other * rng.uniform(-0.7, 0.7, 1).exp()
    return waveforms + gain * others, targets | (theirs & chosen)


def mixup(spectrograms: Tensor, others: Tensor, share: Tensor) -> Tensor:
    """Mix `share` of `others` in, as powers rather than as logarithms."""
    return ((1 - share) * spectrograms.exp() + share * others.exp() + EPSILON).log()


def random_mixup(spectrograms: Tensor, rng: samestep.Rng, distance: int) -> Tensor:
    """Mix each sample with the one `distance` places before it in its group.

    Batches are shuffled, so that partner is a random recording, and no queue has to be saved.
    """
    others = spectrograms.unflatten(0, (-1, MIXUP_GROUP)).roll(distance, 1).flatten(0, 1)
    return mixup(spectrograms, others, rng.uniform(0, 0.4, (1, 1)))


def resized_crop(
    spectrograms: Tensor, top: Tensor, left: Tensor, height: Tensor, width: Tensor
) -> Tensor:
    """Each sample's own box, resized bicubically to the input's size. Boxes are (batch,) int64.

    They lie on a canvas of zeros, half as wide again as the input, which is in its middle.
    """
    _, bands, frames = spectrograms.shape
    canvas = F.pad(spectrograms, (frames // 4, frames // 4))
    return _resize_rows(_resize_rows(canvas, left, width, frames).mT, top, height, bands).mT


def random_resized_crop(spectrograms: Tensor, rng: samestep.Rng) -> Tensor:
    _, bands, frames = spectrograms.shape
    canvas_frames = frames + 2 * (frames // 4)
    height = (bands * rng.uniform(0.6, 1.5)).long().clamp_max(bands)
    width = (frames * rng.uniform(0.6, 1.5)).long().clamp_max(canvas_frames)
    top, left = rng.integers(0, bands - height + 1), rng.integers(0, canvas_frames - width + 1)
    return resized_crop(spectrograms, top, left, height, width)


def _resize_rows(images: Tensor, start: Tensor, length: Tensor, size: int) -> Tensor:
    """`F.interpolate(mode="bicubic", align_corners=True)` along the last axis of each span."""
    last = (length - 1)[:, None, None]
    position = torch.arange(size, device=images.device)[:, None] * last / (size - 1)
    taps = position.floor() + torch.arange(-1, 3, device=images.device)  # (batch, size, 4)
    d = (taps - position).abs()
    # Keys' cubic kernel with PyTorch's a = -0.75.
    weights = torch.where(d <= 1, (1.25 * d - 2.25) * d * d + 1, -0.75 * (d - 1) * (d - 2) ** 2)
    index = (taps.long().clamp_min(0).minimum(last) + start[:, None, None]).flatten(1)
    values = images.gather(2, index[:, None].expand(-1, images.shape[1], -1))
    return (values.unflatten(2, (size, 4)) * weights[:, None]).sum(3)


def spec_augment(spectrograms: Tensor, rng: samestep.Rng) -> Tensor:
    """Fill two spans of bands, then two of frames, with the mean (Park et al., 2019)."""
    for axis, limit in ((1, 30), (2, 40)):
        size = spectrograms.shape[axis]
        places = torch.arange(size, device=spectrograms.device)
        masking = torch.ones_like(spectrograms[:, :1, 0], dtype=torch.bool)
        for _ in range(2):
            reach = rng.integers(0, min(limit, size), 1)
            masking = masking & (reach > 0)  # a reach of zero ends the masks of this axis
            start, width = rng.integers(0, size - reach, 1), rng.integers(0, reach.clamp_min(1), 1)
            hidden = masking & (places >= start) & (places < start + width)
            mean = spectrograms.mean((1, 2), keepdim=True)
            spectrograms = torch.where(hidden.unsqueeze(3 - axis), mean, spectrograms)
    return spectrograms
