"""ImgGrnd, VidGrnd and VOGNet.

Sadhu, Chen and Nevatia, "Video Object Grounding using Semantic Roles in Language Description",
CVPR 2020. Shapes use B queries, R role slots, T words, V clips, F frames and P proposals.
"""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

import samestep
from samestep.recipes.grounding.boxes import CANVAS
from samestep.recipes.grounding.settings import Config, Network, Setting

MASKED_LOGIT = -1e4
"""The attention logit of a masked key. It is finite, so a frame of padding alone gives no NaN."""


def linear_relu(inputs: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(nn.Linear(inputs, outputs), nn.ReLU())


def mlp(inputs: int, hidden: int, outputs: int) -> nn.Sequential:
    return linear_relu(inputs, hidden).append(nn.Linear(hidden, outputs))


def pick(sequence: Tensor, positions: Tensor) -> Tensor:
    """The (B, N, width) vectors at (B, N) positions of a (B, T, width) sequence."""
    return sequence.gather(1, positions[..., None].expand(-1, -1, sequence.shape[-1]))


class BiLstm(nn.Module):
    """A bidirectional LSTM layer on right-padded sequences.

    It equals a packed `nn.LSTM`, but never reads the lengths on the host, so it can be captured.
    """

    def __init__(self, inputs: int, width: int) -> None:
        super().__init__()
        self.onward = nn.LSTM(inputs, width, batch_first=True)
        self.reverse = nn.LSTM(inputs, width, batch_first=True)

    def forward(self, x: Tensor, lengths: Tensor) -> Tensor:
        """(B, T, inputs) to (B, T, 2 × width). Positions past a length hold nothing of use."""
        t = torch.arange(x.shape[1], device=x.device)
        mirrored = torch.where(t < lengths[:, None], lengths[:, None] - 1 - t, t)
        # Autocast runs cuDNN's LSTM in float16 even in a bfloat16 run, which has no loss scaling,
        # and asks oneDNN for a bfloat16 LSTM even on a CPU that has none.
        with torch.autocast(x.device.type, enabled=False):
            reverse = pick(self.reverse(pick(x, mirrored))[0], mirrored)
            return torch.cat([self.onward(x)[0], reverse], -1)


class SentenceEncoder(nn.Module):
    """The sentence encoder. Row 0 of its embedding is an unknown word, and the last is padding."""

    def __init__(self, words: int, sizes: Network) -> None:
        super().__init__()
        self.padding = words + 1
        self.embedding = nn.Embedding(words + 2, sizes.embedding, padding_idx=self.padding)
        inputs = sizes.embedding, 2 * sizes.lstm
        self.layers = nn.ModuleList(BiLstm(width, sizes.lstm) for width in inputs)
        self.dropout = nn.Dropout(sizes.language_dropout)
        self.word = linear_relu(2 * sizes.lstm, sizes.encoder)
        self.role = linear_relu(2 * sizes.encoder, sizes.encoder)

    def forward(self, words: Tensor, spans: Tensor) -> tuple[Tensor, Tensor]:
        """The roles' vectors (B, R, encoder), and the top layer's final states (B, 2 × lstm)."""
        lengths = (words != self.padding).sum(1)
        x = self.embedding(words)
        for layer in self.layers:
            x = layer(self.dropout(x), lengths)
        onward, reverse = x.chunk(2, -1)
        final = torch.cat([pick(onward, lengths[:, None] - 1)[:, 0], reverse[:, 0]], -1)

        ends = pick(self.word(self.dropout(x)), spans.clamp_min(0).flatten(1))  # (B, 2R, encoder)
        roles = self.role(ends.unflatten(1, (-1, 2)).flatten(2))
        return roles * (spans[..., :1] >= 0), final


class PostNormLayer(nn.Module):
    """A post-norm transformer layer."""

    def __init__(self, width: int, heads: int, dropout: float) -> None:
        super().__init__()
        self.query, self.key, self.value, self.out = (
            nn.Linear(width, width, bias=False) for _ in range(4)
        )
        self.feed_forward = mlp(width, width // 2, width)
        self.attention_norm, self.feed_forward_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.dropout = nn.Dropout(dropout)
        self.width, self.heads, self.head_width = width, heads, math.ceil(width / heads)

    def attend(self, x: Tensor, bias: Tensor | None) -> Tensor:
        """x: (N, L, width). bias: added to the attention's logits, (N, heads, L, L)."""
        attended = F.scaled_dot_product_attention(
            self._split(self.query(x)),
            self._split(self.key(x)),
            self._split(self.value(x)),
            attn_mask=bias,
            dropout_p=self.dropout.p if self.training else 0.0,
            scale=self.width**-0.5,
        )
        # Not a reshape: the memory layout differs between kernels, which breaks the ONNX export.
        joined = torch.cat(attended[..., : self.head_width].unbind(1), -1)[..., : self.width]
        x = self.attention_norm(x + self.dropout(self.out(joined)))
        return self.feed_forward_norm(x + self.dropout(self.feed_forward(x)))

    def _split(self, x: Tensor) -> Tensor:
        """(N, heads, L, ·). Zeros fill the narrower last head, and align all for fused kernels."""
        if missing := self.heads * self.head_width - self.width:
            x = F.pad(x, (0, missing))
        x = x.unflatten(-1, (self.heads, self.head_width)).transpose(1, 2)
        return F.pad(x, (0, -self.head_width % 8)) if self.head_width % 8 else x


class Transformer(PostNormLayer):
    """A first layer and any `further` ones, which may share a bias from relative positions."""

    further: Any

    def __init__(
        self, width: int, layers: int, heads: int, dropout: float, relative: bool, masked: bool
    ) -> None:
        super().__init__(width, heads, dropout)
        self.position = nn.Linear(5, heads) if relative else None
        self.further = nn.ModuleList(
            PostNormLayer(width, heads, dropout) for _ in range(layers - 1)
        )
        self.masked = masked

    def forward(self, x: Tensor, positions: Tensor, real: Tensor) -> Tensor:
        """x: (N, L, width). positions: (N, L, 5). real: (N, L), false for padding."""
        bias = self._bias(positions, real)
        for layer in (self, *self.further):
            x = layer.attend(x, bias)
        return x

    def _bias(self, positions: Tensor, real: Tensor) -> Tensor | None:
        bias = None
        if self.position is not None:
            # W(p − q) = Wp − Wq, which spares an (N, L, L, 5) tensor. Not a matrix product,
            # because autocast would round the positions before they are subtracted.
            each = (positions[:, None] * self.position.weight[:, None]).sum(-1)  # (N, heads, L)
            bias = ((each + self.position.bias[:, None])[..., None] - each[..., None, :]).relu()
        if not self.masked:
            return None if bias is None else bias * self.width**-0.5
        mask = (~real[:, None, None]).to(positions.dtype) * MASKED_LOGIT
        return mask if bias is None else bias + mask


def _transformer(config: Config, name: str, width: int) -> Transformer | None:
    layers, heads, relative = config.transformer(name)
    dropout, masked = config.network.dropout, "padding" not in config.keep_faults
    return Transformer(width, layers, heads, dropout, relative, masked) if layers else None


class Grounder(nn.Module):
    """The network that scores each proposal for each role: ImgGrnd, VidGrnd or VOGNet."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        if config.clip_shape is None or config.vocabulary is None:  # `resolve` sets both.
            needed = "vocabulary" if config.clip_shape else "clip_shape and vocabulary"
            raise samestep.InputError(
                f"the weights do not tell the {needed} of their data.\nGive that, as in "
                "vocabulary=dic_anet.json."
            )
        sizes, width = config.network, config.network.encoder
        self.setting = config.setting
        self.language = SentenceEncoder(len(config.vocabulary), sizes)
        self.proposal = linear_relu(config.clip_shape[2], width)
        self.scene = linear_relu(config.clip_shape[3], width)
        self.objects = _transformer(config, "objects", 2 * width)
        self.multimodal = _transformer(config, "multimodal", 3 * width)
        self.verb = None
        self.head = mlp(3 * width, sizes.head, 1)
        if config.setting == "sep":
            self.verb = mlp(2 * width, sizes.head, 1)
            self.verb.requires_grad_("no_verb_loss" not in config.keep_faults)

    def forward(self, batch: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Gives "logits" (B, R, V, F, P), and in sep "verb_logits" (B, V).

        words: (B, T). spans: (B, R, 2), a role's first and last word, or −1 in an empty slot.
        features: (B, V, F, P, ·). scene: (B, V, F, ·). valid: (B, V, F, P).
        boxes: (B, V, F, P, 4), on the canvas and not shifted.
        """
        roles, sentence = self.language(batch["words"], batch["spans"])
        proposals, scene = self.proposal(batch["features"]), self.scene(batch["scene"])
        vision = torch.cat([proposals, scene[..., None, :].expand_as(proposals)], -1)
        clips = vision.shape[1]

        # From here on: (N, frames, proposals, ·), for the N videos that the setting shows.
        vision = arrange(vision, self.setting)
        positions = arrange(relative_to_canvas(batch["boxes"], self.setting), self.setting)
        real = arrange(batch["valid"], self.setting)
        if self.objects is not None:
            seen = self.objects(vision.flatten(1, 2), positions.flatten(1, 2), real.flatten(1))
            vision = seen.unflatten(1, vision.shape[1:3])

        filled = batch["spans"][..., 0] >= 0
        if self.setting in ("svsq", "sep"):
            roles, filled = (
                x[:, None].expand(-1, clips, *x.shape[1:]).flatten(0, 1) for x in (roles, filled)
            )
        logits = self.head(self._pair(vision, roles, positions, real, filled))[..., 0]
        output = {"logits": unarrange(logits, self.setting, clips).permute(0, 4, 1, 2, 3)}

        if self.verb is not None:
            said = self.language.word(sentence)[:, None].expand(-1, clips, -1)
            output["verb_logits"] = self.verb(torch.cat([said, scene.mean(2)], -1))[..., 0]
        return output

    def _pair(
        self, vision: Tensor, roles: Tensor, positions: Tensor, real: Tensor, filled: Tensor
    ) -> Tensor:
        """One token for each proposal and role: (N, frames, proposals, R, 3 × encoder)."""
        grid = (*vision.shape[:3], roles.shape[1], -1)
        seen, said = vision[:, :, :, None].expand(grid), roles[:, None, None].expand(grid)
        pairs = torch.cat([seen, said], -1)
        if self.multimodal is None:
            return pairs
        positions = positions[:, :, :, None].expand(grid)
        real = real[..., None] & filled[:, None, None]
        each_frame = (x.flatten(2, 3).flatten(0, 1) for x in (pairs, positions, real))
        return self.multimodal(*each_frame).reshape(pairs.shape)


def relative_to_canvas(boxes: Tensor, setting: Setting) -> Tensor:
    """(B, V, F, P, 5): corners as shares of the canvas, then the frame, with each clip's shift."""
    clips, frames = boxes.shape[1:3]
    slot = torch.arange(clips, device=boxes.device, dtype=boxes.dtype)[:, None, None]
    frame = torch.arange(frames, device=boxes.device, dtype=boxes.dtype)[:, None]
    right = slot if setting == "spat" else 0
    later = slot * frames if setting == "temp" else 0
    x1, y1, x2, y2 = boxes.unbind(-1)
    width, height = CANVAS
    corners = [x1 / width + right, y1 / height, x2 / width + right, y2 / height]
    return torch.stack([*corners, (frame + later).expand_as(x1)], -1)


def arrange(x: Tensor, setting: Setting) -> Tensor:
    """(B, V, F, P, …) to (B, V·F, P, …) in temp, (B, F, V·P, …) in spat, else (B·V, F, P, …)."""
    if setting == "spat":
        return x.transpose(1, 2).flatten(2, 3)
    return x.flatten(1, 2) if setting == "temp" else x.flatten(0, 1)


def unarrange(x: Tensor, setting: Setting, clips: int) -> Tensor:
    """The inverse of `arrange`."""
    if setting == "spat":
        return x.unflatten(2, (clips, -1)).transpose(1, 2)
    return x.unflatten(1, (clips, -1)) if setting == "temp" else x.unflatten(0, (-1, clips))


class ClipScorer(nn.Module):
    """The exported network: a sentence and one clip give a score for each role and proposal."""

    def __init__(self, grounder: Grounder) -> None:
        super().__init__()
        self.grounder = grounder

    def forward(
        self,
        words: Tensor,
        spans: Tensor,
        features: Tensor,
        scene: Tensor,
        boxes: Tensor,
        valid: Tensor,
    ) -> Tensor:
        clip = {"features": features, "scene": scene, "boxes": boxes, "valid": valid}
        batch = {"words": words, "spans": spans} | {k: v[:, None] for k, v in clip.items()}
        return self.grounder(batch)["logits"][:, :, 0].sigmoid() * valid[:, None]
