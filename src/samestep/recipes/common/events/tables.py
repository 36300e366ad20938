"""Events in long files: reading them from a table, and what the network should say of them."""

import logging
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

import samestep
from samestep.data import Collection, Table, is_missing
from samestep.recipes.common.errors import some_of
from samestep.recipes.common.labels.lists import joined, with_a_row

log = logging.getLogger(__name__)

Events = np.ndarray
"""A file's events, (count, 3): start and end in seconds, and the number of the class."""

_UNNAMED, _LABEL_COLUMNS = "event", ("event_label", "species", "common_name", "annotation")
_MEASURED_FILES = 20
_CLOCK = re.compile(r"(?:(\d+):)?(\d+):([0-5]?\d(?:[.,]\d*)?)")


def marks_events(files: Collection, seconds: Callable[[Path], float]) -> bool:
    """Whether a table's times lie in its files. Those of clips may lie in their source."""
    if not (rows := files.rows) or "start" not in rows.used:
        return False
    spans = np.full((len(rows.table), 2), np.nan)
    with suppress(samestep.InputError):
        spans = _spans(rows.table, rows.used)
    cells = rows.table[rows.used["start"]]
    own = [rows.of(index) for index in range(len(files))]
    if any(len({cells[row] for row in numbers}) > 1 for numbers in own):
        return True
    marked = [(i, n[0]) for i, n in enumerate(own) if n and np.isfinite(spans[n[0]]).all()]
    for index, row in marked[:: 1 + len(marked) // _MEASURED_FILES]:
        with suppress(samestep.InputError):  # An unreadable file is named later.
            (start, end), whole = spans[row], seconds(files.files[index])
            if whole > max(1.25 * (end - start) + 0.5, start):
                return True
    # A path alone, beside rows with times, is a file without events.
    labels = files.labels or [""] * len(files)
    return bool(marked) and any(n and not (cells[n[0]] or labels[i]) for i, n in enumerate(own))


def with_events(files: Collection, data: Path) -> Collection:
    """The files that have a row, each with the labels of its events as one."""
    if not files.rows or "start" not in files.rows.used:
        raise samestep.InputError(
            f"{data} marks no events. Give a table with the columns path, start, end and label, "
            "and the times in seconds."
        )
    files = with_a_row(files)
    owners, _, labels = _marked(files)
    lists: list[list[str]] = [[] for _ in range(len(files))]
    for owner, label in zip(owners, labels, strict=True):
        lists[owner].append(label)
    return joined(files, lists)


def events_of(files: Collection, classes: Sequence[str], lengths: Sequence[float]) -> list[Events]:
    """Each file's events in the order of their starts, cut to its length in seconds."""
    owners, spans, labels = _marked(files)
    names = (label.replace(";", ",") for label in labels)
    events = np.c_[spans, Collection(files.files.take(owners), names).targets(classes)]
    ends = np.take(lengths, owners)
    if len(late := np.flatnonzero(events[:, 0] >= ends)):
        places = [f"{files.files.names[owners[i]]} at {events[i, 0]:g} s" for i in late]
        problem = f"{len(late):,} of {len(events):,} events begin after the end of their file"
        if len(late) > len(events) / 2:
            raise samestep.InputError(
                f"{problem}: {some_of(places)}. Give the times in seconds from the start of each "
                "file. If the files are already cut to those times, give events=false."
            )
        log.warning(f"{problem}, and are left out: {some_of(places)}.")
    events[:, 1] = events[:, 1].clip(max=ends)
    parts = np.split(events, np.searchsorted(owners, range(1, len(files))))
    # Raven lists a selection once for each view.
    return [np.unique(part[part[:, 0] < part[:, 1]], axis=0) for part in parts]


def coverage(cells: np.ndarray, events: Events, classes: int) -> np.ndarray:
    """(cells, classes): how much of each span of time (cells, 2) a class fills, from 0 to 1.

    An event that is shorter than the span fills it by lying wholly inside.
    """
    near = events[(events[:, 0] < cells[:, 1].max()) & (events[:, 1] > cells[:, 0].min())]
    overlap = np.minimum(cells[:, 1:], near[:, 1]) - np.maximum(cells[:, :1], near[:, 0])
    shares = overlap.clip(0) / np.minimum(cells[:, 1:] - cells[:, :1], near[:, 1] - near[:, 0])
    return (shares @ (near[:, 2:] == np.arange(classes))).clip(max=1).astype(np.float32)


def _marked(files: Collection) -> tuple[list[int], np.ndarray, list[str]]:
    """For each event, the index of its file, its start and end, and its label."""
    assert files.rows is not None
    table, used = files.rows.table, files.rows.used
    spans, column = _spans(table, used), used.get("label") or table.find(*_LABEL_COLUMNS)
    labels = table[column] if column else [_UNNAMED] * len(table)
    if not column and files.rows.others:
        log.warning(
            f"{table.path} has no column 'label', so all its events are one class. label= names "
            f"another column: {some_of(files.rows.others)}."
        )
    owners, kept = [], []
    for index in range(len(files)):
        for row in files.rows.of(index):
            (start, end), is_named = spans[row], not is_missing(labels[row])
            if np.isnan(spans[row]).all() and not (column and is_named):
                continue
            if not (is_named and 0 <= start < end):
                raise samestep.InputError(
                    f"{table.source(row)}: an event needs a label, a start from 0 and a later end. "
                    "Give all three, or for a file without events none."
                )
            owners.append(index)
            kept.append(row)
    return owners, spans[kept], [labels[row] for row in kept]


def _spans(table: Table, used: dict[str, str]) -> np.ndarray:
    spans = np.stack([_seconds(table, used[side]) for side in ("start", "end")], 1)
    if offset := table.find("File Offset (s)"):  # Raven counts its times over all open files.
        return spans - spans[:, :1] + _seconds(table, offset)[:, None]
    return spans


def _seconds(table: Table, name: str) -> np.ndarray:
    """A column of seconds, of times such as 1:02:03.5, or of what its header says."""
    if re.search("frame|sample", name, re.IGNORECASE):
        raise samestep.InputError(
            f"{table.path}: the column {name!r} counts frames or samples. Give the times in "
            "seconds, as start and end."
        )
    cells = table[name]
    if not any(":" in cell for cell in cells):
        return table.numbers(name) / (1000 if re.search(r"ms\W*$", name, re.IGNORECASE) else 1)
    seconds = np.full(len(cells), np.nan)
    for row, cell in enumerate(cells):
        if match := _CLOCK.fullmatch(cell):
            hours, minutes, rest = (float(part.replace(",", ".")) for part in match.groups("0"))
            seconds[row] = 3600 * hours + 60 * minutes + rest
        elif not is_missing(cell):
            raise samestep.InputError(
                f"{table.source(row)}: {cell[:40]!r} in the column {name!r} is not a time such as "
                "1:02:03.5. Write all its times in that way, or all in seconds."
            )
    return seconds
