"""Cropping, resizing and colour changes, for a whole batch on the device.

Windows arrive as uint8, scaled to one shape whatever their own: RGB (batch, frames, height, width,
3), or `packing`'s YUV planes. `aspect` (batch,) is each video's true width over its height. They
leave as float32 RGB (batch, 3, frames, size, size). All frames of a window are changed alike.
"""

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

import samestep

MEAN = (0.485, 0.456, 0.406)
STD = (0.229, 0.224, 0.225)

_GREY = (0.2989, 0.587, 0.114)
_WIDEST = 4 / 3
_CROP_TRIES = 10
_JITTER = 0.4
_GREY_SHARE = 0.2


def random_view(
    windows: Tensor, aspect: Tensor, rng: samestep.Rng, config: Any, colour: bool
) -> Tensor:
    """A training view: a random crop, perhaps mirrored, perhaps with colour changes."""
    boxes = random_boxes(aspect, config.min_area, rng)
    x = resize(windows, boxes, config.image_size, rng.uniform() < 0.5 * config.mirror)
    if colour:
        greyed = _each((rng.uniform() < _GREY_SHARE).float())
        grey = _grey(x).mul_(greyed)
        x.mul_(1 - greyed).add_(grey)
        factors = rng.uniform(1 - _JITTER, 1 + _JITTER, 3)
        turns = rng.uniform(-_JITTER, _JITTER)
        jitter_(x, factors, turns, order=rng.uniform(shape=4).argsort(1))
    return normalise_(x)


def central_view(windows: Tensor, aspect: Tensor, size: int) -> Tensor:
    """A test view: the largest central square."""
    sides = _largest_sides(aspect, 1.0)
    boxes = torch.cat([(1 - sides) / 2, sides], 1)
    return normalise_(resize(windows, boxes, size, torch.zeros_like(aspect, dtype=torch.bool)))


def random_boxes(aspect: Tensor, min_area: float, rng: samestep.Rng) -> Tensor:
    """(batch, 4): left, top, width and height, as shares of the frame's sides.

    The first of ten tries that fits is taken, or else the largest central box of an allowed shape.
    """
    area = rng.uniform(min_area, 1.0, _CROP_TRIES)
    shape = rng.uniform(-math.log(_WIDEST), math.log(_WIDEST), _CROP_TRIES).exp() / aspect[:, None]
    tries = torch.stack([area * shape, area / shape], 2).sqrt()
    fits = (tries <= 1).all(2)
    first = tries.gather(1, fits.int().argmax(1).view(-1, 1, 1).expand(-1, 1, 2))[:, 0]
    found = fits.any(1, keepdim=True)
    sides = torch.where(found, first, _largest_sides(aspect, _WIDEST))
    return torch.cat([(1 - sides) * torch.where(found, rng.uniform(shape=2), 0.5), sides], 1)


def _largest_sides(aspect: Tensor, widest: float) -> Tensor:
    return torch.stack([widest / aspect, widest * aspect], 1).clamp_max(1)


