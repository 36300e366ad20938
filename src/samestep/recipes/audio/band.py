"""A warning for recordings whose sound lies where the model does not listen."""

import logging
from contextlib import suppress

import numpy as np

import samestep
from samestep.data import Files
from samestep.recipes.audio.decoding import read_beginning

log = logging.getLogger(__name__)

_RECORDINGS = 16
_SAMPLES = 2**21


def warn_of_unheard(files: Files, low: float, high: float, can_change: bool) -> None:
    """If a third of some evenly spaced recordings have most of their energy outside the band."""
    outside, tried = [], 0
    for index in np.linspace(0, len(files) - 1, min(len(files), _RECORDINGS)).astype(int).tolist():
        with suppress(samestep.InputError):
            sound, rate = read_beginning(files[index], _SAMPLES)
            power = np.abs(np.fft.rfft(sound - sound.mean())) ** 2
            hertz, tried = np.fft.rfftfreq(len(sound), 1 / rate), tried + 1
            if power[(low <= hertz) & (hertz <= high)].sum() < power.sum() / 2:
                ends = power.cumsum(dtype=float).searchsorted(
                    np.multiply([0.05, 0.95], power.sum())
                )
                outside.append((*hertz[ends.clip(max=len(hertz) - 1)], rate))
    if not outside or 3 * len(outside) < tried:
        return
    (lowest, *_), (_, highest, rate) = np.min(outside, 0), np.max(outside, 0)
    wider = f"{_rounded(0.8 * lowest)},{_rounded(min(1.2 * highest, 0.48 * rate))}"
    if highest > high:
        fix = f"sample_rate={rate:.0f} band={wider}"
    else:
        fix = f"band={_rounded(0.8 * lowest)},{high:g}, and for very low sounds a longer hop"
    log.warning(
        f"{len(outside)} of {tried} recordings that were tried have most of their energy outside "
        f"{low:,.0f} to {high:,.0f} Hz, which is all that the model hears. Theirs lies between "
        f"{lowest:,.0f} and {highest:,.0f} Hz. If that is what matters, "
        f"{'give' if can_change else 'train a new cnn, with'} {fix}."
    )


def _rounded(hertz: float) -> str:
    return f"{float(f'{hertz:.2g}'):.0f}"
