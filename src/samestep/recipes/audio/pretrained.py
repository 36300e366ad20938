"""Encoders from Hugging Face, of the Whisper and wav2vec 2.0 families. They take waveforms.

A run stores the architecture as a setting and the weights as its own, so only its first start
needs the network.
"""

import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

import samestep
from samestep.data import fingerprint
from samestep.recipes.audio.features import SAMPLE_RATE, as_floats, mel_filters
from samestep.recipes.common.errors import as_input_error
from samestep.recipes.common.weights.pretrained import quiet_transformers

OWN_ENCODERS = ("cnn", "efficientnet")
WHISPER_SECONDS = 30

_WAV2VEC2_FAMILY = ("wav2vec2", "hubert", "wavlm", "data2vec-audio", "unispeech", "unispeech-sat")
_WHISPER_SIZES = "num_mel_bins d_model encoder_layers encoder_attention_heads encoder_ffn_dim"
_WHISPER_FFT, _WHISPER_HOP = 400, 160
_REMEMBERED_BYTES = 2**28


def read_architecture(name: str) -> str:
    """All that `build` needs, as JSON."""
    with _loading(name) as transformers:
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        if config.model_type == "whisper":
            names = ["model_type", "activation_function", *_WHISPER_SIZES.split()]
            return json.dumps({name: getattr(config, name) for name in names})
        if config.model_type not in _WAV2VEC2_FAMILY:
            raise ValueError(f"it is a {config.model_type} model, not Whisper or wav2vec 2.0")
        left_out = {
            "_name_or_path",
            "architectures",
            "transformers_version",
            "id2label",
            "label2id",
        }
        found = {key: value for key, value in config.to_diff_dict().items() if key not in left_out}
        with suppress(OSError):  # A folder may hold the model alone.
            extractor = transformers.Wav2Vec2FeatureExtractor.from_pretrained(name)
            found["do_normalize"] = extractor.do_normalize
        return json.dumps(found)


def build(architecture: str, samples: int) -> "Pretrained":
    """With random weights. samples: of a window."""
    settings = json.loads(architecture)
    return (Whisper if settings["model_type"] == "whisper" else Wav2Vec2)(settings, samples)


@contextmanager
def _loading(name: str) -> Iterator[Any]:
    transformers = samestep.require("transformers", "audio")
    fix = (
        f"Give {' or '.join(OWN_ENCODERS)}, a model's folder, or its name on Hugging Face, such as "
        "openai/whisper-tiny, and start once where huggingface.co can be reached."
    )
    with as_input_error(f"encoder={name} could not be loaded", fix), quiet_transformers():
        yield transformers


class Waveform(nn.Module):
    """What stands in for `LogMel` before an encoder that computes its own features."""

    def forward(self, waveforms: Tensor) -> Tensor:
        return as_floats(waveforms)

    def standardise(self, waveforms: Tensor) -> Tensor:
        return waveforms


class Pretrained(nn.Module):
    """Maps waveforms (batch, samples) to (batch, width)."""

    net: Any
    width: int

    def __init__(self) -> None:
        super().__init__()
        self._memory = _Memory()

    def sequence(self, waveforms: Tensor) -> Tensor:
        """(batch, time, width)."""
        raise NotImplementedError

    def forward(self, waveforms: Tensor) -> Tensor:
        first = next(self.parameters())
        if first.requires_grad or not waveforms.is_cpu or torch.compiler.is_compiling():
            return self.sequence(waveforms).mean(1)
        with torch.autocast("cpu", enabled=False):
            return self._memory.embed(self, _digest(first), waveforms)

    def load_published(self, name: str) -> None:
        with _loading(name) as transformers:
            model, report = transformers.AutoModel.from_pretrained(
                name, trust_remote_code=False, output_loading_info=True
            )
            state, prefix = model.state_dict(), "encoder." * isinstance(self, Whisper)
            keys = {key: prefix + key for key in self.net.state_dict()}
            if missing := set(keys.values()) & set(report["missing_keys"]):
                raise ValueError(f"it has no weights for {min(missing)}")
            self.net.load_state_dict({own: state[key] for own, key in keys.items()})


