"""Log-mel spectrograms, as in BYOL-A (Niizumi et al., 2021)."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

SAMPLE_RATE = 16_000
WINDOW_SAMPLES = 15_200
BANDS = 64
EPSILON = 2.0**-23

_HOP_SECONDS = 0.01
_LOWEST_HZ, _HIGHEST_SHARE = 60.0, 7800 / SAMPLE_RATE
_MELS_PER_NEPER = 27 / math.log(6.4)


class Hearing(NamedTuple):
    """What of a sound reaches the model, and how finely."""

    rate: int = SAMPLE_RATE
    hop: int = 160
    """In samples."""
    band: tuple[float, float] = (_LOWEST_HZ, 7800.0)

    @classmethod
    def of(cls, config: Any) -> "Hearing":
        rate = config.sample_rate
        band = config.band or (_LOWEST_HZ, round(_HIGHEST_SHARE * rate, 6))
        return cls(rate, round((config.hop or _HOP_SECONDS) * rate), band)

    @property
    def fft(self) -> int:
        """The samples of one frame: the power of two that is nearest to 6.4 hops."""
        return 2 ** round(math.log2(6.4 * self.hop))


def as_floats(waveforms: Tensor) -> Tensor:
    return waveforms.float() if waveforms.is_floating_point() else waveforms / 32768


class LogMel(nn.Module):
    """The front end: waveforms (batch, samples) to unstandardised log-mels (batch, 64, frames).

    Waveforms are int16, or floats with full scale at 1. The result is always float32.
    """

    taper: Tensor
    filters: Tensor
    mean: Tensor
    deviation: Tensor

    def __init__(self, hearing: Hearing | None = None) -> None:
        super().__init__()
        usual, hearing = Hearing(), hearing or Hearing()
        self.fft, self.hop = hearing.fft, hearing.hop
        filters = mel_filters(BANDS, self.fft, hearing.rate, *hearing.band)
        # Hiss keeps its level under any settings, and so the views keep their effect.
        filters *= (usual.fft / self.fft) ** 2 * hearing.rate / usual.rate
        self.register_buffer("taper", torch.hann_window(self.fft), persistent=False)
        self.register_buffer("filters", filters.T.repeat_interleave(2, 0), persistent=False)
        self.register_buffer("mean", torch.zeros(()))
        self.register_buffer("deviation", torch.ones(()))

    def forward(self, waveforms: Tensor) -> Tensor:
        # Powers span far more than half precision holds.
        with torch.autocast(waveforms.device.type, enabled=False):
            spectrum = torch.stft(
                as_floats(waveforms), self.fft, self.hop, window=self.taper, return_complex=True
            )
            # Real and imaginary parts alternate, so the filters also add up their squares.
            squares = torch.view_as_real(spectrum).transpose(1, 2).flatten(2).square()
            return (squares @ self.filters + EPSILON).log().mT.contiguous()

    def standardise(self, spectrograms: Tensor) -> Tensor:
        return (spectrograms - self.mean) / self.deviation

    def fit(self, waveforms: Tensor) -> None:
        """Take the mean and deviation that `standardise` uses from these waveforms."""
        at_once = max(1, 64 * WINDOW_SAMPLES // waveforms.shape[1])
        values = torch.cat([self(part) for part in waveforms.split(at_once)])
        self.mean.copy_(values.mean())
        self.deviation.copy_(values.std().clamp_min(1e-3))  # a set of silent files has none


def mel_filters(bands: int, fft: int, rate: int, low: float, high: float) -> Tensor:
    """Triangles of equal area on Slaney's scale, which is linear below 1 kHz: (bands, FFT bins)."""
    lowest, highest = (
        3 * end / 200 if end < 1000 else 15 + _MELS_PER_NEPER * math.log(end / 1000)
        for end in (low, high)
    )
    mels = torch.linspace(lowest, highest, bands + 2, dtype=torch.float64)
    edges = torch.where(mels < 15, mels * 200 / 3, 1000 * ((mels - 15) / _MELS_PER_NEPER).exp())
    lower, centre, upper = edges[:-2, None], edges[1:-1, None], edges[2:, None]
    hertz = torch.fft.rfftfreq(fft, 1 / rate, dtype=torch.float64)
    rising, falling = (hertz - lower) / (centre - lower), (upper - hertz) / (upper - centre)
    return (torch.minimum(rising, falling).clamp_min(0) * 2 / (upper - lower)).float()
