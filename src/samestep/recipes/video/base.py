"""What pre-training and classification share: the data, the backbone and the test clips."""

import logging
import math
from pathlib import Path
from typing import Annotated, Any, Literal

import pydantic
import torch
from pydantic import PositiveFloat, PositiveInt
from torch import Tensor, nn

import samestep
from samestep.data import Collection
from samestep.recipes.common.encoder import EncoderTask
from samestep.recipes.common.settings import CollectionConfig, FractionBelowOne
from samestep.recipes.common.weights.transfer import inherit
from samestep.recipes.video import augment, backbones, datasets, demo, layouts, original
from samestep.recipes.video.frame_store import PackedStore, VideoCatalog, open_store, open_video
from samestep.recipes.video.layers import MaxPool, Stem

log = logging.getLogger(__name__)

CropArea = Annotated[float, pydantic.Field(gt=0, le=1)]
Side = Annotated[int, pydantic.Field(ge=2, le=2048)]

SMALL = {
    "backbone": "tiny",
    "frames": 8,
    "image_size": 48,
    "batch_size": 16,
    "optimizer": {"name": "adamw", "lr": 2e-3, "reference_batch": None},
    "evaluate": {"every": "25%", "batch_size": 16},
}


class VideoConfig(CollectionConfig):
    data: Path
    """A folder of videos or of frame folders (flat, by class, or with train/ and val/), a label
    table, or a data set as downloaded, with its tables or split lists."""
    official_split: PositiveInt = 1
    """For UCF101 and HMDB51: which of their three splits."""
    holdout: FractionBelowOne = 0.1
    """The share of videos that is kept for validation, where there is no val or test split."""
    backbone: backbones.Name = "resnet18"
    """One of RSPNet's six, or tiny for a CPU. With init_from=RUN it is that run's."""
    frames: Annotated[int, pydantic.Field(ge=3, le=1024)] = 16
    """Frames in a clip."""
    stride: PositiveInt = 1
    """A clip takes one frame in this many."""
    fps: Annotated[PositiveFloat, pydantic.Field(le=1000)] | None = None
    """Convert videos to this frame rate first. null keeps each video's own."""
    image_size: Side = 112
    """The side of a clip, in pixels."""
    decode_size: tuple[Side, Side] | None = None
    """The width and height to which frames are scaled while decoding, before they are cropped.
    null is the median video's shape, with at most the area of (1.5 × image_size)²."""
    crop_first: bool = False
    """Evaluation and prediction cut the central square from frames at their own size, and scale it
    without antialiasing, as the original does. It is slower. Training goes by decode_size."""
    store: Literal["plain", "packed"] = "plain"
    """packed copies each video into the cache once, at decode_size and with frequent keyframes.
    A large set then reads several times as fast. The copies lose a little quality."""
    min_area: CropArea = 0.4
    """The smallest training crop, as a share of the frame."""
    mirror: bool = True
    """Mirror half of the training clips. Turn it off where left and right matter."""
    clips: Annotated[PositiveInt, samestep.Free] = 10
    """Evaluation and prediction average this many evenly spread clips of a video."""

    optimizer = {"name": "sgd", "lr": 0.1, "weight_decay": 1e-4}  # type: ignore[assignment]
    schedule = {"floor": 0.001}  # type: ignore[assignment]
    evaluate = {"batch_size": 4}  # type: ignore[assignment]
    faults = {"bad_samples": 1000}  # type: ignore[assignment]

    @pydantic.model_validator(mode="after")
    def _fits_the_backbone(self) -> "VideoConfig":
        frames, size = {"c3d": (8, 16), "s3dg": (5, 17)}.get(self.backbone, (0, 0))
        if self.frames < frames or self.image_size < size:
            raise ValueError(
                f"{self.backbone} needs at least frames={frames} and image_size={size}"
            )
        return self