def _digest(tensor: Tensor) -> str:
    """Only ever of a CPU's tensor. `check` would take `.numpy()` for a copy from the device."""
    return fingerprint(np.from_dlpack(tensor.detach()))


class _Memory:
    """A frozen encoder's embeddings, so that a CPU computes each window once.

    Each is computed by itself, so that its bits do not depend on the batch that first held it.
    """

    __slots__ = ("_known", "_weights")

    def __init__(self) -> None:
        self._known: dict[str, Tensor] = {}
        self._weights = ""

    @torch.no_grad()
    def embed(self, encoder: Pretrained, weights: str, waveforms: Tensor) -> Tensor:
        if weights != self._weights:
            self._known, self._weights = {}, weights
        rows = []
        for waveform in waveforms:
            if (row := self._known.get(key := _digest(waveform))) is None:
                row = encoder.sequence(waveform[None].clone()).mean(1)[0]
                if len(self._known) * row.nbytes < _REMEMBERED_BYTES:
                    self._known[key] = row
            rows.append(row)
        return torch.stack(rows)


class Whisper(Pretrained):
    """Whisper's encoder on the window alone, which it would otherwise pad to 30 seconds."""

    taper: Tensor
    filters: Tensor

    def __init__(self, settings: dict[str, Any], samples: int) -> None:
        super().__init__()
        if samples > WHISPER_SECONDS * SAMPLE_RATE:
            raise samestep.InputError(f"Whisper takes at most window={WHISPER_SECONDS}. Lower it.")
        whisper = samestep.require("transformers.models.whisper.modeling_whisper", "audio")
        self.frames, self.width = samples // (2 * _WHISPER_HOP) * 2, settings["d_model"]
        config = whisper.WhisperConfig(**settings, max_source_positions=self.frames // 2)
        self.net = whisper.WhisperEncoder(config)
        self.net.embed_positions.requires_grad_(False)
        self.net.register_load_state_dict_pre_hook(_take_first_positions)
        filters = mel_filters(config.num_mel_bins, _WHISPER_FFT, SAMPLE_RATE, 0, SAMPLE_RATE / 2)
        self.register_buffer("taper", torch.hann_window(_WHISPER_FFT), persistent=False)
        self.register_buffer("filters", filters, persistent=False)

    def spectrograms(self, waveforms: Tensor) -> Tensor:
        with torch.autocast(waveforms.device.type, enabled=False):
            options: Any = {"window": self.taper, "return_complex": True}
            spectrum = torch.stft(waveforms, _WHISPER_FFT, _WHISPER_HOP, **options)
            power = torch.view_as_real(spectrum).square().sum(-1)[..., : self.frames]
            levels = (self.filters @ power).clamp_min(1e-10).log10()
            return (levels.maximum(levels.amax((1, 2), keepdim=True) - 8) + 4) / 4

    def sequence(self, waveforms: Tensor) -> Tensor:
        return self.net(self.spectrograms(waveforms)).last_hidden_state


def _take_first_positions(net: Any, state: dict[str, Tensor], prefix: str, *_: Any) -> None:
    if (table := state.get(key := f"{prefix}embed_positions.weight")) is not None:
        state[key] = table[: len(net.embed_positions.weight)]


class Wav2Vec2(Pretrained):
    """The mean of all layers' outputs, since the last has often been narrowed to letters."""

    def __init__(self, settings: dict[str, Any], samples: int) -> None:
        super().__init__()
        transformers = samestep.require("transformers", "audio")
        self.normalises, self.width = settings.pop("do_normalize", True), settings["hidden_size"]
        # Masks and dropped layers would be drawn on the host.
        plain = {"mask_time_prob": 0.0, "mask_feature_prob": 0.0, "layerdrop": 0.0}
        config = transformers.AutoConfig.for_model(**settings | plain)
        self.net = transformers.AutoModel.from_config(config).float()

    def sequence(self, waveforms: Tensor) -> Tensor:
        if self.normalises:
            waveforms = F.layer_norm(waveforms, waveforms.shape[1:], eps=1e-7)
        layers = self.net(waveforms, output_hidden_states=True).hidden_states
        return F.layer_norm(torch.stack(layers), [self.width]).mean(0)
