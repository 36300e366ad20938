"""What pre-training and classification share: the data, the spectrograms and the encoder."""

import logging
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import numpy as np
import torch
from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt, model_validator
from torch import Tensor, nn

import samestep
from samestep.data import Collection, find_files
from samestep.recipes.audio import data, demo
from samestep.recipes.audio.band import warn_of_unheard
from samestep.recipes.audio.data import Framing
from samestep.recipes.audio.decoding import survey
from samestep.recipes.audio.features import SAMPLE_RATE, WINDOW_SAMPLES, Hearing, LogMel
from samestep.recipes.audio.model import make_encoder
from samestep.recipes.common.encoder import EncoderTask
from samestep.recipes.common.settings import CollectionConfig, FractionBelowOne
from samestep.recipes.common.splits.account import noting
from samestep.recipes.common.weights.transfer import load_part

log = logging.getLogger(__name__)

ENCODER_SETTINGS = ("encoder", "channels", "width", "sample_rate", "band", "hop")
SMALL_ENCODER = {"channels": 32, "width": 128}
DEMO_ENCODER = {"channels": 16, "width": 128}

_SAMPLES_AT_ONCE = 32 * WINDOW_SAMPLES
WINDOWS_FOR_STATISTICS = 256
_USUAL_FRAMES, _FEWEST_BINS = 95, 8


class AudioConfig(CollectionConfig):
    holdout: FractionBelowOne = 0.2
    """The share of labelled recordings that is kept for validation, where there is no val split."""
    encoder: Literal["cnn", "efficientnet"] = "cnn"
    """cnn is BYOL-A's three convolutions and two linear layers; efficientnet is B0."""
    channels: PositiveInt = 64
    """For cnn: the channels of each convolution."""
    width: PositiveInt = 2048
    """For cnn: the length of an embedding. That of efficientnet is 1280."""
    dropout: FractionBelowOne = 0.3
    """For cnn: between its linear layers."""
    sample_rate: Annotated[int, Field(ge=200, le=1_000_000)] = SAMPLE_RATE
    """Recordings are resampled to this many Hz."""
    band: tuple[NonNegativeFloat, PositiveFloat] | None = None
    """The lowest and highest frequency that the model hears, in Hz. null is from 60 to just under
    half the sample rate."""
    window: Annotated[float, Field(gt=0, le=data.LONGEST_SECONDS)] | None = None
    """The seconds that the encoder sees at once. null is init_from's, or else 0.95; with
    whole_clips, the longest training recording."""
    hop: Annotated[float, Field(gt=0, le=1)] | None = None
    """The seconds from one frame of the spectrogram to the next. null is 0.01, and less in
    proportion for a window under 0.95."""
    whole_clips: bool | None = None
    """Train on whole recordings, padded with silence, and embed each in one piece instead of
    averaging over windows. null is as init_from has it, or else false."""

    evaluate = {"batch_size": 16}  # type: ignore[assignment]
    faults = {"bad_samples": 10}  # type: ignore[assignment]

    @model_validator(mode="after")
    def _band_fits_the_rate(self) -> Self:
        low, high = Hearing.of(self).band
        if not low < high <= self.sample_rate / 2:
            raise ValueError(
                f"band={low:g},{high:g} must rise, and end at half of sample_rate="
                f"{self.sample_rate} or below. Raise sample_rate, or lower the band"
            )
        return self