class VideoTask(EncoderTask):
    noun, encoder_name = "video", "backbone"
    write_demo_data = staticmethod(demo.write_demo_videos)
    load_original, original_checkpoint = original.load, original.checkpoint_of

    def __init__(self, config: Any, norm_groups: int = 1) -> None:
        super().__init__(config)
        self.backbone = backbones.build_backbone(config.backbone, norm_groups)

    @property
    def rewritten(self) -> bool:
        """Whether a GPU runs the stem and the pooling as `layers` rewrites them. Settable."""
        return all(m.rewritten for m in self.modules() if isinstance(m, Stem | MaxPool))

    @rewritten.setter
    def rewritten(self, value: bool) -> None:
        for module in self.modules():
            if isinstance(module, Stem | MaxPool):
                module.rewritten = value

    @classmethod
    def list_files(cls, config: Any) -> Collection:
        return layouts.list_videos(config, cls.keep_unlabelled)

    @staticmethod
    def seconds(path: Path) -> float:
        video = open_video(path)
        return video.frames / (video.fps or math.nan)

    @classmethod
    def divide(cls, files: Collection, config: Any) -> Collection:
        # A benchmark with a test split trains on all its other videos, as published.
        return files if files.split("test") else files.hold_out(config.holdout)

    @classmethod
    def fit_to_data(
        cls, config: Any, source: Any, files: Collection, length: int, multiple: int
    ) -> Any:
        """For `resolve`. length: the frames of a training window. multiple: divides the batch."""
        if source is not None and not isinstance(source, VideoConfig):
            raise samestep.InputError(
                f"init_from={config.init_from} is not a video run. "
                "Name one, or leave init_from out."
            )
        config = inherit(config, source, ["backbone"])
        if config.batch_size % multiple:
            raise samestep.InputError(
                f"batch_size={config.batch_size} must be a multiple of {multiple}, which is twice "
                "norm_groups."
            )
        catalog = VideoCatalog(cls.require_training(files.split("train"), config), config.fps)
        size = config.decode_size or catalog.decoding_size(config.image_size)
        config = config.replace(decode_size=size)
        catalog.warn_of_short((length - 1) * config.stride + 1)
        catalog.warn_of_varying_rates()
        if files.split("val") is None and config.evaluate.best != "last":
            log.info("Without a val split the last weights are kept: test scores choose nothing.")
            config = config.replace(evaluate={"best": "last", "patience": None})
        if isinstance(store := open_store(catalog, config), PackedStore):
            store.name_unpacked()
        return cls.fit_batch(config, len(store.collection), multiple=multiple, minimum=2)

    def open_files(self, files: Collection) -> datasets.Videos:
        return datasets.Videos(open_store(VideoCatalog(files, self.config.fps), self.config), self)

    def training_windows(self) -> datasets.WindowSampler:
        return datasets.WindowSampler(self.config, count=1)

    def open_split(self, split: str) -> Any:
        """Without a val split, validation reports the scores of the test split."""
        videos = super().open_split(split)
        return super().open_split("test") if videos is None and split == "val" else videos

    def parameter_groups(self) -> list[dict[str, Any]]:
        # As published, BatchNorm and biases decay too.
        return [{"name": "all", "params": [p for p in self.parameters() if p.requires_grad]}]

    def embed(self, batch: Any, encoder: Any = None) -> Tensor:
        backbone, count = encoder or self.backbone, len(batch["frames"][0])
        aspects = batch["aspect"][:, None].expand(-1, count).flatten()
        clips = augment.central_view(torch.cat(batch["frames"]), aspects, self.config.image_size)
        return backbone.features(clips).float().unflatten(0, (-1, count)).mean(1)

    def predict_dataset(self, inputs: list[Path]) -> datasets.NewVideos:
        return datasets.NewVideos(layouts.find_videos(inputs), self.config)

    def network(self, head: nn.Module, output: str, meaning: str = "") -> samestep.InferenceNetwork:
        config, side = self.config, self.config.image_size
        rate = f" at {config.fps:g} frames a second" if config.fps else ""
        preprocessing = (
            f"A clip is {config.frames} frames at stride {config.stride}{rate}. Take the largest "
            f"central square of each and resize it to {side}×{side}. `clips` is "
            "float32 (clips, 3, frames, height, width), RGB in [0, 1]. Average the outputs of "
            f"{config.clips} clips spread evenly over a video.{meaning}"
        )
        inputs = {"clips": torch.zeros(2, 3, config.frames, side, side)}
        module = _FromPixels(self.backbone, head)
        return samestep.InferenceNetwork(module, inputs, [output], preprocessing)


class _FromPixels(nn.Module):
    """The exported network, which normalises its own inputs."""

    def __init__(self, backbone: backbones.Backbone, head: nn.Module) -> None:
        super().__init__()
        self.backbone, self.head = backbone, head

    def forward(self, clips: Tensor) -> Tensor:
        planes = zip(clips.unbind(1), augment.MEAN, augment.STD, strict=True)
        clips = torch.stack([(plane - mean) / std for plane, mean, std in planes], 1)
        return self.head(self.backbone(clips).mean((2, 3, 4)))
