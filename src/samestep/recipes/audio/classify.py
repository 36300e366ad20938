"""`audio.classify`: a head on an encoder, which is fine-tuned or frozen."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, NoReturn

import torch
from torch import Tensor, nn

import samestep
from samestep.data import find_files
from samestep.recipes.audio import base, pretrained, views
from samestep.recipes.audio.features import Hearing, as_floats
from samestep.recipes.audio.model import NormalisedLinear, StandardisedLinear, TimeHead
from samestep.recipes.audio.tracks import CachedTracks, DecodedTracks, Sliding
from samestep.recipes.common import crossval
from samestep.recipes.common.detector import Detector
from samestep.recipes.common.labels.settings import ClassifierConfig
from samestep.recipes.common.weights.original import misfit
from samestep.recipes.common.weights.transfer import inherit, with_new_layers

_HOPS_IN_A_STEP = 8
_EVENT_STEPS = 12
_PRETRAINED_LR_SCALE = 0.03
_POSITIONS = "encoder.net.embed_positions.weight"


class Classify(Detector, base.AudioTask):
    """A classifier of recordings: from `init_from=RUN`, a published encoder or scratch."""

    class Config(ClassifierConfig, base.AudioConfig):
        encoder: str = "cnn"  # type: ignore[assignment]
        """cnn, efficientnet, or a pretrained Whisper or wav2vec 2.0: its folder, or its name on
        Hugging Face, such as openai/whisper-tiny."""
        architecture: str | None = None
        """Set from a pretrained encoder, so that the run needs no network afterwards."""
        views: Literal["level", "none"] = "level"
        """level varies loudness, tone colour, noise and tempo, and with multilabel overlays
        recordings of one class. none suits labels about those. A pretrained encoder gets none."""

        epochs = 30
        optimizer = {"name": "adam"}  # type: ignore[assignment]
        schedule = {"warmup": "5%"}  # type: ignore[assignment]
        evaluate = {"best": "max:accuracy"}  # type: ignore[assignment]

    presets = {
        "small": base.SMALL_ENCODER | {"steps": 600},
        "demo": base.DEMO_ENCODER | {"steps": 150, "evaluate": {"every": "50%"}},
    }
    commands = {"cross-validate": crossval.command("audio.classify", lambda: Classify)}
    sync_batch_norm = True
    head: StandardisedLinear | TimeHead

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        hearing, window = Hearing.of(config), self.framing.length
        self.band, sizes = hearing.band, (self.encoder.width, self.kind.outputs)
        if config.events:
            step = _HOPS_IN_A_STEP * hearing.hop
            self._sliding = Sliding(hearing.rate, window, step, window // step)
            self.head = TimeHead(*sizes, window // step)
        else:
            self._sliding = Sliding(hearing.rate, window, window // 8, 1)
            is_plain = not (config.multilabel or config.regression)
            self.head = (StandardisedLinear if is_plain else NormalisedLinear)(*sizes)
        self.group_size = _group_size(config)

    def build_encoder(self) -> tuple[nn.Module, nn.Module]:
        if not self.config.architecture:
            return super().build_encoder()
        if self.config.frozen:  # It remembers the windows that it has seen, so let them recur.
            self.framing = self.framing._replace(spacing=self.framing.length // 4)
        return pretrained.Waveform(), pretrained.build(
            self.config.architecture, self.framing.length
        )

    # Starting a run

    @staticmethod
    def is_pretrained(config: Any) -> bool:
        return bool(config.architecture) or config.encoder not in pretrained.OWN_ENCODERS

    @classmethod
    def resolve(cls, config: Any, source: Any) -> Any:
        config = inherit(config, source, base.ENCODER_SETTINGS)
        if source is not None:
            config = config.replace(architecture=getattr(source, "architecture", None))
        if cls.is_pretrained(config):
            config = _with_architecture(config)
        config, files = cls.read_classes(config)
        config = cls.choose_head(config, source)
        if files.split("val") is None:
            config = config.replace(evaluate={"best": "last"})
        if config.events and config.whole_clips:
            raise samestep.InputError("Events are found in windows. Leave out whole_clips=true.")
        config = config.replace(whole_clips=False) if config.events else config
        config, count = cls.fit_to_data(config, source, files)
        config = _in_steps(config) if config.events else config
        return cls.fit_batch(config, count, minimum=2, multiple=_group_size(config))

    def initialize(self) -> None:
        super().initialize()
        if self.config.init_from is None:
            if self.config.architecture:
                self.encoder.load_published(self.config.encoder)
            self._fit_head()

    def load_weights(self, state: dict[str, Tensor]) -> None:
        own = self.state_dict().get(_POSITIONS)
        if own is not None and len(state.get(_POSITIONS, own)) != len(own):
            state = with_new_layers(self, state, _POSITIONS)  # Sinusoids, for another window.
        super().load_weights(state)
        if not self.config.keep_head:
            self._fit_head()

    @torch.no_grad()
    def _fit_head(self) -> None:
        """Such an encoder does not adapt its scale to the head, so its values are standardised."""
        if self.config.frozen or self.config.architecture:
            self.encoder.eval()
            windows = self.typical_windows()
            if self.config.events:
                self.head.fit(
                    torch.cat([self._encode(self.views_of(w)) for w in windows.split(16)])
                )
            else:
                self.head.fit(self.embed({"windows": list(windows[:, None])}))

    def typical_windows(self) -> Tensor:
        if not self.config.events:
            return super().typical_windows()
        windows = self.dataset("train")
        chosen = range(0, len(windows), 1 + len(windows) // base.WINDOWS_FOR_STATISTICS)
        return torch.stack([windows[index]["waveform"] for index in chosen]).to(self.step.device)

    def load_original(self, checkpoint: Any) -> NoReturn:
        raise misfit(
            "only the original's pre-training checkpoints can be read",
            "Import one as audio, and train audio.classify with init_from= that run.",
        )

    # Training

    def parameter_groups(self) -> list[dict[str, Any]]:
        """A head's learning rate would undo what a published encoder has learnt."""
        groups = super().parameter_groups()
        if not self.config.architecture or self.config.frozen:
            return groups
        own, parts = set(self.head.parameters()), []
        for group in groups:
            parts.append(group | {"params": [p for p in group["params"] if p in own]})
            slower = {"name": f"encoder_{group['name']}", "lr_scale": _PRETRAINED_LR_SCALE}
            parts.append(group | slower | {"params": [p for p in group["params"] if p not in own]})
        return parts

    def augment(self, batch: Any, rng: samestep.Rng) -> dict[str, Tensor]:
        waveforms, target = batch["waveform"], batch["target"]
        if self.group_size > 1:
            waveforms, target = views.overlay(as_floats(waveforms), target, rng)
        view = self.features(waveforms)
        if self.config.views == "level" and not self.config.architecture:
            view = views.vary_level(view, rng)
            x, y = views.mild_positions(view, rng)
            view = views.resample(view, x, y)
            target = views.follow(target, x) if self.config.events else target
        return {"view": self.features.standardise(view), "target": target}

    def forward(self, batch: Any) -> Tensor:
        return self.head(self._encode(batch["view"]))

    def _encode(self, views: Tensor) -> Tensor:
        return self.encoder.sequence(views) if self.config.events else self.encoder(views)

    # Timelines

    def tracks(self, whole: Any) -> CachedTracks:
        return CachedTracks(whole, self._sliding)

    def new_tracks(self, inputs: list[Path]) -> DecodedTracks:
        return DecodedTracks(find_files(inputs, "audio"), self._sliding)

    def over_time(self, piece: Mapping[str, Any]) -> Tensor:
        windows = self._sliding.windows(piece["sound"])
        logits = self({"view": self.views_of(windows)})
        return self._sliding.middles(logits.view(len(windows), -1, self.kind.outputs))

    def network(self, head: nn.Module, output: str, meaning: str = "") -> samestep.InferenceNetwork:
        if not self.config.events:
            return super().network(head, output, meaning)
        _, _, step, answers = sliding = self._sliding
        return self.from_waveform(
            nn.Sequential(_Sequence(self.encoder), head),
            output,
            f"`logits` is (windows, {answers}, classes), with one answer for each {step} samples. "
            f"Start a window every {sliding.stride} samples, and keep the middle {sliding.kept} "
            f"answers of each.{meaning}",
        )


class _Sequence(nn.Module):
    def __init__(self, encoder: Any) -> None:
        super().__init__()
        self.encoder = encoder

    def forward(self, views: Tensor) -> Tensor:
        return self.encoder.sequence(views)


def _group_size(config: Any) -> int:
    """Pairs are overlaid."""
    has_views = config.views == "level" and not config.architecture
    return 2 if config.multilabel and has_views and not config.events else 1


def _with_architecture(config: Any) -> Any:
    if Hearing.of(config) != Hearing() or config.whole_clips:
        raise samestep.InputError(
            f"encoder={config.encoder} has its own way to hear, in windows. Leave out sample_rate, "
            "band, hop and whole_clips, or give encoder=cnn."
        )
    architecture = config.architecture or pretrained.read_architecture(config.encoder)
    return config.replace(architecture=architecture, hop=Hearing().hop / Hearing().rate)


def _in_steps(config: Any) -> Any:
    """A window of whole steps, of which a quarter lies on either side of the middle half."""
    hearing = Hearing.of(config)
    step = _HOPS_IN_A_STEP * hearing.hop / hearing.rate
    steps = 4 * max(1, round(config.window / step / 4)) if config.window else _EVENT_STEPS
    return config.replace(window=round(steps * step, 9))
