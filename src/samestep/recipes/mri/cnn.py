"""A small convolutional network, which needs far fewer scans than a transformer."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from samestep.recipes.mri.settings import Config

_MAP_SIDE = 16


class Cnn(nn.Module):
    """Strided convolutions, each with twice the channels, and a linear layer over all places.

    Heads lie alike in the grid, so a place has a meaning, which pooling would lose. It maps
    volumes (batch, size, size, size), with any channels as a last axis, to (batch, outputs).
    """

    def __init__(self, config: Config, outputs: int) -> None:
        super().__init__()
        self.is_symmetric, inputs, side = config.augment.mirror, config.channels, config.grid_size
        self.stages = nn.Sequential()
        for halvings in reversed(range(config.model.depth)):
            width = max(1, config.model.width >> halvings)
            conv = nn.Conv3d(inputs, width, 3, stride=2, padding=1, bias=False)
            self.stages.append(nn.Sequential(conv, nn.BatchNorm3d(width), nn.ReLU(inplace=True)))
            inputs, side = width, (side + 1) // 2
        self.dropout = nn.Dropout(config.model.dropout)
        self.head = nn.Linear(inputs * side**3, outputs)
        nn.init.zeros_(self.head.weight)

    def forward(self, volumes: Tensor, kept: None = None) -> Tensor:
        """If it was trained with mirroring, evaluation averages a scan and its mirror image."""
        features = self._features(volumes)
        if self.is_symmetric and not self.training:
            features = (features + self._features(volumes.flip(1))) / 2
        return self.head(self.dropout(features.flatten(1)))

    def evidence(self, volumes: Tensor, reference: Tensor) -> Tensor:
        """Each block's share of the evidence: (batch, n, n, n).

        That is how far the answer moves when the block alone is swapped with that of `reference`,
        to first order. The answer is the lead of the first class over the second, or the quantity.
        """
        with torch.enable_grad():
            outputs = self(scans := volumes.detach().requires_grad_())
            leading = outputs.topk(min(2, outputs.shape[1])).values
            (slopes,) = torch.autograd.grad((leading[:, 0] - leading[:, 1:].sum(1)).sum(), scans)
        moves = (slopes * (volumes - reference)).reshape(*volumes.shape[:4], -1).sum(4)
        maps = F.adaptive_avg_pool3d(moves, min(_MAP_SIDE, len(reference))).abs() + 1e-12
        return maps / maps.sum((1, 2, 3), keepdim=True)

    def _features(self, volumes: Tensor) -> Tensor:
        return self.stages(volumes.reshape(*volumes.shape[:4], -1).permute(0, 4, 1, 2, 3))
