"""The six 3D networks of RSPNet (Chen et al., AAAI 2021), and a tiny one for the CPU.

torchvision's networks of the same names have other shapes. Each backbone here maps clips
(batch, 3, frames, height, width) to feature maps (batch, channels, t, h, w).
"""

import functools
from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import Any, Literal

import torch
from torch import Tensor, nn

from samestep.recipes.video.layers import GroupedBatchNorm, MaxPool, Stem, triple

Name = Literal["resnet18", "resnet34", "resnet50", "c3d", "r2plus1d", "s3dg", "tiny"]

_STAGE_WIDTHS = (64, 128, 256, 512)


class Backbone(nn.Sequential):
    """A 3D convolutional network whose feature map has `channels` channels."""

    def __init__(self, channels: int, **layers: nn.Module) -> None:
        super().__init__(OrderedDict(layers))
        self.channels = channels

    def features(self, clips: Tensor) -> Tensor:
        """(batch, channels): the feature map's mean over time and space."""
        return self(clips.contiguous(memory_format=torch.channels_last_3d)).mean((2, 3, 4))


def build_backbone(name: Name, norm_groups: int = 1) -> Backbone:
    backbone = _BUILDERS[name]()
    for module in backbone.modules():
        if isinstance(module, GroupedBatchNorm):
            module.groups = norm_groups
    return backbone


def _normed(conv: nn.Conv3d, relu: bool = True) -> nn.Sequential:
    layers = OrderedDict(conv=conv, norm=GroupedBatchNorm(conv.out_channels))
    return nn.Sequential(layers | {"relu": nn.ReLU(inplace=True)} if relu else layers)


