"""`audio.classify`: a linear layer on an encoder, which is fine-tuned or frozen."""

from typing import Any, Literal, NoReturn

import torch
from torch import Tensor

import samestep
from samestep.recipes.audio import base, views
from samestep.recipes.audio.model import StandardisedLinear
from samestep.recipes.common.classifier import Classifier, ClassifierConfig
from samestep.recipes.common.original import misfit
from samestep.recipes.common.settings import fit_batch
from samestep.recipes.common.transfer import inherit


class Classify(Classifier, base.AudioTask):
    """A classifier of recordings, trained from `init_from=RUN` or from scratch."""

    class Config(ClassifierConfig, base.AudioConfig):
        views: Literal["level", "none"] = "level"
        """level varies loudness, tone colour, noise and tempo. none suits labels about those."""

        epochs = 30
        optimizer = {"name": "adam"}  # type: ignore[assignment]
        schedule = {"warmup": "5%"}  # type: ignore[assignment]
        evaluate = {"best": "max:accuracy"}  # type: ignore[assignment]

    presets = {
        "small": base.SMALL_ENCODER | {"steps": 600},
        "demo": base.DEMO_ENCODER | {"steps": 150, "evaluate": {"every": "50%"}},
    }
    sync_batch_norm = True
    head: StandardisedLinear

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self.head = StandardisedLinear(self.encoder.width, len(config.classes))

    @classmethod
    def resolve(cls, config: Any, source: Any) -> Any:
        config, files = cls.read_classes(inherit(config, source, base.ENCODER_SETTINGS))
        config = cls.choose_head(config, source)
        if files.split("val") is None:
            config = config.replace(evaluate={"best": "last"})
        return fit_batch(*cls.fit_to_data(config, source, files), cls.noun, minimum=2)

    def initialize(self) -> None:
        super().initialize()
        if self.config.init_from is None:
            self._fit_head()

    def load_weights(self, state: dict[str, Tensor]) -> None:
        super().load_weights(state)
        if not self.config.keep_head:
            self._fit_head()

    @torch.no_grad()
    def _fit_head(self) -> None:
        """A frozen encoder cannot adapt its scale to the head, so its values are standardised."""
        if self.config.frozen:
            self.encoder.eval()
            self.head.fit(self.embed({"windows": list(self.typical_windows()[:, None])}))

    def load_original(self, checkpoint: Any) -> NoReturn:
        raise misfit(
            "only the original's pre-training checkpoints can be read",
            "Import one as audio, and train audio.classify with init_from= that run.",
        )

    def augment(self, batch: Any, rng: samestep.Rng) -> dict[str, Tensor]:
        view = self.features(batch["waveform"])
        if self.config.views == "level":
            view = views.mild_crop(views.vary_level(view, rng), rng)
        return {"view": self.features.standardise(view), "target": batch["target"]}

    def forward(self, batch: Any) -> Tensor:
        return self.head(self.encoder(batch["view"]))
