"""`video.classify`: a linear layer on a backbone, which is fine-tuned or frozen."""

from collections.abc import Mapping
from typing import Any, Self

from torch import Tensor, nn

import samestep
from samestep.data import Collection
from samestep.recipes.common.classifier import Classifier, require_classes, with_classes
from samestep.recipes.common.scores import top_k_accuracy
from samestep.recipes.video import augment, base, datasets, layouts

_SMALL = {**base.SMALL, "stride": 2, "min_area": 0.5, "colour": True, "steps": 1500}
_S3DG = {"backbone": "s3dg", "frames": 64, "image_size": 224, "evaluate": {"batch_size": 1}}


def _published(batch_size: int, lr: float, epochs: int, **settings: Any) -> dict[str, Any]:
    return {"batch_size": batch_size, "optimizer": {"lr": lr}, "epochs": epochs, **settings}


class Classify(base.VideoTask, Classifier):
    """Learn the labels of videos, from `init_from=RUN` or from scratch."""

    class Config(base.VideoConfig):
        frozen: bool = False
        """Train the linear layer alone. The backbone stays as it is, BatchNorm statistics too."""
        colour: bool = False
        """Also train with pre-training's colour changes. It helps a small set to generalise."""
        classes: tuple[str, ...] = ()
        """Set from the data."""
        trained_on: str | None = None
        """Set from the data: a fingerprint of the videos that the run was started with."""

        min_area = 0.25
        batch_size = 64
        epochs = 30
        evaluate = {"best": "max:accuracy"}  # type: ignore[assignment]

    # The published batches are for each of two GPUs, so these are twice as large.
    presets = {
        "small": _SMALL,
        "resnet18": _published(64, 0.1, 30, fps=25),
        "c3d": _published(40, 0.005, 30, backbone="c3d"),
        "r2plus1d": _published(16, 0.1, 30, backbone="r2plus1d"),
        "s3dg": _published(8, 0.005, 50, **_S3DG, fps=25),
        "resnet18-hmdb51": _published(128, 0.01, 30, schedule={"name": "constant"}, clips=3),
        "c3d-hmdb51": _published(
            *(12, 0.005, 100),
            backbone="c3d",
            schedule={"name": "step", "milestones": ("50%", "70%", "90%")},
        ),
        "r2plus1d-hmdb51": _published(32, 0.1, 30, backbone="r2plus1d"),
        "s3dg-hmdb51": _published(8, 0.005, 50, **_S3DG),
        "demo": _SMALL | {"image_size": 32, "steps": 200},
    }

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self.head = nn.Linear(self.backbone.channels, len(config.classes))
        self.backbone.requires_grad_(not config.frozen)

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        self.backbone.train(mode and not self.config.frozen)
        return self

    @classmethod
    def list_videos(cls, config: Any) -> Collection:
        collection = layouts.list_videos(config, keep_unlabelled=False)
        require_classes(config, collection, "video")
        if collection.splits is None and config.trained_on not in (None, collection.fingerprint):
            # Other data, given to `evaluate`: none of it needs holding out.
            return Collection(
                collection.files, collection.labels, splits=["test"] * len(collection)
            )
        return base.with_validation(collection, config.holdout)

    @classmethod
    def resolve(cls, config: Any, source: Any) -> Any:
        collection = cls.list_videos(config.replace(trained_on=None))
        config = with_classes(config, collection, "video")
        return base.fit_to_data(config, source, collection, config.frames, multiple=1)

    def dataset(self, split: str) -> Any:
        config, footage = self.config, self.footage(split)
        if footage is None:
            return None
        videos = datasets.SpreadClips(footage, config, config.classes)
        if split != "train":
            return videos
        return datasets.RandomWindows(videos, datasets.Sampling.plain(config, 1), videos)

    def augment(self, batch: Any, rng: samestep.Rng) -> dict[str, Tensor]:
        config, frames, aspect = self.config, batch["frames"][:, 0], batch["aspect"]
        clips = augment.random_view(
            frames, aspect, rng, config.image_size, config.min_area, config.mirror, config.colour
        )
        return {"clips": clips, "target": batch["target"]}

    def forward(self, batch: Any) -> Tensor:
        return self.head(self.backbone.features(batch["clips"]))

    def logits(self, batch: Any) -> Tensor:
        # The head is linear, so the logits of the mean features are the clips' mean logits.
        return self.head(self.embed(batch["frames"], batch["aspect"]))

    def score(self, rows: Mapping[str, Any]) -> dict[str, float]:
        top5 = top_k_accuracy(rows["logits"], rows["target"], 5)
        return super().score(rows) | {"top5_accuracy": top5}

    def inference_network(self) -> samestep.InferenceNetwork:
        return self.network(self.head, "logits", self.describe_logits())