def _conv(
    inputs: int, outputs: int, kernel: Any, stride: Any = 1, relu: bool = True, bias: bool = False
) -> nn.Sequential:
    t, h, w = triple(kernel)
    conv = nn.Conv3d(inputs, outputs, kernel, stride, (t // 2, h // 2, w // 2), bias=bias)
    return _normed(conv, relu)


class _Residual(nn.Module):
    def __init__(self, body: Sequence[nn.Module], shortcut: nn.Module | None) -> None:
        super().__init__()
        self.body = nn.Sequential(*body)
        self.shortcut = shortcut or nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        return (self.body(x) + self.shortcut(x)).relu_()


def _stages(
    depths: Sequence[int], conv: Callable[..., nn.Module], bottleneck: bool = False
) -> dict[str, nn.Module]:
    stages: dict[str, nn.Module] = {}
    inputs = 64
    for stage, (width, depth) in enumerate(zip(_STAGE_WIDTHS, depths, strict=True), 1):
        outputs = 4 * width if bottleneck else width
        blocks = []
        for stride in [1 if stage == 1 else 2] + [1] * (depth - 1):
            if bottleneck:
                body = [conv(inputs, width, 1), conv(width, width, 3, stride)]
            else:
                body = [conv(inputs, width, 3, stride)]
            body.append(conv(width, outputs, 1 if bottleneck else 3, relu=False))
            same_shape = stride == 1 and inputs == outputs
            shortcut = None if same_shape else conv(inputs, outputs, 1, stride, relu=False)
            blocks.append(_Residual(body, shortcut))
            inputs = outputs
        stages[f"stage{stage}"] = nn.Sequential(*blocks)
    return stages


def _resnet(depths: Sequence[int], bottleneck: bool = False) -> Backbone:
    backbone = Backbone(
        2048 if bottleneck else 512,
        stem=_normed(Stem(64, frames=7)),
        pool=MaxPool(3, 2, 1),
        **_stages(depths, _conv, bottleneck),
    )
    for module in backbone.modules():
        if isinstance(module, nn.Conv3d):
            nn.init.kaiming_normal_(module.weight, mode="fan_out", nonlinearity="relu")
    return backbone


def _c3d() -> Backbone:
    conv = functools.partial(_conv, kernel=3, bias=True)
    return Backbone(
        512,
        stage1=nn.Sequential(conv(3, 64), MaxPool((1, 2, 2), (1, 2, 2))),
        stage2=nn.Sequential(conv(64, 128), MaxPool(2, 2)),
        stage3=nn.Sequential(conv(128, 256), conv(256, 256), MaxPool(2, 2)),
        stage4=nn.Sequential(conv(256, 512), conv(512, 512), MaxPool(2, 2)),
        stage5=nn.Sequential(conv(512, 512), conv(512, 512)),
    )


def _middle_width(inputs: int, outputs: int, t: int, k: int) -> int:
    """The width at which 1×k×k then t×1×1 have as many parameters as t×k×k."""
    return t * k * k * inputs * outputs // (k * k * inputs + t * outputs)


def _factored(inputs: int, outputs: int, k: int, stride: int = 1, relu: bool = True) -> nn.Module:
    middle = _middle_width(inputs, outputs, k, k)
    return nn.Sequential(
        _conv(inputs, middle, (1, k, k), (1, stride, stride)),
        _conv(middle, outputs, (k, 1, 1), (stride, 1, 1), relu=relu),
    )


def _r2plus1d() -> Backbone:
    middle = _middle_width(3, 64, 3, 7)
    stem = nn.Sequential(_normed(Stem(middle, frames=1)), _conv(middle, 64, (3, 1, 1)))
    return Backbone(512, stem=stem, **_stages((1, 1, 1, 1), _factored))


class _Gated(nn.Module):
    """S3D-G's separable convolution: space, time, then a gate on each channel."""

    def __init__(self, spatial: nn.Module, width: int, k: int) -> None:
        super().__init__()
        self.spatial = spatial
        self.temporal = _conv(width, width, (k, 1, 1))
        self.gate = nn.Conv3d(width, width, 1)

    def forward(self, x: Tensor) -> Tensor:
        x = self.temporal(self.spatial(x))
        return x * self.gate(x.mean((2, 3, 4), keepdim=True)).sigmoid()


def _separable(inputs: int, middle: int, outputs: int) -> nn.Module:
    gated = _Gated(_conv(middle, outputs, (1, 3, 3)), outputs, 3)
    return nn.Sequential(_conv(inputs, middle, 1), gated)


class _Mixed(nn.ModuleList):
    """An Inception block, from the widths of its four branches."""

    def __init__(self, inputs: int, a: int, b: int, c: int, d: int, e: int, f: int) -> None:
        pooled = nn.Sequential(MaxPool(3, 1, 1), _conv(inputs, f, 1))
        super().__init__(
            [_conv(inputs, a, 1), _separable(inputs, b, c), _separable(inputs, d, e), pooled]
        )

    def forward(self, x: Tensor) -> Tensor:
        return torch.cat([branch(x) for branch in self], 1)


def _s3dg() -> Backbone:
    halve = functools.partial(MaxPool, (1, 3, 3), (1, 2, 2), (0, 1, 1))
    backbone = Backbone(
        1024,
        stage1=nn.Sequential(_Gated(_normed(Stem(64, frames=1, frame_stride=2)), 64, 7), halve()),
        stage2=nn.Sequential(_separable(64, 64, 192), halve()),
        stage3=nn.Sequential(
            _Mixed(192, 64, 96, 128, 16, 32, 32),
            _Mixed(256, 128, 128, 192, 32, 96, 64),
            MaxPool(3, 2, 1),
        ),
        stage4=nn.Sequential(
            _Mixed(480, 192, 96, 208, 16, 48, 64),
            _Mixed(512, 160, 112, 224, 24, 64, 64),
            _Mixed(512, 128, 128, 256, 24, 64, 64),
            _Mixed(512, 112, 144, 288, 32, 64, 64),
            _Mixed(528, 256, 160, 320, 32, 128, 128),
            MaxPool(2, 2),
        ),
        stage5=nn.Sequential(
            _Mixed(832, 256, 160, 320, 32, 128, 128), _Mixed(832, 384, 192, 384, 48, 128, 128)
        ),
    )
    for module in backbone.modules():
        if isinstance(module, GroupedBatchNorm):
            module.eps = module.momentum = 0.001
    return backbone


def _tiny() -> Backbone:
    # With zero mean over time, and no padding there, a filter answers to motion alone. A short
    # run would not find such filters, because appearance is so much the stronger signal.
    first = nn.Conv3d(3, 16, 3, stride=(1, 2, 2), padding=(0, 1, 1), bias=False)
    with torch.no_grad():
        first.weight[:8] -= first.weight[:8].mean(2, keepdim=True)
    return Backbone(
        128,
        stage1=_normed(first),
        stage2=_conv(16, 32, 3, 2),
        stage3=_conv(32, 64, 3, 2),
        stage4=_conv(64, 128, 3, 2),
    )


_BUILDERS: dict[str, Callable[[], Backbone]] = {
    "resnet18": functools.partial(_resnet, (2, 2, 2, 2)),
    "resnet34": functools.partial(_resnet, (3, 4, 6, 3)),
    "resnet50": functools.partial(_resnet, (3, 4, 6, 3), bottleneck=True),
    "c3d": _c3d,
    "r2plus1d": _r2plus1d,
    "s3dg": _s3dg,
    "tiny": _tiny,
}
