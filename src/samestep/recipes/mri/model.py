"""NiT and MINiT (Singla et al., Multiple Instance Neuroimage Transformer, arXiv:2208.09567).

Both map volumes (batch, size, size, size) to (batch, outputs). Several channels are a last axis.
"""

from typing import Any

import torch
from torch import Tensor, nn

from samestep.recipes.mri.layers import PreNormLayer
from samestep.recipes.mri.settings import Model


def build(model: Model, size: int, outputs: int, channels: int = 1) -> "NiT":
    return (MINiT if model.name == "minit" else NiT)(model, size, outputs, channels)


def cut(volumes: Tensor, side: int) -> Tensor:
    """(batch, size, size, size, …) into cubes, (batch, cubes, side, side, side, …), row-major."""
    n, channels = volumes.shape[1] // side, volumes.shape[4:]
    cubes = volumes.reshape(-1, n, side, n, side, n, side, *channels).movedim((3, 5), (2, 3))
    return cubes.reshape(-1, n**3, side, side, side, *channels)


def join(cubes: Tensor) -> Tensor:
    """The inverse of `cut`."""
    n, side = round(cubes.shape[1] ** (1 / 3)), cubes.shape[-1]
    volumes = cubes.reshape(-1, n, n, n, side, side, side).permute(0, 1, 4, 2, 5, 3, 6)
    return volumes.reshape(-1, n * side, n * side, n * side)


class NiT(nn.Module):
    """A vision transformer over the cubic patches of a volume."""

    rewritten: bool = True
    """Align the MLP's width, spell attention out on a CPU, and let the last layer compute only
    what the pooling reads. False runs the plain layers on the same parameters."""

    layers: Any

    def __init__(self, model: Model, size: int, outputs: int, channels: int) -> None:
        super().__init__()
        self.skip_layers = model.skip_layers
        self.patch, self.pooling, self.blocks = model.patch, model.pooling, 1
        self.embedding = nn.Linear(model.patch**3 * channels, model.width)
        # A deviation of 1, as published: the usual 0.02 learns more slowly here.
        self.class_token = nn.Parameter(torch.randn(model.width))
        self.positions = nn.Parameter(torch.randn((size // model.patch) ** 3 + 1, model.width))
        self.dropout = nn.Dropout(model.embedding_dropout)
        self.layers = nn.ModuleList(
            PreNormLayer(model.width, model.heads, model.mlp, model.dropout)
            for _ in range(model.depth)
        )
        self.norm = nn.LayerNorm(model.width)
        self.head = nn.Linear(model.width, outputs)

    def forward(self, volumes: Tensor, kept: Tensor | None = None) -> Tensor:
        """`kept` is (batch, depth): zero where a volume skips a layer, else one."""
        masks = [None] * len(self.layers) if kept is None else list(kept.T[..., None, None])
        *layers, last = self.running_layers()
        x = self.dropout(self.tokens(volumes))
        for layer, mask in zip(layers, masks, strict=False):
            x = layer(x, mask, self.rewritten)
        if not self.rewritten:
            x = self.pooled_tokens(last(x, masks[-1])).mean(1)
        elif self.pooling == "class":
            x = last.class_token(x, masks[-1])
        else:
            x = last.mean_token(x, masks[-1])
        return self.head(self.norm(x))

    def running_layers(self) -> list[Any]:
        skipped = () if self.training else self.skip_layers
        return [layer for number, layer in enumerate(self.layers) if number not in skipped]

    def tokens(self, volumes: Tensor) -> Tensor:
        """The first layer's input: (batch × blocks, patches + 1, width)."""
        patches = self.embedding(cut(volumes, self.patch).flatten(2))
        class_token = self.class_token.expand(patches.shape[0], 1, -1)
        return torch.cat([class_token, patches], dim=1) + self.positions

    def pooled_tokens(self, x: Tensor) -> Tensor:
        """The tokens whose mean the head reads."""
        return x[:, :1] if self.pooling == "class" else x


class MINiT(NiT):
    """A NiT applied to each block of the volume, and a linear layer over the blocks' logits."""

    def __init__(self, model: Model, size: int, outputs: int, channels: int) -> None:
        super().__init__(model, model.block, outputs, channels)
        self.block, self.blocks = model.block, (size // model.block) ** 3
        self.block_positions = nn.Parameter(torch.randn(self.blocks, *self.positions.shape))
        self.combine = nn.Linear(self.blocks * outputs, outputs)

    def forward(self, volumes: Tensor, kept: Tensor | None = None) -> Tensor:
        if kept is not None:
            kept = kept[:, None].expand(-1, self.blocks, -1).flatten(0, 1)
        return self.combine(super().forward(volumes, kept).reshape(-1, self.combine.in_features))

    def tokens(self, volumes: Tensor) -> Tensor:
        tokens = super().tokens(cut(volumes, self.block).flatten(0, 1))
        return (tokens.unflatten(0, (-1, self.blocks)) + self.block_positions).flatten(0, 1)
