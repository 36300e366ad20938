"""RSPNet's objective (Chen et al., AAAI 2021): MoCo's contrast, plus relative playback speed.

A query clip has two keys from another window of its video: one at its own speed, one at the other.
Both should look like it, but only the first should move like it.
"""

from collections.abc import Mapping

import torch
from torch import Tensor, nn
from torch.nn import functional as F

APPEARANCE, MOTION = 0, 1  # along the second axis of what `Heads` returns
WIDTH = 128
MARGIN = 2.0


class Heads(nn.Module):
    """The two heads: features (batch, channels) to unit vectors (batch, 2, 128)."""

    def __init__(self, channels: int, hidden_layer: bool) -> None:
        super().__init__()

        def head() -> nn.Module:
            hidden = [nn.Linear(channels, channels), nn.ReLU()] if hidden_layer else []
            return nn.Sequential(*hidden, nn.Linear(channels, WIDTH))

        self.appearance, self.motion = head(), head()

    def forward(self, features: Tensor) -> Tensor:
        vectors = torch.stack([self.appearance(features), self.motion(features)], 1)
        return F.normalize(vectors.float(), dim=2)


class Queue(nn.Module):
    """The latest keys, as a ring of unit vectors."""

    keys: Tensor
    position: Tensor

    def __init__(self, length: int, width: int = WIDTH) -> None:
        super().__init__()
        self.register_buffer("keys", F.normalize(torch.randn(length, width), dim=1))
        self.register_buffer("position", torch.zeros((), dtype=torch.int64))

    def push(self, keys: Tensor) -> None:
        """Overwrite the oldest entries."""
        rows = self.position + torch.arange(len(keys), device=keys.device)
        self.keys.index_copy_(0, rows % len(self.keys), keys)
        self.position.add_(len(keys)).remainder_(len(self.keys))


def speed_advantage(vectors: Mapping[str, Tensor]) -> Tensor:
    """(batch,): by how much, in cosine, a query moves more like its key of the same speed."""
    query, same, other = (vectors[name][:, MOTION] for name in ("query", "same", "other"))
    return (query * (same - other)).sum(1)


def _appearance_logits(
    vectors: Mapping[str, Tensor], queue: Tensor, temperature: float
) -> tuple[Tensor, Tensor]:
    """Those of the two keys (batch, 2), the one of the same speed first, and those of the queue."""
    query = vectors["query"][:, APPEARANCE] / temperature
    keys = torch.stack([vectors["same"][:, APPEARANCE], vectors["other"][:, APPEARANCE]], 1)
    positives = (query[:, None] * keys).sum(2)
    with torch.autocast(query.device.type, enabled=False):  # as exact as the positives
        return positives, query @ queue.T


def appearance_ranks(vectors: Mapping[str, Tensor], queue: Tensor) -> Tensor:
    """(batch, 2): for each of a query's two keys, how many in the queue look more like it."""
    positives, negatives = _appearance_logits(vectors, queue, temperature=1.0)
    return (negatives[:, None] > positives[..., None]).sum(2)


def rspnet_loss(
    vectors: Mapping[str, Tensor],
    queue: Tensor,
    temperature: float,
    motion_weight: float,
    appearance_weight: float = 1.0,
) -> dict[str, Tensor]:
    """The loss and its metrics, from `Heads`' vectors for "query", "same" and "other"."""
    positives, negatives = _appearance_logits(vectors, queue, temperature)
    contrast = torch.logaddexp(positives, negatives.logsumexp(1, keepdim=True)) - positives
    appearance = contrast.sum(1).mean()

    advantage = speed_advantage(vectors)
    motion = (MARGIN - advantage / temperature).relu().mean()

    rank = (negatives > positives[:, :1]).sum(1)
    return {
        "loss": appearance_weight * appearance + motion_weight * motion,
        "appearance_loss": appearance,
        "motion_loss": motion,
        "appearance_top1": (rank < 1).float().mean(),
        "appearance_top5": (rank < 5).float().mean(),
        "speed_accuracy": (advantage > 0).float().mean(),
    }