class AudioTask(EncoderTask):
    noun, encoder_name = "recording", "encoder"
    divide = staticmethod(data.hold_out_labelled)  # type: ignore[assignment]
    write_demo_data = staticmethod(demo.write_recordings)

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self.framing = _checked(Framing.of(config))
        self.features, self.encoder = self.build_encoder()

    def build_encoder(self) -> tuple[Any, Any]:
        """The front end and the encoder."""
        return LogMel(self.framing.hearing), make_encoder(self.config)

    @classmethod
    def list_files(cls, config: Any) -> Collection:
        return config.read_files("audio", keep_unlabelled=cls.keep_unlabelled)

    @staticmethod
    def seconds(path: Path) -> float:
        return sum(part["length"] for part in survey(path, SAMPLE_RATE)) / SAMPLE_RATE

    @classmethod
    def fit_to_data(cls, config: Any, source: Any, files: Collection) -> tuple[Any, int]:
        """For `resolve`: `config` with its window, and the number of readable training files."""
        files = cls.require_training(files.split("train"), config)
        training = data.Recordings(files, Framing.of(config))
        if source is not None and config.whole_clips is None:
            config = config.replace(whole_clips=source.whole_clips)
        if config.window is None and config.whole_clips:
            config = config.replace(window=_longest(training))
        elif config.window is None and source is not None and not source.whole_clips:
            config = config.replace(window=source.window)
        is_short = config.window and config.window < WINDOW_SAMPLES / SAMPLE_RATE
        if is_short and config.hop is None and source is None and not config.whole_clips:
            config = config.replace(hop=config.window / _USUAL_FRAMES)
        return config, len(training)

    def open_files(self, files: Collection) -> data.Recordings:
        return data.Recordings(files, self.framing, self.encode)

    def initialize(self) -> None:
        files = self.require_training(self.open_split("train"), self.config).files
        has_own = isinstance(self.features, LogMel)
        with noting(self._notes):
            can_change = has_own and self.config.init_from is None
            warn_of_unheard(files, *self.framing.hearing.band, can_change)
        super().initialize()
        if has_own:
            self.features.fit(self.typical_windows())

    def typical_windows(self) -> Tensor:
        """The middles of evenly spaced training recordings, on the device, to take statistics."""
        sounds = self.require_training(self.open_split("train"), self.config).sounds
        count = min(len(sounds), WINDOWS_FOR_STATISTICS)
        chosen = (sounds[int(i)] for i in np.linspace(0, len(sounds) - 1, count))
        return torch.stack([self.framing.middle(sound) for sound in chosen]).to(self.step.device)

    def load_weights(self, state: dict[str, Tensor]) -> None:
        super().load_weights(state)
        if "features.mean" in state:
            load_part(self.features, state, "features.")
        elif isinstance(self.features, LogMel):
            log.warning("init_from has no spectrogram statistics; using those of this data.")

    def views_of(self, waveforms: Tensor) -> Tensor:
        """What the encoder takes, without augmentation."""
        return self.features.standardise(self.features(waveforms))

    def embed(self, batch: Any, encoder: Any = None) -> Tensor:
        encode, recordings = encoder or self.encoder, batch["windows"]
        windows = recordings
        if not self.framing.is_whole:
            windows = torch.cat(recordings).split(max(1, _SAMPLES_AT_ONCE // self.framing.length))
        rows = torch.cat([encode(self.views_of(w)) for w in windows])
        return torch.stack([r.mean(0) for r in rows.float().split([len(r) for r in recordings])])

    def predict_dataset(self, inputs: list[Path]) -> data.NewRecordings:
        return data.NewRecordings(find_files(inputs, "audio"), self.framing)

    def network(self, head: nn.Module, output: str, meaning: str = "") -> samestep.InferenceNetwork:
        covering = (
            "Pad a shorter recording with zeros on both sides, the odd one on the right. Cover a "
            "longer one with the fewest evenly spaced windows, and average their outputs."
        )
        if self.framing.is_whole:
            covering += " The run takes whole recordings, and so agrees only at that length."
        return self.from_waveform(nn.Sequential(self.encoder, head), output, covering + meaning)

    def from_waveform(self, layers: nn.Module, output: str, use: str) -> samestep.InferenceNetwork:
        length, rate = self.framing.length, self.framing.hearing.rate
        preprocessing = (
            f"Average the channels and resample to {rate} Hz, with full scale at 1. "
            f"`waveform` is float32 (windows, {length}). {use}"
        )
        module, inputs = _FromWaveform(self.features, layers), {"waveform": torch.zeros(2, length)}
        return samestep.InferenceNetwork(module, inputs, [output], preprocessing)


def _checked(framing: Framing) -> Framing:
    rate, hop, (low, high) = hearing = framing.hearing
    if hop < 2:
        raise samestep.InputError(
            f"A hop is under two samples at sample_rate={rate}. Give a longer hop or window."
        )
    if framing.length < data.FEWEST_HOPS * hop:
        raise samestep.InputError(
            f"window={framing.seconds:g} is under {data.FEWEST_HOPS} hops of {hop / rate:g} s. "
            "Give a longer window, or a shorter hop."
        )
    if high - low < _FEWEST_BINS * rate / hearing.fft:
        raise samestep.InputError(
            f"band={low:g},{high:g} is too narrow for a hop of {hop / rate:g} s, which tells "
            f"{rate / hearing.fft:.3g} Hz apart. Give a wider band, or a longer hop and window."
        )
    return framing


def _longest(recordings: data.Recordings) -> float:
    """In seconds."""
    hearing = recordings.framing.hearing
    lengths = [len(recordings.sounds[index]) for index in range(len(recordings))]
    if (seconds := max(lengths, default=0) / hearing.rate) > data.LONGEST_SECONDS:
        raise samestep.InputError(
            f"{recordings.source(int(np.argmax(lengths)))} lasts {seconds:.0f} s, and training "
            f"takes whole recordings of up to {data.LONGEST_SECONDS} s. Give window=10 to train on "
            "random parts of that many seconds, or cut it."
        )
    return max(seconds, data.FEWEST_HOPS * hearing.hop / hearing.rate)


class _FromWaveform(nn.Module):
    """The exported network, which computes its own spectrograms."""

    def __init__(self, features: LogMel, layers: nn.Module) -> None:
        super().__init__()
        self.features, self.layers = features, layers

    def forward(self, waveform: Tensor) -> Tensor:
        return self.layers(self.features.standardise(self.features(waveform)))
