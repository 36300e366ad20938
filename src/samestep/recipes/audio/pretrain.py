"""`audio`: learn an encoder from recordings without their labels."""

import logging
from typing import Any, Literal

from pydantic import NonNegativeFloat, PositiveInt
from torch import Tensor

import samestep
from samestep.recipes.audio import base, original, views
from samestep.recipes.audio.model import barlow_twins, make_encoder, make_projector
from samestep.recipes.common import pretraining
from samestep.recipes.common.results import metrics, probes
from samestep.recipes.common.results.answers import Rows
from samestep.recipes.common.settings import FractionBelowOne
from samestep.recipes.common.weights.transfer import differences, inherit, load_part

log = logging.getLogger(__name__)

_WARMUP_EPOCHS = 10
_LARS_LR, _LARS_LR_1D = 0.2, 0.0048

_SMALL = {
    **base.SMALL_ENCODER,
    "views": "level",
    "projector_width": 256,
    "projector_dropout": 0.0,
    "off_diagonal_weight": 0.05,
    "batch_size": 32,
    "steps": 800,
    "optimizer": {"name": "adamw", "lr": 1e-3, "weight_decay": 0.01, "reference_batch": None},
    "schedule": {"warmup": "5%"},
    "evaluate": {"every": "25%"},
}
_ORIGINAL = {
    "encoder": "efficientnet",
    "views": "masks",
    "projector_width": 8192,
    "batch_size": 2048,
    "epochs": 1000,
}


