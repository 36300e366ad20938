"""A run's samples in the report: those of the latest step, and a few from the way there."""

import base64
import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from samestep.data.messages import shorten, some
from samestep.reporting.markup import Markup, tag
from samestep.run.samples import Picture, Sample, Sound, read_sample, sample_files
from samestep.run.steps import saved_steps, step_path

MAX_EARLIER_STEPS = 7


@dataclass
class _Size:
    """How much of a step is shown, and how large."""

    files: int
    characters: int
    pixels: int
    """The greatest height of a picture."""


_LATEST = _Size(files=32, characters=4000, pixels=512)
_EARLIER = _Size(files=4, characters=400, pixels=256)


def gallery(samples: Path, room: int) -> Iterator[Markup]:
    """The figures take at most `room` bytes of the page, and the latest step has first call."""
    steps = saved_steps(samples)
    while steps and not sample_files(step_path(samples, steps[-1])):
        steps.pop()
    if not steps:
        return
    *earlier, latest = steps
    panel, costs = _panel(samples, latest, _LATEST, room)
    yield tag("div", panel, class_="samples")

    room -= sum(costs)
    # An earlier step will need about what the same files of the latest did.
    count = min(len(earlier), MAX_EARLIER_STEPS, room // max(1, sum(costs[: _EARLIER.files])))
    panels = []
    for place in np.linspace(0, len(earlier), count, endpoint=False).round().astype(int):
        panel, costs = _panel(samples, earlier[place], _EARLIER, room)
        panels.append(panel)
        room -= sum(costs)
    if panels:
        yield tag("div", panels, class_="samples earlier")
    if count < len(earlier):
        note = f"Shown: {count + 1} of {len(steps):,} steps. The run's samples/ has them all."
        yield tag("p", note, class_="note")


def _panel(samples: Path, step: int, size: _Size, room: int) -> tuple[Markup, list[int]]:
    """One step's files, and the bytes that each of its figures takes."""
    figures: list[Markup] = []
    costs = []
    left_out = defaultdict(list)
    for name, path in sample_files(step_path(samples, step)).items():
        try:
            if len(figures) == size.files:
                raise ValueError("no room")
            shown = _shown(name, read_sample(path, max_bytes=room), size)
            figure = tag("figure", shown, tag("figcaption", name))
            if (cost := len(figure.encode())) > room:
                raise ValueError("too large")
        except ValueError as cause:
            left_out[str(cause)].append(shorten(path.name, 40))
        else:
            figures.append(figure)
            costs.append(cost)
            room -= cost
    notes = (f"{some(names, 3)} ({cause})" for cause, names in left_out.items())
    note = tag("p", f"Left out: {'; '.join(notes)}.", class_="note") if left_out else None
    return tag("section", tag("b", f"Step {step:,}"), tag("div", figures), note), costs


def shown_small(name: str, sample: Sample) -> Markup:
    return _shown(name, sample, _EARLIER)


def _shown(name: str, sample: Sample, size: _Size) -> Markup:
    if isinstance(sample, Sound):
        source = data_address("audio/wav", sample.wav)
        return tag("audio", src=source, controls="", preload="metadata", aria_label=name)
    if isinstance(sample, Picture):
        zoom = _zoom(sample, size.pixels)
        return tag(
            "img",
            src=data_address("image/png", sample.png),
            alt=name,
            width=math.ceil(sample.width * zoom),
            class_="enlarged" if zoom > 1 else None,
        )
    # A browser drops the newline that follows <pre>, which must not be the text's own.
    return tag("pre", "\n", shorten(sample, size.characters))


def _zoom(picture: Picture, pixels: int) -> float:
    """A small picture grows by a whole factor, so that its pixels stay square."""
    side = max(math.sqrt(picture.width * picture.height), picture.height / 2, 16)
    return min(max(1, pixels / 2 // side), pixels / picture.height)


def data_address(kind: str, content: bytes) -> str:
    return f"data:{kind};base64,{base64.b64encode(content).decode()}"
