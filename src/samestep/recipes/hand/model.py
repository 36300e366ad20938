"""simpleHand: a backbone, a 2D head, and a decoder that grows 21 sampled tokens into a mesh.

Zhou et al., "A Simple Baseline for Efficient Hand Mesh Reconstruction", CVPR 2024.
"""

import math
from collections.abc import Sequence
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import samestep
from samestep.recipes.common.weights.pretrained import create_backbone, load_pretrained
from samestep.recipes.hand.geometry import JOINTS

MANO_VERTICES = 778
WIDTH = 256
UPSAMPLING = 4
NORM_EPS = 1e-5


def position_code(rows: int, columns: int) -> Tensor:
    """(WIDTH, rows, columns): sines and cosines of the row, then of the column."""

    def along(n: int) -> Tensor:
        angles = 2 * math.pi * torch.arange(1, n + 1) / (n + 1e-6)
        phases = angles / 10000 ** (torch.arange(WIDTH // 4)[:, None] / (WIDTH // 4))
        return torch.stack([phases.sin(), phases.cos()], dim=1).flatten(0, 1)

    return torch.cat(torch.broadcast_tensors(along(rows)[:, :, None], along(columns)[:, None]))


def sample_at(features: Tensor, points: Tensor) -> Tensor:
    """Bilinear samples (batch, n, channels) of (batch, channels, rows, columns) features.

    `points` is (batch, n, 2) as (x, y), with 0 and 1 at the corner cells. This is `grid_sample`
    as a matrix product, because that function has no deterministic gradient on CUDA.
    """

    def weights(share: Tensor, n: int) -> Tensor:
        cells = torch.arange(n, device=share.device)
        return (1 - (share[..., None] * (n - 1) - cells).abs()).clamp_min(0)

    x, y = points.clamp(0, 1).unbind(-1)
    rows, columns = features.shape[2:]
    grid = weights(y, rows)[..., :, None] * weights(x, columns)[..., None, :]
    return grid.flatten(2) @ features.flatten(2).mT


class DecoderStage(nn.Module):
    """Transformer blocks, with a change of width before them and of token count after them."""

    def __init__(
        self, tokens: tuple[int, int], widths: tuple[int, int], depth: int, **options: Any
    ) -> None:
        super().__init__()
        kind = samestep.require("timm.models.vision_transformer", "hand").Block
        block = partial(kind, widths[1], 4, qkv_bias=True, **options)
        self.embedding = nn.Parameter(torch.randn(1, tokens[0], widths[0]) * 0.02)
        self.narrow = nn.Linear(*widths)
        self.block, self.further = block(), nn.Sequential(*(block() for _ in range(depth - 1)))
        self.grow = nn.Linear(*tokens)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.grow(self.further(self.block(self.narrow(tokens + self.embedding))).mT).mT


class MeshDecoder(nn.Module):
    """The decoder from a feature map and 21 places in it to `points` positions in 3D."""

    code: Tensor

    def __init__(
        self,
        channels: int,
        grid: Sequence[int],
        points: int,
        dropout: float,
        depths: Sequence[int] = (1, 1, 1),
        norm_eps: float = NORM_EPS,
    ) -> None:
        super().__init__()
        self.upsample = nn.Sequential(
            nn.ConvTranspose2d(channels, WIDTH, UPSAMPLING, stride=UPSAMPLING, bias=False),
            nn.BatchNorm2d(WIDTH),
            nn.ReLU(),
        )
        code = position_code(grid[0] * UPSAMPLING, grid[1] * UPSAMPLING)
        self.register_buffer("code", code, persistent=False)
        # The published counts are for MANO's mesh. Other outputs keep their proportions.
        tokens = [JOINTS, *(max(JOINTS, n * points // MANO_VERTICES) for n in (84, 336)), points]
        widths = [WIDTH, WIDTH, 128, 64]
        stages = zip(pairwise(tokens), pairwise(widths), depths, strict=True)
        norm = partial(nn.LayerNorm, eps=norm_eps)
        options: Any = {"attn_drop": dropout, "drop_path": dropout, "norm_layer": norm}
        self.stages = nn.Sequential(*(DecoderStage(*sizes, **options) for sizes in stages))
        self.position = nn.Linear(widths[-1], 3)

    def forward(self, features: Tensor, places: Tensor) -> Tensor:
        tokens = self.stages(sample_at(self.upsample(features) + self.code, places))
        with _full_precision(tokens):
            return self.position(tokens.float())


class TimmBackbone(nn.Module):
    """Any timm model, from RGB values of 0 to 255 to a (batch, channels, rows, columns) map.

    It normalises them as the model was pretrained, or `as_original`: BGR from −0.5 to 0.5.
    """

    net: Any
    mean: Tensor
    std: Tensor

    def __init__(
        self, name: str, image_size: int, drop_path: float, as_original: bool = False
    ) -> None:
        super().__init__()
        self.as_original = as_original
        self.name = name = name.removeprefix("timm/")
        self.options: dict[str, Any] = {}
        published = samestep.require("timm", "hand").get_pretrained_cfg(name.partition(".")[0])
        if published and published.fixed_input_size:
            self.options["img_size"] = image_size
        dropping = {"drop_path_rate": drop_path} if drop_path else {}
        try:
            self.net = create_backbone(name, extra="hand", **self.options, **dropping)
            for key in ("mean", "std"):
                values = 255 * torch.tensor(self.net.pretrained_cfg[key]).reshape(3, 1, 1)
                self.register_buffer(key, values, persistent=False)
            self.channels, *self.grid = self._probe(image_size)
        except (TypeError, AssertionError, RuntimeError) as error:
            raise samestep.InputError(
                f"backbone={name} does not run with image_size={image_size} and "
                f"drop_path={drop_path} ({error}). Try drop_path=0, or the size it was made for."
            ) from error

    def forward(self, images: Tensor) -> Tensor:
        images = images.flip(1) / 255 - 0.5 if self.as_original else (images - self.mean) / self.std
        # Where the trainer keeps the kernels plain, as for FastViT on a CPU, it has a reason.
        kernels = (p for p in self.parameters() if p.ndim == 4 and p.shape[1] == 3)
        if self.training and images.is_cpu and all(p.is_contiguous() for p in kernels):
            images = images.contiguous()
        features = self.net.forward_features(images)
        if features.ndim == 3:
            patches = features[:, getattr(self.net, "num_prefix_tokens", 0) :]
            return patches.mT.unflatten(2, (math.isqrt(patches.shape[1]), -1))
        if features.shape[1] != self.net.num_features == features.shape[3]:
            return features.permute(0, 3, 1, 2)
        return features

    def load_pretrained(self, file: Path | None) -> None:
        otherwise = (
            "Or give pretrained=FILE with a copy of them, or pretrained=false to start from "
            "random weights."
        )
        load_pretrained(self.net, self.name, otherwise=otherwise, file=file, **self.options)

    def _probe(self, image_size: int) -> torch.Size:
        """Find the map's shape, and freeze the layers that only timm's classifier would use."""
        parameters = [p for p in self.parameters() if p.requires_grad]
        with torch.enable_grad():
            features = self.eval()(torch.zeros(1, 3, image_size, image_size))
            gradients = torch.autograd.grad(features.sum(), parameters, allow_unused=True)
        for parameter, gradient in zip(parameters, gradients, strict=True):
            parameter.requires_grad_(gradient is not None)
        self.train()
        return features.shape[1:]


class SimpleHand(nn.Module):
    """The whole network. It maps (batch, 3, side, side) crops of 0 to 255 to a dict of:

    - "uv": (batch, 21, 2), the joints' pixels divided by the side;
    - "joints": (batch, 21, 3), metres, in the crop's axes;
    - "vertices": (batch, vertices, 3) likewise. With `vertices=0` the decoder gives the joints.

    `decoder` are further arguments of `MeshDecoder`.
    """

    regressor: Tensor

    def __init__(
        self,
        backbone: TimmBackbone,
        vertices: int,
        dropout: float = 0.1,
        head_gain: float = 1.0,
        **decoder: Any,
    ) -> None:
        super().__init__()
        self.vertices, self.head_gain = vertices, head_gain
        self.backbone = backbone
        self.head = nn.Linear(backbone.channels, 2 * JOINTS)
        self.decoder = MeshDecoder(
            backbone.channels, backbone.grid, vertices or JOINTS, dropout, **decoder
        )
        if vertices:
            self.register_buffer("regressor", torch.full((JOINTS, vertices), 1 / vertices))

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        features = self.backbone(images)
        with _full_precision(features):
            uv = self.head(features.mean((2, 3), dtype=torch.float32)).unflatten(1, (JOINTS, 2))
        uv = 0.5 + (uv - 0.5) * self.head_gain
        points = self.decoder(features, uv) * self.head_gain
        if not self.vertices:
            return {"uv": uv, "joints": points}
        with _full_precision(points):
            return {"uv": uv, "joints": self.regressor @ points, "vertices": points}


def _full_precision(like: Tensor) -> torch.autocast:
    """For coordinates, which bfloat16 would round to a pixel or half a millimetre."""
    return torch.autocast(like.device.type, enabled=False)