class Pretrain(base.AudioTask, pretraining.Pretraining):
    """Barlow Twins pre-training: two views of a recording get the same, decorrelated embedding.

    Labels, where there are any, only score the encoder, beside one with random weights.
    """

    class Config(base.AudioConfig):
        views: Literal["mixup", "masks", "level"] = "mixup"
        """mixup: mixing and a strong crop. masks: a clean view against SpecAugment.
        level: loudness, tone colour, noise and a mild crop, which suits small sets."""
        projector_width: PositiveInt = 2048
        """The loss compares projections of this length. Only the encoder is used afterwards."""
        projector_dropout: FractionBelowOne = 0.5
        """Before the projector."""
        off_diagonal_weight: NonNegativeFloat = 0.0051
        """The weight of decorrelating the values, against that of making the views agree."""
        bias_lr: NonNegativeFloat | None = None
        """The peak learning rate of biases and BatchNorm, which scales with the batch as
        optimizer.lr does. null is 0.024 times optimizer.lr with lars, and else the same."""

        batch_size = 512
        epochs = 200
        optimizer = {  # type: ignore[assignment]
            "name": "lars",
            "lr": _LARS_LR,
            "weight_decay": 1e-6,
            "reference_batch": 256,
        }
        schedule = {"warmup": f"{_WARMUP_EPOCHS}ep", "floor": 0.001}  # type: ignore[assignment]
        evaluate = {"best": "last"}  # type: ignore[assignment]

    presets = {
        "small": _SMALL,
        "original": _ORIGINAL,
        "published": _ORIGINAL | {"whole_clips": True},
        "demo": {
            **_SMALL,
            **base.DEMO_ENCODER,
            "projector_width": 64,
            "steps": 100,
            "evaluate": {"every": "50%"},
        },
    }
    whole_batch_loss = True
    sync_batch_norm = True
    original_settings = staticmethod(original.settings_of)
    load_original, original_checkpoint = original.load, original.checkpoint_of

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self.group_size = _group_size(config)
        self.projector = make_projector(
            self.encoder.width, config.projector_width, config.projector_dropout
        )
        self._baseline = pretraining.RandomEncoder(config.seed, make_encoder, config)

    @classmethod
    def resolve(cls, config: Any, source: Any) -> Any:
        if getattr(source, "architecture", None):
            raise samestep.InputError(
                f"init_from={config.init_from} has a published encoder, which only audio.classify "
                "trains. Leave init_from out."
            )
        config = inherit(config, source, base.ENCODER_SETTINGS)
        config, count = cls.fit_to_data(config, source, cls.divide(cls.list_files(config), config))
        if config.preset == "original" and not (config.whole_clips or config.window):
            log.warning(
                "preset=original takes windows of 0.95 s, where the original program takes whole "
                "recordings. preset=published does too."
            )
        if config.bias_lr and not config.optimizer.lr:
            raise samestep.InputError("bias_lr needs an optimizer.lr above 0. Give a small one.")
        config = cls.fit_batch(config, count, multiple=_group_size(config), minimum=2)
        steps_per_epoch = count // config.batch_size
        steps = config.steps or config.epochs * steps_per_epoch
        is_short = _WARMUP_EPOCHS * steps_per_epoch > steps / 10
        if is_short and config.schedule.warmup == f"{_WARMUP_EPOCHS}ep":
            config = config.replace(schedule={"warmup": "10%"})
        return config

    def dataset(self, split: str) -> Any:
        recordings = super().dataset(split)
        if recordings is None or split == "train":
            return recordings
        scored = pretraining.QueriesAndGallery(recordings, self.open_split("train"))
        if len(recordings.labelled()) and not scored.gallery:
            log.warning("The %s split cannot be scored: no training recording has a label.", split)
        return scored if scored.gallery else recordings

    def load_weights(self, state: dict[str, Tensor]) -> None:
        super().load_weights(state)
        if differences(self.projector, state, "projector."):
            log.info("init_from has no projector of this size; starting a new one.")
        else:
            load_part(self.projector, state, "projector.")

    def parameter_groups(self) -> list[dict[str, Any]]:
        weights, one_dimensional = super().parameter_groups()
        bias_lr, optimizer = self.config.bias_lr, self.config.optimizer
        if bias_lr is not None and optimizer.lr:
            one_dimensional["lr_scale"] = bias_lr / optimizer.lr
        elif optimizer.name == "lars":
            one_dimensional["lr_scale"] = _LARS_LR_1D / _LARS_LR
        return [weights, one_dimensional]

    def augment(self, batch: Any, rng: samestep.Rng) -> dict[str, Tensor]:
        raw, standardise = self.features(batch["waveform"]), self.features.standardise
        if self.config.views == "level":
            pair = [standardise(views.mild_crop(views.vary_level(raw, rng), rng)) for _ in range(2)]
        elif self.config.views == "mixup":
            mixed = (views.random_mixup(standardise(raw), rng, distance) for distance in (1, 2))
            pair = [views.random_resized_crop(view, rng) for view in mixed]
        else:
            pair = [standardise(raw), views.spec_augment(standardise(raw), rng)]
        return dict(zip(("first", "second"), pair, strict=True))

    def forward(self, batch: Any) -> dict[str, Tensor]:
        return {view: self.projector(self.encoder(batch[view])) for view in ("first", "second")}

    def loss(self, output: Any, batch: Any) -> dict[str, Tensor]:
        return barlow_twins(output["first"], output["second"], self.config.off_diagonal_weight)

    def predict(self, batch: Any) -> dict[str, Any]:
        rows = {key: batch[key] for key in ("path", "label", "role") if key in batch}
        rows["embedding"] = self.embed(batch)
        if "role" in batch:
            rows["random_embedding"] = self._baseline.embed(batch, self)
        return rows

    def score(self, rows: Rows) -> dict[str, float]:
        inputs = pretraining.retrieval_inputs(rows)
        answers = {
            prefix + method: (classify(queries, gallery, gallery_labels), labels)
            for method, classify in (("knn", probes.knn_predict), ("probe", probes.probe_predict))
            for prefix, (queries, labels, gallery, gallery_labels) in inputs.items()
        }
        return {
            f"{name}_{metric.__name__}": metric(predicted, labels)
            for metric in (metrics.accuracy, metrics.macro_f1)
            for name, (predicted, labels) in answers.items()
        }


def _group_size(config: Any) -> int:
    return views.MIXUP_GROUP if config.views == "mixup" else 1
