"""`video`: learn an encoder from videos without their labels."""

import copy
import logging
from typing import Annotated, Any, Literal

import pydantic
import torch
from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt
from torch import Tensor

import samestep
from samestep.recipes.common import pretraining
from samestep.recipes.common.results.answers import Rows
from samestep.recipes.common.settings import Fraction
from samestep.recipes.common.weights.transfer import differences
from samestep.recipes.video import augment, base, datasets, objective, original, retrieval, windows
from samestep.recipes.video.backbones import build_backbone

log = logging.getLogger(__name__)

_SMALL = {
    **base.SMALL,
    "speed": 4,
    "motion_weight": 5.0,
    "queue_size": 128,
    "key_momentum": 0.99,
    "norm_groups": 2,
    "steps": 1200,
}


class Pretrain(base.VideoTask, pretraining.Pretraining):
    """RSPNet pre-training: it matches clips of the same video, and clips at the same speed.

    Labels, where there are any, only score the encoder, beside one with random weights.
    """

    class Config(base.VideoConfig):
        speed: Annotated[int, pydantic.Field(ge=2, le=16)] = 2
        """Clips at normal speed are compared with clips this many times as fast."""
        motion_weight: NonNegativeFloat = 1.0
        """The weight of the speed loss."""
        appearance_weight: NonNegativeFloat = 1.0
        """The weight of the appearance loss."""
        head: Literal["linear", "mlp"] = "linear"
        """The appearance and motion heads. mlp adds a hidden layer to each."""
        temperature: PositiveFloat = 0.07
        """Both losses divide their cosines by it."""
        queue_size: PositiveInt = 16384
        """How many earlier keys serve as negatives."""
        key_momentum: Fraction = 0.999
        """The share of its weights that the key encoder keeps at each step."""
        norm_groups: PositiveInt = 4
        """BatchNorm treats each forward pass as this many groups, and keys are shuffled among them,
        so that batch statistics cannot reveal a query's key. 1 is plain BatchNorm."""

        batch_size = 256
        epochs = 200
        optimizer = {"reference_batch": 64}  # type: ignore[assignment]
        evaluate = {"best": "last", "every": "25%"}  # type: ignore[assignment]

    presets = {
        "small": _SMALL,
        "resnet18": {},
        "resnet34": {"backbone": "resnet34"},
        "resnet50": {"backbone": "resnet50", "batch_size": 128},
        "c3d": {"backbone": "c3d", "batch_size": 128},
        "r2plus1d": {"backbone": "r2plus1d", "batch_size": 128, "optimizer": {"lr": 0.05}},
        "s3dg": {"backbone": "s3dg", "image_size": 224, "optimizer": {"lr": 0.05}},
        "demo": _SMALL | {"image_size": 32, "speed": 2, "steps": 500, "evaluate": {"every": "50%"}},
    }
    commands = {"search": retrieval.search}
    original_settings = staticmethod(original.pretraining_settings)
    draw_unlabelled = False  # the random encoder may not have embedded them

    clip_frames: Tensor
    _has_said_slow = False

    def __init__(self, config: Any) -> None:
        super().__init__(config, config.norm_groups)
        self.group_size = 2 * config.norm_groups
        self.heads = objective.Heads(self.backbone.channels, hidden_layer=config.head == "mlp")
        self.key_backbone = copy.deepcopy(self.backbone).requires_grad_(False)
        self.key_heads = copy.deepcopy(self.heads).requires_grad_(False)
        self.queue = objective.Queue(config.queue_size)
        _, clip_frames = windows.speed_clips(config.frames, config.speed)
        self.register_buffer("clip_frames", torch.from_numpy(clip_frames), persistent=False)
        self._baseline = pretraining.RandomEncoder(config.seed, build_backbone, config.backbone)

    @classmethod
    def resolve(cls, config: Any, source: Any) -> Any:
        length, multiple = config.frames * config.speed, 2 * config.norm_groups
        files = cls.divide(cls.list_files(config), config)
        config = cls.fit_to_data(config, source, files, length, multiple)
        if config.queue_size < config.batch_size:
            raise samestep.InputError(
                f"queue_size={config.queue_size} cannot hold the keys of a batch of "
                f"{config.batch_size}. Raise queue_size, or lower batch_size."
            )
        return config

    def training_windows(self) -> datasets.WindowSampler:
        return datasets.WindowSampler.two_speeds(self.config)

    def dataset(self, split: str) -> Any:
        if (videos := super().dataset(split)) is None:
            return None
        if split != "train":
            return datasets.QueriesAndTriples(videos, self.open_split("train"))
        # No gallery: each training video would find itself.
        videos.evaluation = datasets.QueriesAndTriples(videos.whole, None)
        return videos

    def load_weights(self, state: dict[str, Tensor]) -> None:
        if differences(self, state):
            super().load_weights(state)
            self.key_backbone.load_state_dict(self.backbone.state_dict())
            log.info("Taking the backbone of init_from. The heads and the queue are new.")
        else:
            self.load_state_dict(state)

    def augment(self, batch: Any, rng: samestep.Rng) -> dict[str, Tensor]:
        # The batch is in random order, so every second sample is a random half.
        fast = torch.arange(len(batch["aspect"]), device=batch["aspect"].device) % 2
        clips = self._triples(batch["frames"], batch["aspect"], fast, rng)
        return clips | {"shuffle": rng.uniform(shape=2)}

    def _triples(
        self, pairs: Tensor, aspect: Tensor, fast: Tensor, rng: samestep.Rng
    ) -> dict[str, Tensor]:
        """The query from each pair's first window, and both keys from its second. fast: 0 or 1."""
        rows = torch.arange(len(pairs), device=pairs.device)[:, None]
        first, second = (
            augment.random_view(w, aspect, rng, self.config, colour=True) for w in pairs.unbind(1)
        )
        own, other = self.clip_frames[fast], self.clip_frames[1 - fast]
        clips = {"query": (first, own), "same": (second, own), "other": (second, other)}
        return {name: w[rows, :, frames].transpose(1, 2) for name, (w, frames) in clips.items()}

    def forward(self, batch: Any) -> dict[str, Tensor]:
        vectors = {}
        with torch.no_grad():
            for name, order in zip(("other", "same"), batch["shuffle"].argsort(0).T, strict=True):
                keys = self.key_heads(self.key_backbone.features(batch[name][order]))
                vectors[name] = keys[order.argsort()]
        return vectors | {"query": self.heads(self.backbone.features(batch["query"]))}

    def loss(self, output: Any, batch: Any) -> dict[str, Tensor]:
        config = self.config
        return objective.rspnet_loss(
            output,
            self.queue.keys,
            config.temperature,
            config.motion_weight,
            config.appearance_weight,
        )

    @torch.no_grad()
    def after_step(self, output: Any) -> None:
        keys: list[Tensor] = [*self.key_backbone.parameters(), *self.key_heads.parameters()]
        queries: list[Tensor] = [*self.backbone.parameters(), *self.heads.parameters()]
        torch._foreach_lerp_(keys, queries, 1 - self.config.key_momentum)
        self.queue.push(output["other"][:, objective.APPEARANCE])

    def predict(self, batch: Any) -> dict[str, Any]:
        """Every sample has every column, with zeros in those that its role does not use."""
        frames, aspect = batch["frames"], batch["aspect"]
        if "role" not in batch:
            return {"path": batch["path"], "embedding": self.embed(batch)}
        self._say_if_slow()
        rows = {key: batch[key] for key in ("path", "label", "role")}
        for name in ("embedding", "random_embedding"):
            rows[name] = torch.zeros(len(frames), self.backbone.channels)
        for name in ("speed_advantage", "key_advantage"):
            rows[name] = torch.zeros(len(frames))
        rows["appearance_ranks"] = torch.zeros(len(frames), 2, dtype=torch.int64)
        if at := [i for i, role in enumerate(batch["role"]) if role != "triple"]:
            whole = {k: [batch[k][i] for i in at] for k in ("path", "frames")}
            whole["aspect"] = aspect[at]
            rows["embedding"][at] = self.embed(whole).cpu()
            if any(batch["label"]):
                rows["random_embedding"][at] = self._baseline.embed(whole, self)
        if at := [i for i, role in enumerate(batch["role"]) if role == "triple"]:
            pairs, numbers = torch.stack([frames[i] for i in at]), batch["number"][at]
            clips = self._triples(pairs, aspect[at], numbers % 2, samestep.Rng(numbers))
            for name, values in self._compare(clips).items():
                rows[name][at] = values.cpu()
        return rows

    def _say_if_slow(self) -> None:
        if self.step.is_cpu and self.config.backbone != "tiny" and not self._has_said_slow:
            self._has_said_slow = True
            log.info(
                f"A full scoring takes at least {datasets.MIN_TRIPLES:,} triples of clips through "
                f"{self.config.backbone}, which can last an hour on a CPU. A GPU is much quicker, "
                "and samestep predict gives the embeddings alone."
            )

    def _compare(self, clips: dict[str, Tensor]) -> dict[str, Tensor]:
        """A query with its keys: from the encoder itself, and as in training from the key one."""
        own = {name: self.heads(self.backbone.features(c)) for name, c in clips.items()}
        keys = {n: self.key_heads(self.key_backbone.features(clips[n])) for n in ("same", "other")}
        return {
            "speed_advantage": objective.speed_advantage(own),
            "key_advantage": objective.speed_advantage(own | keys),
            "appearance_ranks": objective.appearance_ranks(own | keys, self.queue.keys),
        }

    def score(self, rows: Rows) -> dict[str, float]:
        triples = pretraining.has_role(rows, "triple")

        def share(hits: Tensor) -> float:
            return hits[triples].double().mean().item()

        recalls = {
            f"{prefix}recall_at_{k}": recall
            for prefix, inputs in pretraining.retrieval_inputs(rows).items()
            for k, recall in retrieval.recalls(*inputs).items()
        }
        appearance = {
            f"appearance{key}_top{k}": share(ranks < k)
            for key, ranks in zip(("", "_other_speed"), rows["appearance_ranks"].T, strict=True)
            for k in (1, 5)
        }
        speed, motion = (share(rows[name] > 0) for name in ("speed_advantage", "key_advantage"))
        return {"speed_accuracy": speed, **recalls, "motion_accuracy": motion, **appearance}
