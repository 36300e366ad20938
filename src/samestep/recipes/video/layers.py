"""PyTorch's 3D layers, with the same parameters, computed in other ways.

`Stem` and `MaxPool` give the plain layers' results. They are rewritten only on a GPU, since a CPU
runs the plain layers faster, and not at all where `rewritten` is false.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional as F


def triple(size: int | tuple[int, ...]) -> tuple[int, ...]:
    return (size, size, size) if isinstance(size, int) else size


class GroupedBatchNorm(nn.BatchNorm3d):
    """BatchNorm that trains on `groups` equal runs of the batch separately, as devices would."""

    groups = 1

    def forward(self, x: Tensor) -> Tensor:
        if not self.training or self.groups == 1:
            return super().forward(x)
        assert self.momentum is not None
        # Each group moves the running statistics, and together they move them by `momentum`.
        momentum = 1 - (1 - self.momentum) ** (1 / self.groups)
        state = self.running_mean, self.running_var, self.weight, self.bias
        return torch.cat(
            [F.batch_norm(g, *state, True, momentum, self.eps) for g in x.chunk(self.groups)]
        )


class Stem(nn.Conv3d):
    """A t×7×7 convolution over RGB with spatial stride 2.

    Three channels leave a GPU's tensor cores idle. With each 2×2 patch of pixels moved to the
    channel axis, the same sum is a t×4×4 convolution over 16 channels at spatial stride 1.
    """

    rewritten = True

    def __init__(self, width: int, frames: int, frame_stride: int = 1) -> None:
        stride, padding = (frame_stride, 2, 2), (frames // 2, 3, 3)
        super().__init__(3, width, (frames, 7, 7), stride, padding, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.on_patches(x) if self.rewritten and x.is_cuda else super().forward(x)

    def on_patches(self, x: Tensor) -> Tensor:
        # A zero in front makes the kernel 8 wide, so the input needs 4 of padding there, not 3.
        weight = _patches_to_channels(F.pad(self.weight, (1, 0, 1, 0)))
        x = _patches_to_channels(F.pad(x, (4, 2 + x.shape[4] % 2, 4, 2 + x.shape[3] % 2)))
        stride, padding = (self.stride[0], 1, 1), (self.kernel_size[0] // 2, 0, 0)
        return F.conv3d(x, weight, None, stride, padding)


def _patches_to_channels(x: Tensor) -> Tensor:
    """(n, 3, t, h, w) to (n, 16, t, h/2, w/2), channels-last. The last 4 channels are zero."""
    n, _, t, h, w = x.shape
    patches = x.reshape(n, 3, t, h // 2, 2, w // 2, 2).permute(0, 2, 3, 5, 4, 6, 1).flatten(4)
    return F.pad(patches, (0, 4)).permute(0, 4, 1, 2, 3)


class MaxPool(nn.MaxPool3d):
    """3D max-pooling, as 2D pooling of each frame and then of each pixel over time.

    That is 9 + 3 comparisons for each output of a 3³ pool, not 27. Ties go to the same element.
    """

    rewritten = True

    def forward(self, x: Tensor) -> Tensor:
        return self.in_two_passes(x) if self.rewritten and x.is_cuda else super().forward(x)

    def in_two_passes(self, x: Tensor) -> Tensor:
        kernel, stride, padding = map(triple, (self.kernel_size, self.stride, self.padding))
        channels, length = x.shape[1:3]
        # For channels-last tensors, none of these changes of shape copies.
        frames = x.transpose(1, 2).flatten(0, 1)
        frames = F.max_pool2d(frames, kernel[1:], stride[1:], padding[1:])
        height, width = frames.shape[2:]
        x = frames.reshape(-1, length, channels, height, width).transpose(1, 2)
        if kernel[0] == stride[0] == 1:
            return x
        x = F.max_pool2d(x.flatten(3), (kernel[0], 1), (stride[0], 1), (padding[0], 0))
        return x.unflatten(3, (height, width))
