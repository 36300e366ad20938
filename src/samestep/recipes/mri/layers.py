"""The transformer layer of NiT, in its plain form and in faster forms with the same result.

Tokens are (cubes, tokens, width), the class token first.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

ALIGNMENT = 32
"""A GPU's fast matrix kernels need aligned widths; the published 309 and 234 are not."""

_FEW_TOKENS = 128
"""Up to this many, a CPU is quicker at two plain products than at the fused attention kernel."""


class Attention(nn.Module):
    def __init__(self, width: int, heads: int, dropout: float) -> None:
        super().__init__()
        self.heads = heads
        self.scale = (width // heads) ** -0.5
        self.qkv = nn.Linear(width, 3 * width, bias=False)
        self.out = nn.Linear(width, width)
        self.dropout = nn.Dropout(dropout)

    def _project(self, x: Tensor) -> list[Tensor]:
        """Queries, keys and values, each (cubes, heads, tokens, head width)."""
        parts = self.qkv(x).unflatten(-1, (3, self.heads, -1)).unbind(2)
        return [part.transpose(1, 2) for part in parts]

    def forward(self, x: Tensor, rewritten: bool = False) -> Tensor:
        query, key, value = self._project(x)
        if rewritten and x.is_cpu and x.shape[1] <= _FEW_TOKENS:
            mixed = (query * self.scale @ key.mT).softmax(-1) @ value
        else:
            mixed = F.scaled_dot_product_attention(query, key, value)
        return self.dropout(self.out(mixed.transpose(1, 2).flatten(2)))

    def class_token(self, x: Tensor) -> Tensor:
        """`self(x)[:, :1]`, without any token's key or value.

        q·(Kx) is (Kᵀq)·x and Σ a(Vx) is V(Σ ax), so each matrix meets one vector per head.
        """
        to_query, to_key, to_value = self.qkv.weight.unflatten(0, (3, self.heads, -1))
        query = torch.einsum("cw,hdw->chd", x[:, 0], to_query) * self.scale
        probe = torch.einsum("chd,hdw->chw", query, to_key)
        attended = (probe @ x.mT).softmax(-1) @ x
        mixed = torch.einsum("chw,hdw->chd", attended, to_value)
        return self.dropout(self.out(mixed.flatten(1)))[:, None]

    def weights(self, x: Tensor) -> Tensor:
        """(cubes, queries, keys), averaged over the heads."""
        query, key, _ = self._project(x)
        return (query @ key.mT * self.scale).softmax(-1).mean(1)


class Mlp(nn.Module):
    def __init__(self, width: int, hidden: int, dropout: float) -> None:
        super().__init__()
        self.expand = nn.Linear(width, hidden)
        self.reduce = nn.Linear(hidden, width)
        self.dropout = nn.Dropout(dropout)

    def forward(self, x: Tensor, aligned: bool = False) -> Tensor:
        """With `aligned`, hidden units of zero weight are added, which change nothing."""
        bias: Tensor
        expand, bias, reduce = self.expand.weight, self.expand.bias, self.reduce.weight
        if aligned and (extra := -len(bias) % ALIGNMENT):
            expand = F.pad(expand, (0, 0, 0, extra))
            bias, reduce = F.pad(bias, (0, extra)), F.pad(reduce, (0, extra))
        hidden = self.dropout(F.gelu(F.linear(x, expand, bias)))
        return self.dropout(F.linear(hidden, reduce, self.reduce.bias))

    def mean_token(self, x: Tensor) -> Tensor:
        """`self(x).mean(1, keepdim=True)` where no dropout follows the second matrix."""
        return self.reduce(F.gelu(self.expand(x)).mean(1, keepdim=True))


class PreNormLayer(nn.Module):
    """Cubes skip the layer where `kept`, (cubes, 1, 1), is zero."""

    def __init__(self, width: int, heads: int, hidden: int, dropout: float) -> None:
        super().__init__()
        self.attention_norm = nn.LayerNorm(width)
        self.attention = Attention(width, heads, dropout)
        self.mlp_norm = nn.LayerNorm(width)
        self.mlp = Mlp(width, hidden, dropout)

    def forward(self, x: Tensor, kept: Tensor | None = None, rewritten: bool = False) -> Tensor:
        x = _add(x, self.attention(self.attention_norm(x), rewritten), kept)
        return _add(x, self.mlp(self.mlp_norm(x), aligned=rewritten), kept)

    def class_token(self, x: Tensor, kept: Tensor | None) -> Tensor:
        """`self(x, kept)[:, 0]`."""
        x = _add(x[:, :1], self.attention.class_token(self.attention_norm(x)), kept)
        return _add(x, self.mlp(self.mlp_norm(x), aligned=True), kept)[:, 0]

    def mean_token(self, x: Tensor, kept: Tensor | None) -> Tensor:
        """`self(x, kept).mean(1)`."""
        if self.training and self.mlp.dropout.p > 0:
            return self(x, kept, rewritten=True).mean(1)
        x = _add(x, self.attention(self.attention_norm(x), rewritten=True), kept)
        return _add(x.mean(1, keepdim=True), self.mlp.mean_token(self.mlp_norm(x)), kept)[:, 0]


def _add(x: Tensor, branch: Tensor, kept: Tensor | None) -> Tensor:
    return x + (branch if kept is None else branch * kept)
