"""`audio.classify`: a linear layer on an encoder, which is fine-tuned or frozen."""

from typing import Any, Literal, Self

import torch
from torch import Tensor

import samestep
from samestep.recipes.audio import base, data, views
from samestep.recipes.audio.model import Head
from samestep.recipes.common.classifier import Classifier, require_classes, with_classes
from samestep.recipes.common.settings import fit_batch, required
from samestep.recipes.common.transfer import inherit


class Classify(base.AudioTask, Classifier):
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
        require_classes(config, collection, "recording")
        if collection.splits is None and collection.fingerprint != config.trained_on:
            # Other data, given to `evaluate`: none of it needs holding out.
            return data.Recordings(collection, config.classes)
        part = collection.hold_out(config.holdout).split(split)
        return None if part is None else data.Recordings(part, config.classes)

    @classmethod
    def resolve(cls, config: Any, source: Any) -> Any:
        config = inherit(config, source, base.ENCODER_SETTINGS)
        collection = data.list_recordings(config, keep_unlabelled=False)
        config = with_classes(config, collection, "recording")
        if collection.hold_out(config.holdout).split("val") is None:
            config = config.replace(evaluate={"best": "last"})
        training = required(cls.read_split(config, "train"), config, "recording")
        return fit_batch(config, len(training), "recording", least=2)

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

    def logits(self, batch: Any) -> Tensor:
        return self.head(self.embed(batch["windows"]))

    def inference_network(self) -> samestep.InferenceNetwork:
        return self.network(self.head, "logits", self.describe_logits())
