"""What `predict timeline=true` writes: a CSV of events, and each file's picture and table."""

import csv
import logging
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from samestep.data import write_csv
from samestep.recipes.common.events.detection import Found, found_in, rows_by_file
from samestep.recipes.common.results.answers import Rows
from samestep.recipes.common.results.outputs import output_names
from samestep.recipes.common.results.pictures import figure, shorten

log = logging.getLogger(__name__)

_MOST_LINES = 30
_EXAMPLE_EVENTS = 40
_UNITS = {"seconds": 1, "minutes": 60, "hours": 3600}


def write_events(out: Path, rows: Rows, classes: Sequence[str]) -> dict[str, list[Found]]:
    """Returns each file's events."""
    found = {path: found_in(rows, own) for path, own in rows_by_file(rows).items()}
    lines = (
        [path, *_times(event), classes[event.number], f"{event.score:.4f}"]
        for path, events in found.items()
        for event in events
    )
    write_csv(out, ["path", "start", "end", "label", "score"], lines)
    return found


def write_timelines(
    out: Path, rows: Rows, classes: Sequence[str], band: tuple[float, float] | None
) -> None:
    """band: for sound, what the model hears, in Hz."""
    found, pieces = write_events(out, rows, classes), rows_by_file(rows)
    folder = out.with_name(f"{out.stem}-timelines")
    for (path, events), name in zip(found.items(), output_names(map(Path, found)), strict=True):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        seconds = rows["span"][pieces[path][-1]][1]
        draw_timeline(folder / f"{name}.png", Path(path).name, seconds, events, classes)
        if band:
            _write_selections(folder / f"{name}.Table.1.selections.txt", events, classes, band)
    count = sum(map(len, found.values()))
    log.info(f"Found {count:,} events. Each file has a picture in {folder.name}.")


def draw_example(out: Path, rows: Rows, classes: Sequence[str]) -> None:
    """Of an evaluation: the file with the most events, up to where they would crowd."""
    files = rows_by_file(rows)
    path = max(files, key=lambda path: sum(len(rows["true"][row]) for row in files[path]))
    counts = np.cumsum([len(rows["true"][row]) for row in files[path]])
    own = files[path][: 1 + counts.searchsorted(_EXAMPLE_EVENTS)]
    true, seconds = np.concatenate([rows["true"][row] for row in own]), rows["span"][own[-1]][1]
    draw_timeline(out, Path(path).name, seconds, found_in(rows, own), classes, true)


def draw_timeline(
    out: Path,
    title: str,
    seconds: float,
    events: Sequence[Found],
    classes: Sequence[str],
    true: np.ndarray | None = None,
) -> None:
    """A line for each of the most frequent classes. The `true` events are drawn below the found."""
    found = np.reshape([event[:3] for event in events], (-1, 3))
    layers: Mapping[str, np.ndarray] = {"found": found, **({} if true is None else {"true": true})}
    counts = np.bincount(
        np.concatenate([*layers.values()])[:, 2].astype(int), minlength=len(classes)
    )
    shown = np.sort(np.argsort(-counts, kind="stable")[:_MOST_LINES])
    unit = next((name for name, size in _UNITS.items() if seconds < 300 * size), "hours")
    with figure(out, 10, 1.3 + 0.3 * len(shown)) as canvas:
        axes, height = canvas.subplots(), 0.8 / len(layers)
        for place, (name, layer) in enumerate(layers.items()):
            colour = "tab:blue" if name == "found" else "black"
            for line, number in enumerate(shown):
                starts, ends = layer[layer[:, 2] == number, :2].T / _UNITS[unit]
                row = line - 0.4 + place * height, height
                # The outline keeps a second visible among hours.
                style = {"color": colour, "linewidth": 0.5, "label": name if line == 0 else None}
                axes.broken_barh(np.c_[starts, ends - starts], row, **style)
        axes.set_yticks(range(len(shown)), [shorten(classes[number]) for number in shown])
        axes.set(xlim=(0, seconds / _UNITS[unit]), ylim=(len(shown) - 0.5, -0.5), xlabel=unit)
        axes.set_title(f"{title.encode(errors='replace').decode()}: {len(events):,} event(s) found")
        if true is not None:
            canvas.legend(loc="outside right center", frameon=False)


def _write_selections(
    out: Path, events: Sequence[Found], classes: Sequence[str], band: tuple[float, float]
) -> None:
    """A selection table of Raven Pro."""
    times, hertz = ["Begin Time (s)", "End Time (s)"], ["Low Freq (Hz)", "High Freq (Hz)"]
    with out.open("w", encoding="utf-8", newline="") as file:
        table = csv.writer(file, delimiter="\t", quoting=csv.QUOTE_NONE, quotechar=None)
        table.writerow(["Selection", "View", "Channel", *times, *hertz, "Annotation", "Score"])
        for selection, event in enumerate(events, 1):
            # These tables are opened in spreadsheets too, which would run a formula.
            label = re.sub(r'^(?=["=+\-@＝＋－＠])', "'", classes[event.number])
            place = [selection, "Spectrogram 1", 1, *_times(event), *band]
            table.writerow([*place, label, f"{event.score:.4f}"])


def _times(event: Found) -> list[str]:
    return [f"{event.start:.4f}", f"{event.end:.4f}"]
