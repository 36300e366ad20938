"""What pre-training and classification share: the data, the spectrograms and the encoder."""

import logging
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
import torch
from pydantic import Field, PositiveInt
from torch import Tensor, nn

import samestep
from samestep.data import Collection, find_files
from samestep.recipes.audio import data, demo
from samestep.recipes.audio.data import Framing
from samestep.recipes.audio.decoding import read_audio
from samestep.recipes.audio.features import SAMPLE_RATE, WINDOW_SAMPLES, LogMel
from samestep.recipes.audio.model import make_encoder
from samestep.recipes.common.encoder import EncoderTask
from samestep.recipes.common.settings import CollectionConfig, FractionBelowOne
from samestep.recipes.common.transfer import load_part

log = logging.getLogger(__name__)

ENCODER_SETTINGS = ("encoder", "channels", "width")
SMALL_ENCODER = {"channels": 32, "width": 128}
DEMO_ENCODER = {"channels": 16, "width": 128}

_SAMPLES_AT_ONCE = 32 * WINDOW_SAMPLES
_RECORDINGS_FOR_STATISTICS = 256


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
    window: Annotated[float, Field(ge=data.SHORTEST_SECONDS, le=data.LONGEST_SECONDS)] | None = None
    """The seconds that the encoder sees at once. null is init_from's, or else 0.95; with
    whole_clips, the longest training recording."""
    whole_clips: bool | None = None
    """Train on whole recordings, padded with silence, and embed each in one piece instead of
    averaging over windows. null is as init_from has it, or else false."""

    evaluate = {"batch_size": 16}  # type: ignore[assignment]
    faults = {"bad_samples": 10}  # type: ignore[assignment]


class AudioTask(EncoderTask):
    noun, encoder_name = "recording", "encoder"
    divide = staticmethod(data.hold_out_labelled)
    write_demo_data = staticmethod(demo.write_recordings)

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self.framing, self.features = Framing.of(config), LogMel()
        self.encoder = make_encoder(config)

    @classmethod
    def list_files(cls, config: Any) -> Collection:
        return config.read_files("audio", keep_unlabelled=cls.keep_unlabelled)

    @staticmethod
    def seconds(path: Path) -> float:
        return len(read_audio(path)) / SAMPLE_RATE

    @classmethod
    def fit_to_data(cls, config: Any, source: Any, files: Collection) -> tuple[Any, int]:
        """For `resolve`: `config` with its window, and the number of readable training files."""
        training = data.Recordings(cls.require_training(files.split("train"), config), Framing())
        if source is not None and config.whole_clips is None:
            config = config.replace(whole_clips=source.whole_clips)
        if config.window is None and config.whole_clips:
            config = config.replace(window=_longest(training))
        elif config.window is None and source is not None and not source.whole_clips:
            config = config.replace(window=source.window)
        return config, len(training)

    def open_files(self, files: Collection) -> data.Recordings:
        return data.Recordings(files, self.framing, self.classes)

    def initialize(self) -> None:
        super().initialize()
        self.features.fit(self.typical_windows())

    def typical_windows(self) -> Tensor:
        """The middles of evenly spaced training recordings, on the device, to take statistics."""
        sounds = self.require_training(self.open_split("train"), self.config).sounds
        count = min(len(sounds), _RECORDINGS_FOR_STATISTICS)
        chosen = (sounds[int(i)] for i in np.linspace(0, len(sounds) - 1, count))
        return torch.stack([self.framing.middle(sound) for sound in chosen]).to(self.step.device)

    def load_weights(self, state: dict[str, Tensor]) -> None:
        super().load_weights(state)
        if "features.mean" in state:
            load_part(self.features, state, "features.")
        else:
            log.warning("init_from has no spectrogram statistics; using those of this data.")

    def embed(self, batch: Any, encoder: Any = None) -> Tensor:
        encode, recordings = encoder or self.encoder, batch["windows"]
        windows = recordings
        if not self.framing.is_whole:
            windows = torch.cat(recordings).split(max(1, _SAMPLES_AT_ONCE // self.framing.length))
        rows = torch.cat([encode(self.features.standardise(self.features(w))) for w in windows])
        return torch.stack([r.mean(0) for r in rows.float().split([len(r) for r in recordings])])

    def predict_dataset(self, inputs: list[Path]) -> data.NewRecordings:
        return data.NewRecordings(find_files(inputs, "audio"), self.framing)

    def network(self, head: nn.Module, output: str, meaning: str = "") -> samestep.InferenceNetwork:
        layers = _FromWaveform(self.features, self.encoder, head)
        length, is_whole = self.framing
        preprocessing = (
            f"Average the channels and resample to {SAMPLE_RATE} Hz, with full scale at 1. "
            f"`waveform` is float32 (windows, {length}). Pad a shorter recording with zeros on "
            "both sides, the odd one on the right. Cover a longer one with the fewest evenly "
            "spaced windows, and average their outputs."
        )
        if is_whole:
            preprocessing += " The run takes whole recordings, and so agrees only at that length."
        inputs = {"waveform": torch.zeros(2, length)}
        return samestep.InferenceNetwork(layers, inputs, [output], preprocessing + meaning)


def _longest(recordings: data.Recordings) -> float:
    """In seconds."""
    lengths = [len(recordings.sounds[index]) for index in range(len(recordings))]
    if (seconds := max(lengths, default=0) / SAMPLE_RATE) > data.LONGEST_SECONDS:
        raise samestep.InputError(
            f"{recordings.source(int(np.argmax(lengths)))} lasts {seconds:.0f} s, and training "
            f"takes whole recordings of up to {data.LONGEST_SECONDS} s. Give window=10 to train on "
            "random parts of that many seconds, or cut it."
        )
    return max(seconds, data.SHORTEST_SECONDS)


class _FromWaveform(nn.Module):
    """The exported network, which computes its own spectrograms."""

    def __init__(self, features: LogMel, encoder: nn.Module, head: nn.Module) -> None:
        super().__init__()
        self.features, self.encoder, self.head = features, encoder, head

    def forward(self, waveform: Tensor) -> Tensor:
        return self.head(self.encoder(self.features.standardise(self.features(waveform))))
