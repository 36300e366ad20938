"""`audio.classify`: a linear layer on an encoder, which is fine-tuned or frozen."""

import json
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, Self

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.utils.data import Subset

import samestep
from samestep.recipes.audio import base, data, views
from samestep.recipes.audio.model import Head
from samestep.recipes.common import outputs, pictures, scores
from samestep.recipes.common.transfer import inherit

logger = logging.getLogger(__name__)


class Classify(base.AudioTask):
    """Learn the labels of recordings, from `init_from=RUN` or from scratch."""

    class Config(base.AudioConfig):
        frozen: bool = False
        """Train the linear layer alone. The encoder stays as it is, BatchNorm statistics too."""
        views: Literal["level", "none"] = "level"
        """level varies loudness, tone colour, noise and tempo. none suits labels about those."""
        classes: tuple[str, ...] = ()
        """Set from the data."""
        trained_on: str | None = None
        """Set from the data: a fingerprint of the recordings that the run was started with."""

        epochs = 30
        optimizer = {"name": "adam"}  # type: ignore[assignment]
        schedule = {"warmup": "5%"}  # type: ignore[assignment]
        evaluate = {"best": "max:accuracy"}  # type: ignore[assignment]

    presets = {
        "small": base.SMALL_ENCODER | {"steps": 600},
        "demo": base.DEMO_ENCODER | {"steps": 150, "evaluate": {"every": "50%"}},
    }
    sync_batch_norm = True

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self.head = Head(self.encoder.width, len(config.classes))
        if config.frozen:
            self.encoder.requires_grad_(False)

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        self.encoder.train(mode and not self.config.frozen)
        return self

    @classmethod
    def read_split(cls, config: Any, split: str) -> data.Recordings | None:
        collection = data.list_recordings(config, keep_unlabelled=False)
        if not collection.classes:
            raise _no_labels(config)
        if collection.splits is None and collection.fingerprint != config.trained_on:
            part = collection  # other data, given to `evaluate`: none of it needs holding out
        else:
            part = collection.hold_out(config.holdout).split(split)
        return None if part is None else data.Recordings(part, config.classes)

    @classmethod
    def resolve(cls, config: Any, source: Any) -> Any:
        config = inherit(config, source, base.ENCODER_SETTINGS)
        if config.frozen and config.init_from is None:
            logger.warning("frozen=true without init_from keeps the encoder's random weights.")
        collection = data.list_recordings(config, keep_unlabelled=False)
        if len(collection.classes) < 2:
            raise _no_labels(config)
        config = config.replace(classes=collection.classes, trained_on=collection.fingerprint)
        if collection.hold_out(config.holdout).split("val") is None:
            config = config.replace(evaluate={"best": "last"})
        return base.fit_batch(config, len(base.required(cls.read_split(config, "train"), config)))

    def dataset(self, split: str) -> Any:
        recordings = self.recordings(split)
        return data.RandomWindows(recordings) if recordings and split == "train" else recordings

    def initialize(self) -> None:
        super().initialize()
        if self.config.init_from is None:
            self._fit_head()

    def load_weights(self, state: dict[str, Tensor]) -> None:
        super().load_weights(state)
        self._fit_head()

    @torch.no_grad()
    def _fit_head(self) -> None:
        """A frozen encoder cannot adapt its scale to the head, so its values are standardised."""
        if self.config.frozen:
            self.encoder.eval()
            self.head.fit(self.embed(list(self.typical_windows()[:, None])))

    def augment(self, batch: Any, rng: samestep.Rng) -> dict[str, Tensor]:
        view = self.features(batch["waveform"])
        if self.config.views == "level":
            view = views.mild_crop(views.vary_level(view, rng), rng)
        return {"view": self.features.standardise(view), "target": batch["target"]}

    def forward(self, batch: Any) -> Tensor:
        return self.head(self.encoder(batch["view"]))

    def loss(self, output: Tensor, batch: Any) -> dict[str, Tensor]:
        correct = output.argmax(1) == batch["target"]
        return {
            "loss": F.cross_entropy(output, batch["target"]),
            "accuracy": correct.float().mean(),
        }

    def predict(self, batch: Any) -> dict[str, Any]:
        rows = {key: batch[key] for key in ("path", "label", "target") if key in batch}
        return rows | {"logits": self.head(self.embed(batch["windows"])).float()}

    def score(self, rows: Mapping[str, Any]) -> dict[str, float]:
        predicted, targets = rows["logits"].argmax(1), rows["target"]
        return {
            "loss": F.cross_entropy(rows["logits"], targets).item(),
            "accuracy": scores.accuracy(predicted, targets),
            "macro_f1": scores.macro_f1(predicted, targets),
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


def _no_labels(config: Any) -> samestep.InputError:
    return samestep.InputError(
        f"A classifier needs recordings of two or more classes, which {config.data} does not have. "
        "Give a folder with one subfolder for each class, or a table with path and label columns."
    )