def resize(windows: Tensor, boxes: Tensor, size: int, mirrored: Tensor) -> Tensor:
    """Each box as a square in [0, 1]: bilinear, without antialiasing, corners unaligned."""
    is_yuv, (_, _, height, width) = windows.ndim == 4, windows.shape[:4]
    height = height * 2 // 3 if is_yuv else height
    centres = (torch.arange(size, device=boxes.device) + 0.5) / size

    def positions(start: Tensor, side: Tensor, pixels: int) -> Tensor:
        # Staying half a pixel inside the box equals cutting it out first.
        inside = (centres * side).clamp_min(0.5 / pixels).minimum(side - 0.5 / pixels)
        return 2 * (start + inside) - 1

    left, top, box_width, box_height = boxes.split(1, 1)
    x, y = positions(left, box_width, width), positions(top, box_height, height)
    x = torch.where(mirrored[:, None], x.flip(1), x)
    if not is_yuv:
        return _sample(windows.permute(0, 4, 1, 2, 3), x, y).div_(255)
    luma = _sample(windows[:, None, :, :height], x, y)
    chroma = windows.flatten(2)[:, :, height * width :].unflatten(2, (2, height // 2, width // 2))
    x, y = (at.clamp(2 / pixels - 1, 1 - 2 / pixels) for at, pixels in ((x, width), (y, height)))
    return _to_rgb(luma, _sample(chroma.transpose(1, 2), x, y))


def _sample(planes: Tensor, x: Tensor, y: Tensor) -> Tensor:
    """(batch, channels, frames, height, width) as floats, at (batch, size) places from -1 to 1."""
    grid = torch.stack(torch.broadcast_tensors(x[:, None, :], y[:, :, None]), 3)
    # Apple GPUs lack "border" before PyTorch 2.13. The grid leaves the frame only by rounding.
    padding = "zeros" if planes.is_mps else "border"
    sample = partial(F.grid_sample, padding_mode=padding, align_corners=False)
    if planes.is_cpu and not torch.compiler.is_compiling():
        # The same bits, and much sooner: one window's floats stay in the processor's cache.
        sampled = grid.new_empty(*planes.shape[:3], *grid.shape[1:3])
        for frames, places, out in zip(planes.transpose(1, 2), grid, sampled, strict=True):
            alike = places.expand(len(frames), -1, -1, -1)
            out.transpose(0, 1).copy_(sample(frames.float(), alike))
        return sampled
    floats = planes.to(torch.float32, memory_format=torch.contiguous_format)
    return sample(floats.flatten(1, 2), grid).unflatten(1, planes.shape[1:3])


def _to_rgb(luma: Tensor, chroma: Tensor) -> Tensor:
    """BT.601, from luma in 16 to 235 and chroma in 16 to 240. It uses up its arguments."""
    y, (u, v) = luma.sub_(16).div_(219), chroma.sub_(128).div_(224).split(1, 1)
    green = y.add(u, alpha=-0.344136).add_(v, alpha=-0.714136)
    return torch.cat([y.add(v, alpha=1.402), green, y.add(u, alpha=1.772)], 1).clamp_(0, 1)


def jitter_(x: Tensor, factors: Tensor, turns: Tensor, order: Tensor) -> Tensor:
    """Change brightness (0), contrast (1), saturation (2) and hue (3), each window in its order.

    factors: (batch, 3), for the first three. turns: (batch,). order: (batch, 4), permutations.
    """
    # The costly hue shift runs once for the whole batch. Each window makes its other changes
    # before or after that, and sits out the remaining rounds with a factor of 1.
    hue_place = (order == 3).int().argmax(1)

    def blend_(place: int, takes_part: Tensor) -> None:
        change = order[:, place]
        factor = torch.where(takes_part, factors.gather(1, change[:, None] % 3)[:, 0], 1.0)
        grey = _grey(x)
        mean = grey.mean((2, 3, 4), keepdim=True) * _each((1 - factor) * (change == 1))
        grey.mul_(_each((1 - factor) * (change == 2))).add_(mean)
        x.mul_(_each(factor)).add_(grey).clamp_(0, 1)

    for place in (0, 1, 2):
        blend_(place, hue_place > place)
    _shift_hue_(x, turns)
    for place in (1, 2, 3):
        blend_(place, hue_place < place)
    return x


def _shift_hue_(x: Tensor, turns: Tensor) -> None:
    red, green, blue = channels = x.split(1, 1)
    high, low = red.maximum(green).maximum(blue), red.minimum(green).minimum(blue)
    chroma = high - low
    # In sixths of a turn from red. Each corner of the colour hexagon fills or empties one more
    # channel, so with channels scaled to [0, 1] the distance is 1 - red + green + blue.
    hue = (chroma - red).add_(green).add_(blue).sub_(low).div_(chroma.clamp_min(1e-8))
    hue.copysign_(green - blue).add_(_each(6 * turns))
    for own_hue, channel in zip((0, 2, 4), channels, strict=True):
        # A channel is full within one sixth of its own hue, and empty beyond two.
        away = hue - own_hue
        fade = away.sub_((away / 6).round_(), alpha=6).abs_().sub_(1).clamp_(0, 1)
        channel.copy_(high).addcmul_(chroma, fade, value=-1)


def normalise_(x: Tensor) -> Tensor:
    for channel, (mean, std) in enumerate(zip(MEAN, STD, strict=True)):
        x[:, channel].sub_(mean).div_(std)
    return x


def _grey(x: Tensor) -> Tensor:
    red, green, blue = x.split(1, 1)
    return (red * _GREY[0]).add_(green, alpha=_GREY[1]).add_(blue, alpha=_GREY[2])


def _each(values: Tensor) -> Tensor:
    """One value for each window, shaped to broadcast over it."""
    return values.view(-1, 1, 1, 1, 1)
