"""Line charts as inline SVG."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from samestep.reporting.markup import Markup, tag
from samestep.reporting.overview import number

Floats = NDArray[np.float64]

WIDTH, HEIGHT = 360, 200
LEFT, RIGHT, TOP, BOTTOM = 54, 346, 8, 178
MAX_POINTS = 150
MAX_MARKS = 50
LOGARITHMIC_SPAN = 100  # Positive values that span more than this factor get a logarithmic axis.
SPEED = ("samples_per_second", "weight_per_second", "data_wait", "memory_mb")
FROM_ZERO = ("lr", *SPEED)  # Or one more megabyte of memory would fill its chart.


@dataclass
class Curve:
    """One run's values of one metric, by step."""

    name: str
    style: str
    """The CSS classes that give the run its colour."""
    steps: Floats
    values: Floats


@dataclass
class _Axis:
    """A range of values, and the range of pixels that it is drawn on."""

    low: float
    high: float
    start: float
    end: float
    logarithmic: bool = False

    def place(self, values: Floats | float) -> Floats:
        scale = np.log10 if self.logarithmic else np.asarray
        share = (scale(values) - scale(self.low)) / (scale(self.high) - scale(self.low))
        return np.asarray(self.start + share * (self.end - self.start))

    def labelled(self, smallest_gap: float = 0) -> list[tuple[float, str]]:
        """The ticks, each with its text."""
        if self.logarithmic:
            powers = range(math.ceil(math.log10(self.low)), math.floor(math.log10(self.high)) + 1)
            ticks = [10.0**power for power in powers[:: math.ceil(len(powers) / 6)]]
            return [(tick, _label(tick, gap=tick)) for tick in ticks]
        rough = max((self.high - self.low) / 6, smallest_gap)
        unit = 10.0 ** math.floor(math.log10(rough))
        gap = next(unit * factor for factor in (1, 2, 5, 10) if unit * factor >= rough)
        ticks = [gap * n for n in range(math.ceil(self.low / gap), math.floor(self.high / gap) + 1)]
        return [(tick, _label(tick, gap)) for tick in ticks]


def chart(title: str, curves: Sequence[Curve], marks: Sequence[tuple[int, str]] = ()) -> Markup:
    """Curves of finite values against the step. `marks` are `(step, "restart" or "skipped")`.

    A long curve is drawn as the means of short stretches. Alone, it gets a band from their least
    to their greatest values, so that a spike still shows.
    """
    thinned = [_thin(curve) for curve in curves]
    alone = len(curves) == 1
    drawn = np.concatenate([np.ravel(parts[1:] if alone else parts[1]) for parts in thinned])
    last = max([1, *(curve.steps.max() for curve in curves), *(step for step, _ in marks)])
    x, y = _Axis(0, last, LEFT, RIGHT), _vertical(drawn, title)

    shapes = [_grid(x, y)]
    for step, kind in marks[:MAX_MARKS]:
        line = f"M{x.place(step):.1f},{TOP}V{BOTTOM}"
        shapes.append(tag("path", tag("title", f"{kind}: step {step:,}"), d=line, class_=kind))
    for curve, (steps, means, least, greatest) in zip(curves, thinned, strict=True):
        across = x.place(steps)
        parts = [tag("title", f"{curve.name}: {number(curve.values[-1])} at the end")]
        if alone and len(steps) < len(curve.steps):
            outline = _points(np.r_[across, across[::-1]], y.place(np.r_[least, greatest[::-1]]))
            parts.append(tag("polygon", points=outline))
        parts.append(tag("polyline", points=_points(across, y.place(means))))
        if len(steps) <= 20:
            dots = zip(across.round(1), y.place(means).round(1), strict=True)
            parts += [tag("circle", cx=cx, cy=cy, r=2.2) for cx, cy in dots]
        shapes.append(tag("g", parts, class_=f"curve {curve.style}"))

    notes = [f"last {number(curves[0].values[-1])}"] if alone else []
    notes += ["log scale"] if y.logarithmic else []
    return tag(
        "figure",
        tag("figcaption", tag("b", title), tag("span", " · ".join(notes))),
        tag("svg", shapes, viewBox=f"0 0 {WIDTH} {HEIGHT}", role="img", aria_label=title),
    )


def _thin(curve: Curve) -> tuple[Floats, Floats, Floats, Floats]:
    """The mean step, and the mean, least and greatest value, of at most `MAX_POINTS` stretches."""
    count = len(curve.steps)
    starts = np.arange(0, count, math.ceil(count / MAX_POINTS))
    sizes = np.diff(starts, append=count)
    values = curve.values.clip(-1e300, 1e300)
    steps, means = (np.add.reduceat(column, starts) / sizes for column in (curve.steps, values))
    return steps, means, np.minimum.reduceat(values, starts), np.maximum.reduceat(values, starts)


def _vertical(values: Floats, title: str) -> _Axis:
    low, high = float(values.min()), float(values.max())
    if title.partition("/")[0] in FROM_ZERO:
        low = min(low, 0)
    if low > 1e-300 and high > LOGARITHMIC_SPAN * low:
        return _Axis(low / 1.2, high * 1.2, BOTTOM, TOP, logarithmic=True)
    size = max(abs(low), abs(high))
    flat = high - low <= max(1e-4 * size, 1e-300)
    margin = (0.1 * size if size > 1e-300 else 1) if flat else 0.05 * (high - low)
    return _Axis(max(low - margin, 0) if low >= 0 else low - margin, high + margin, BOTTOM, TOP)


def _grid(x: _Axis, y: _Axis) -> Markup:
    parts = []
    for value, label in y.labelled():
        at = f"{y.place(value):.1f}"
        parts.append(tag("path", d=f"M{LEFT},{at}H{RIGHT}"))
        parts.append(tag("text", label, x=LEFT - 6, y=at, dy=4, text_anchor="end"))
    for value, label in x.labelled(smallest_gap=1):
        at = f"{x.place(value):.1f}"
        parts.append(tag("text", label, x=at, y=HEIGHT - 5, text_anchor="middle"))
    return tag("g", parts, class_="grid")


def _label(value: float, gap: float) -> str:
    """1.5k among ticks that are 500 apart, but 1005 among those that are 5 apart."""
    for size, suffix in ((1e6, "M"), (1e3, "k")):
        if size <= abs(value) < 1e9 and 10 * gap >= size:
            return f"{value / size:g}{suffix}"
    return f"{value:g}".replace("e-0", "e-")


def _points(across: Floats, down: Floats) -> str:
    return " ".join(f"{x:.1f},{y:.1f}" for x, y in zip(across, down, strict=True))
