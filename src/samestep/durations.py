"""Lengths of training (`500`, `3ep`, `10%`) and of wall-clock time (`10min`, `1h30min`)."""

import re
from fractions import Fraction

_NUMBER = r"(\d+(?:\.\d+)?|\.\d+)"
_DURATION = re.compile(rf"{_NUMBER}\s*(ep|%)")
_TIME_PART = re.compile(rf"{_NUMBER}\s*(s|min|h|d)\s*")
_CLOCK = re.compile(r"(?:(\d+)-)?(\d+):(\d\d):(\d\d)")
_SECONDS = {"s": 1, "min": 60, "h": 3600, "d": 86400}


def to_steps(duration: int | str, steps_per_epoch: int, total_steps: int) -> int:
    """The nearest whole number of steps. Only a duration of zero gives zero."""
    text = str(duration).strip()
    if text.isdecimal():
        return int(text)
    if not (match := _DURATION.fullmatch(text)):
        raise ValueError(f"{duration!r} is not a duration; write 500 (steps), 3ep or 10%")
    amount = Fraction(match[1])
    exact = amount * steps_per_epoch if match[2] == "ep" else amount * total_steps / 100
    return max(1, round(exact)) if amount else 0


def is_time(value: int | str) -> bool:
    text = str(value).strip()
    return bool(_CLOCK.fullmatch(text) or re.fullmatch(f"(?:{_TIME_PART.pattern})+", text))


def to_seconds(time: str) -> float:
    """Read `90s`, `10min`, `1h30min`, `2d`, or SLURM's `[days-]hours:minutes:seconds`."""
    if not is_time(time):
        raise ValueError(f"{time!r} is not a time; write 90s, 10min, 1h30min, 2d or 01:30:00")
    if clock := _CLOCK.fullmatch(time.strip()):
        days, hours, minutes, seconds = (int(part or 0) for part in clock.groups())
        return ((days * 24 + hours) * 60 + minutes) * 60 + seconds
    return sum(float(amount) * _SECONDS[unit] for amount, unit in _TIME_PART.findall(time))


def describe_seconds(seconds: float, decimals: int = 0) -> str:
    """A time for people to read, in the one unit that suits it."""
    for limit, unit in ((120, "s"), (2 * 3600, "min"), (2 * 86400, "h")):
        if seconds < limit:
            return f"{seconds / _SECONDS[unit]:.{decimals}f} {unit}"
    return f"{seconds / _SECONDS['d']:.{decimals}f} days"
