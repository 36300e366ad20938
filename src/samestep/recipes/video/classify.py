"""`video.classify`: a linear layer on a backbone, which is fine-tuned or frozen."""

import json
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

from torch import Tensor, nn
from torch.nn import functional
from torch.utils.data import Subset

import samestep
from samestep.data import Collection
from samestep.recipes.common import outputs, pictures, scores
from samestep.recipes.video import augment, base, datasets, layouts

logger = logging.getLogger(__name__)

_SMALL = {**base.SMALL, "stride": 2, "min_area": 0.5, "colour": True, "steps": 1500}
_S3DG = {"backbone": "s3dg", "frames": 64, "size": 224, "evaluate": {"batch_size": 1}}


def _published(batch_size: int, lr: float, epochs: int, **settings: Any) -> dict[str, Any]:
    return {"batch_size": batch_size, "optimizer": {"lr": lr}, "epochs": epochs, **settings}


class Classify(base.VideoTask):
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
        "demo": _SMALL | {"size": 32, "steps": 200},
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
        if not collection.classes:
            raise _too_few_classes(config)
        if collection.splits is None and config.trained_on not in (None, collection.fingerprint):
            # Other data, given to `evaluate`: none of it needs holding out.
            return Collection(
                collection.files, collection.labels, splits=["test"] * len(collection)
            )
        return base.with_validation(collection, config.holdout)

    @classmethod
    def resolve(cls, config: Any, source: Any) -> Any:
        if config.frozen and config.init_from is None:
            logger.warning("frozen=true without init_from keeps the backbone's random weights.")
        collection = cls.list_videos(config.replace(trained_on=None))
        if len(collection.classes) < 2:
            raise _too_few_classes(config)
        config = config.replace(classes=collection.classes, trained_on=collection.fingerprint)
        return base.fit_to_data(config, source, collection, config.frames, unit=1)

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
            frames, aspect, rng, config.size, config.min_area, config.flip, config.colour
        )
        return {"clips": clips, "target": batch["target"]}

    def forward(self, batch: Any) -> Tensor:
        return self.head(self.backbone.features(batch["clips"]))

    def loss(self, output: Tensor, batch: Any) -> dict[str, Tensor]:
        return {
            "loss": functional.cross_entropy(output, batch["target"]),
            "accuracy": (output.argmax(1) == batch["target"]).float().mean(),
        }

    def predict(self, batch: Any) -> dict[str, Any]:
        rows = {key: batch[key] for key in ("path", "label", "target") if key in batch}
        # The head is linear, so the logits of the mean features are the clips' mean logits.
        return rows | {"logits": self.head(self.embed(batch["frames"], batch["aspect"])).float()}

    def score(self, rows: Mapping[str, Any]) -> dict[str, float]:
        logits, targets = rows["logits"], rows["target"]
        return {
            "loss": functional.cross_entropy(logits, targets).item(),
            "accuracy": scores.accuracy(logits.argmax(1), targets),
            "top5_accuracy": scores.top_k_accuracy(logits, targets, 5),
        }

    def prediction_name(self, split: str) -> str:
        return f"{split}.csv"

    def write_predictions(self, rows: Mapping[str, Any], samples: Subset, out: Path) -> None:
        truth = {"true_label": rows["label"]} if "label" in rows else {}
        probabilities = rows["logits"].softmax(1)
        outputs.write_labels(out, rows["path"], probabilities, self.config.classes, truth)

    def write_pictures(self, rows: Mapping[str, Any], samples: Subset, folder: Path) -> None:
        classes = self.config.classes
        counts = scores.confusion_matrix(rows["logits"].argmax(1), rows["target"], len(classes))
        pictures.draw_confusion_matrix(folder / "confusion.png", counts, classes)

    def inference_network(self) -> samestep.InferenceNetwork:
        names = json.dumps(self.config.classes, ensure_ascii=False)
        return self.network(self.head, "logits", f" Their softmax is over the classes {names}.")


def _too_few_classes(config: Any) -> samestep.InputError:
    return samestep.InputError(
        f"A classifier needs videos of two or more classes, which {config.data} does not have. "
        "Give a folder with one subfolder for each class, or a table with path and label columns."
    )
