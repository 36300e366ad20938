"""`video.classify`: a linear layer on a backbone, which is fine-tuned or frozen."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import samestep
from samestep.data import Collection
from samestep.recipes.common import crossval
from samestep.recipes.common.detector import Detector
from samestep.recipes.common.labels.settings import ClassifierConfig
from samestep.recipes.video import augment, base, layouts, original
from samestep.recipes.video.frame_store import VideoCatalog
from samestep.recipes.video.tracks import Tracks

_SMALL = {**base.SMALL, "stride": 2, "min_area": 0.5, "colour": True, "steps": 1500}
_S3DG = {"backbone": "s3dg", "frames": 64, "image_size": 224, "evaluate": {"batch_size": 1}}


def _published(batch_size: int, lr: float, epochs: int, **settings: Any) -> dict[str, Any]:
    return {"batch_size": batch_size, "optimizer": {"lr": lr}, "epochs": epochs, **settings}


class Classify(Detector, base.VideoTask):
    """A classifier of videos, trained from `init_from=RUN` or from scratch."""

    class Config(ClassifierConfig, base.VideoConfig):
        colour: bool = False
        """Also train with pre-training's colour changes. It helps a small set to generalise."""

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
    commands = {"cross-validate": crossval.command("video.classify", lambda: Classify)}
    original_settings = staticmethod(original.classifier_settings)

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self.head = nn.Linear(self.backbone.channels, self.kind.outputs)
        self.kind.top = (5,)

    @classmethod
    def resolve(cls, config: Any, source: Any) -> Any:
        config, files = cls.read_classes(config)
        config = cls.choose_head(config, source)
        return cls.fit_to_data(config, source, files, config.frames, multiple=1)

    def augment(self, batch: Any, rng: samestep.Rng) -> dict[str, Tensor]:
        frames, aspect = batch["frames"][:, 0], batch["aspect"]
        clips = augment.random_view(frames, aspect, rng, self.config, self.config.colour)
        return {"clips": clips, "target": batch["target"]}

    def forward(self, batch: Any) -> Tensor:
        return self.head(self.backbone.features(batch["clips"]))

    def tracks(self, whole: Any) -> Tracks:
        return Tracks(whole.files, whole.store.catalog, self.config, whole.store)

    def new_tracks(self, inputs: list[Path]) -> Tracks:
        files = layouts.find_videos(inputs)
        return Tracks(files, VideoCatalog(Collection(files), self.config.fps), self.config)

    def over_time(self, piece: Mapping[str, Any]) -> Tensor:
        clips = piece["frames"]
        aspects = torch.full([len(clips)], float(piece["aspect"]), device=clips.device)
        return self({"clips": augment.central_view(clips, aspects, self.config.image_size)})
