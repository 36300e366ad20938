"""The encoders and heads, and the projector and loss of Barlow Twins (Zbontar et al., 2021)."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from samestep.recipes.audio.features import BANDS
from samestep.recipes.common.weights.pretrained import create_backbone

_CONTEXT_WIDTH, _CONTEXT_STEPS = 128, 7


class Cnn(nn.Module):
    """BYOL-A's encoder. Maps (batch, bands, frames) to (batch, width)."""

    def __init__(self, channels: int, width: int, dropout: float) -> None:
        super().__init__()
        self.width = width
        self.stages = nn.Sequential(
            FirstStage(1, channels), ConvStage(channels, channels), ConvStage(channels, channels)
        )
        self.frames = nn.Sequential(
            nn.Linear(channels * (BANDS // 8), width),
            nn.ReLU(),
            nn.Dropout(dropout),
            nn.Linear(width, width),
            nn.ReLU(),
        )

    def forward(self, spectrograms: Tensor) -> Tensor:
        x = self.sequence(spectrograms)
        return x.amax(1) + x.mean(1)

    def sequence(self, spectrograms: Tensor) -> Tensor:
        """(batch, frames / 8, width)."""
        # With one channel either layout is free, and pooling is several times faster in this one.
        x = self.stages(spectrograms.contiguous().unsqueeze(3).permute(0, 3, 1, 2))
        return self.frames(x.permute(0, 3, 2, 1).flatten(2))


class ConvStage(nn.Module):
    """A block of convolution, BatchNorm, ReLU and pooling: in that order, unless `rewritten`."""

    rewritten = True
    conv: Any
    norm: Any

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.conv = nn.Conv2d(inputs, outputs, 3, padding=1)
        self.norm = nn.BatchNorm2d(outputs)
        # BatchNorm cancels this bias, so its gradient is rounding noise, which Adam would follow.
        self.conv.bias.requires_grad_(False)

    def forward(self, x: Tensor) -> Tensor:
        x = self.norm(self.conv(x))
        # ReLU commutes with a maximum, and has a quarter of the work after it.
        return F.max_pool2d(x, 2).relu() if self.rewritten else F.max_pool2d(x.relu(), 2)


class FirstStage(ConvStage):
    """A `ConvStage` without the BatchNorm passes over the network's largest tensor.

    The convolution of one channel is linear in nine values, so the mean and variance of its
    outputs follow from those of the input's patches, and BatchNorm folds into its weights.
    """

    def forward(self, x: Tensor) -> Tensor:
        # Statistics over several processes are the engine's business, and a GPU is slow in float64.
        alone_on_a_cpu = x.device.type == "cpu" and not torch.distributed.is_initialized()
        if not (self.rewritten and self.training and alone_on_a_cpu):
            return super().forward(x)
        conv, norm = self.conv, self.norm
        patches = F.pad(x[:, 0].double(), (1, 1, 1, 1)).unfold(1, 3, 1).unfold(2, 3, 1)
        patches = patches.permute(3, 4, 0, 1, 2).reshape(9, -1)
        count, centre = patches.shape[1], patches.mean(1)
        covariance = patches @ patches.T / count - centre.outer(centre)
        kernels = conv.weight.flatten(1).double()
        mean = (kernels @ centre + conv.bias).to(x.dtype)
        variance = (kernels @ covariance * kernels).sum(1).clamp_min(0).to(x.dtype)
        with torch.no_grad():
            norm.running_mean.lerp_(mean, norm.momentum)
            norm.running_var.lerp_(variance * count / (count - 1), norm.momentum)
            norm.num_batches_tracked += 1
        scale = norm.weight * (variance + norm.eps).rsqrt()
        shift = norm.bias + (conv.bias - mean) * scale
        pooled = F.max_pool2d(F.conv2d(x, conv.weight * scale[:, None, None, None], padding=1), 2)
        return (pooled + shift[:, None, None]).relu_()


class EfficientNet(nn.Module):
    """EfficientNet-B0 on one channel. Maps (batch, bands, frames) to (batch, 1280)."""

    def __init__(self) -> None:
        super().__init__()
        options = {"in_chans": 1, "global_pool": "", "drop_path_rate": 0.2, "bn_momentum": 0.01}
        self.net = create_backbone("tf_efficientnet_b0", extra="audio", **options)
        self.width = 1280

    def forward(self, spectrograms: Tensor) -> Tensor:
        # Unlike timm's adaptive pooling, amax has a deterministic backward pass on a GPU.
        return self.net(spectrograms[:, None]).amax((2, 3))

    def sequence(self, spectrograms: Tensor) -> Tensor:
        """(batch, frames / 32, width)."""
        return self.net(spectrograms[:, None]).amax(2).mT


class StandardisedLinear(nn.Linear):
    """A linear layer on embeddings, which are standardised if `fit` has been called."""

    mean: Tensor
    deviation: Tensor

    def __init__(self, width: int, classes: int) -> None:
        super().__init__(width, classes)
        self.register_buffer("mean", torch.zeros(width))
        self.register_buffer("deviation", torch.ones(width))

    def forward(self, embeddings: Tensor) -> Tensor:
        return super().forward((embeddings - self.mean) / self.deviation)

    def fit(self, embeddings: Tensor) -> None:
        deviation, mean = torch.std_mean(embeddings, dim=0)
        self.mean.copy_(mean)
        # A unit that is nearly silent here must not drown the others when it fires.
        self.deviation.copy_(deviation.clamp_min(0.1 * deviation.mean() + 1e-6))


class NormalisedLinear(StandardisedLinear):
    """With BatchNorm in front, so that it need not first learn to cancel the embeddings' mean."""

    def __init__(self, width: int, outputs: int) -> None:
        super().__init__(width, outputs)
        self.norm = nn.BatchNorm1d(width)

    def forward(self, embeddings: Tensor) -> Tensor:
        return F.linear(
            self.norm((embeddings - self.mean) / self.deviation), self.weight, self.bias
        )


class TimeHead(nn.Module):
    """Maps a sequence to logits (batch, steps, classes). Each step hears its neighbours."""

    def __init__(self, width: int, classes: int, steps: int) -> None:
        super().__init__()
        self.steps = steps
        self.narrow = StandardisedLinear(width, _CONTEXT_WIDTH)
        self.context = nn.Sequential(
            nn.BatchNorm1d(2 * _CONTEXT_WIDTH),
            nn.Conv1d(2 * _CONTEXT_WIDTH, _CONTEXT_WIDTH, 3, padding=1, bias=False),
            nn.BatchNorm1d(_CONTEXT_WIDTH),
            nn.ReLU(),
        )
        self.out = nn.Linear(_CONTEXT_WIDTH, classes)
        nn.init.constant_(self.out.bias, -3.0)  # Most of the time, a class is absent.

    def forward(self, sequence: Tensor) -> Tensor:
        x = self.narrow(sequence)
        if (length := x.shape[1]) != self.steps:
            starts = torch.arange(self.steps, device=x.device)[:, None] * length / self.steps
            times = torch.arange(length, device=x.device)
            overlaps = (times + 1).minimum(starts + length / self.steps) - times.maximum(starts)
            x = (overlaps.clamp_min(0) * self.steps / length).to(x.dtype) @ x
        # What is heard nearby tells the class, and what is heard now tells whether it goes on.
        nearby = F.max_pool1d(x.mT, _CONTEXT_STEPS, 1, _CONTEXT_STEPS // 2)
        return self.out(self.context(torch.cat([x.mT, nearby], 1)).mT)

    def fit(self, sequences: Tensor) -> None:
        self.narrow.fit(sequences.flatten(0, 1))


def make_encoder(config: Any) -> Cnn | EfficientNet:
    if config.encoder == "efficientnet":
        return EfficientNet()
    return Cnn(config.channels, config.width, config.dropout)


def make_projector(inputs: int, width: int, dropout: float) -> nn.Module:
    return nn.Sequential(
        nn.Dropout(dropout),
        nn.Linear(inputs, width, bias=False),
        nn.BatchNorm1d(width),
        nn.ReLU(),
        nn.Linear(width, width, bias=False),
    )


def barlow_twins(first: Tensor, second: Tensor, off_diagonal_weight: float) -> dict[str, Tensor]:
    """How far the correlation of two views' projections (batch, width) is from the identity.

    Returns the "loss", and its unweighted "diagonal" and "off_diagonal" sums.
    """
    # Half precision cannot tell a correlation near 1 from 1.
    with torch.autocast(first.device.type, enabled=False):
        correlation = _standardise(first).T @ _standardise(second) / len(first)
        same = correlation.diagonal()
        diagonal = (same - 1).square().sum()
        off_diagonal = correlation.square().sum() - same.square().sum()
    loss = diagonal + off_diagonal_weight * off_diagonal
    return {"loss": loss, "diagonal": diagonal, "off_diagonal": off_diagonal}


def _standardise(x: Tensor) -> Tensor:
    x = x.to(torch.promote_types(x.dtype, torch.float32))
    variance, mean = torch.var_mean(x, dim=0, correction=0)
    return (x - mean) * (variance + 1e-5).rsqrt()
