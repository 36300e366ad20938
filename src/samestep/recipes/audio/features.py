"""Log-mel spectrograms, as in BYOL-A (Niizumi et al., 2021)."""

import math

import torch
from torch import Tensor, nn

SAMPLE_RATE = 16_000
WINDOW_SAMPLES = 15_200
BANDS = 64
EPSILON = 2.0**-23

_FFT_SAMPLES = 1024
_HOP_SAMPLES = 160
_LOWEST_HZ, _HIGHEST_HZ = 60, 7800
_MELS_PER_NEPER = 27 / math.log(6.4)


class LogMel(nn.Module):
    """The front end: waveforms (batch, samples) to unstandardised log-mels (batch, 64, frames).

    Waveforms are int16, or floats with full scale at 1. The result is always float32.
    """

    taper: Tensor
    filters: Tensor
    mean: Tensor
    deviation: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("taper", torch.hann_window(_FFT_SAMPLES), persistent=False)
        self.register_buffer("filters", _mel_filters().T.repeat_interleave(2, 0), persistent=False)
        self.register_buffer("mean", torch.zeros(()))
        self.register_buffer("deviation", torch.ones(()))

    def forward(self, waveforms: Tensor) -> Tensor:
        waveforms = waveforms.float() if waveforms.is_floating_point() else waveforms / 32768
        # Powers span far more than half precision holds.
        with torch.autocast(waveforms.device.type, enabled=False):
            spectrum = torch.stft(
                waveforms, _FFT_SAMPLES, _HOP_SAMPLES, window=self.taper, return_complex=True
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


def _mel_filters() -> Tensor:
    """Triangles of equal area on Slaney's scale, which is linear below 1 kHz: (bands, FFT bins)."""
    lowest, highest = 3 * _LOWEST_HZ / 200, 15 + _MELS_PER_NEPER * math.log(_HIGHEST_HZ / 1000)
    mels = torch.linspace(lowest, highest, BANDS + 2, dtype=torch.float64)
    edges = torch.where(mels < 15, mels * 200 / 3, 1000 * ((mels - 15) / _MELS_PER_NEPER).exp())
    lower, centre, upper = edges[:-2, None], edges[1:-1, None], edges[2:, None]
    hertz = torch.fft.rfftfreq(_FFT_SAMPLES, 1 / SAMPLE_RATE, dtype=torch.float64)
    rising, falling = (hertz - lower) / (centre - lower), (upper - hertz) / (upper - centre)
    return (torch.minimum(rising, falling).clamp_min(0) * 2 / (upper - lower)).float()
