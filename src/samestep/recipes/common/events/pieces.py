"""Long files as datasets: random windows to train on, and consecutive pieces to find events in."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import torch

from samestep.data import Files, fingerprint
from samestep.recipes.common.events.tables import Events, coverage, events_of
from samestep.recipes.common.results.mistakes import Span


class Tracks(Protocol):
    """Files that can be read at any time. A recipe says how."""

    files: Files

    def seconds(self, index: int) -> float: ...

    def reach(self, index: int) -> float:
        """Half of a window, in seconds."""

    def count_pieces(self, index: int) -> int:
        """1 for a file that cannot be read, whose piece then raises the cause."""

    def piece(self, index: int, number: int) -> dict[str, Any]:
        """The network's input, and two spans of time for each of its answers, as (answers, 2).

        The "steps" follow each other without a gap, from piece to piece too. The "cells" are what
        each answer is about, which may be more.
        """

    def window_at(self, index: int, time: float) -> dict[str, Any]:
        """A training input around that time, with its answers' "cells"."""


class Pieces:
    """A dataset of files in pieces, so that memory does not grow with their length."""

    def __init__(self, tracks: Tracks) -> None:
        self.tracks = tracks
        self._first = np.cumsum([0, *map(tracks.count_pieces, range(len(tracks.files)))])
        self.scored_on = f"{len(tracks.files):,} file(s)"

    def __len__(self) -> int:
        return int(self._first[-1])

    def __getitem__(self, index: int) -> dict[str, Any]:
        file = self.file_of(index)
        piece = self.tracks.piece(file, index - int(self._first[file]))
        return piece | {"path": self.source(index)}

    def source(self, index: int) -> str:
        return str(self.tracks.files[self.file_of(index)])

    def file_of(self, index: int) -> int:
        return int(self._first.searchsorted(range(len(self))[index], "right")) - 1


class MarkedPieces(Pieces):
    """A piece also has its "target", its "group", and as "true" the events centred in it."""

    def __init__(self, whole: Any, tracks: Tracks, classes: Sequence[str]) -> None:
        """whole: the dataset of whole files that the `tracks` read."""
        super().__init__(tracks)
        self.whole, self.collection, self.classes = whole, whole.collection, classes
        self.lengths = list(map(tracks.seconds, range(len(tracks.files))))
        self.events: list[Events] = events_of(self.collection, classes, self.lengths)
        count, minutes = sum(map(len, self.events)), sum(self.lengths) / 60
        self.scored_on = f"{count:,} events in {minutes:,.1f} minutes"

    def __getitem__(self, index: int) -> dict[str, Any]:
        piece, file = super().__getitem__(index), self.file_of(index)
        events, steps, groups = self.events[file], piece["steps"], self.collection.groups
        middles = events[:, :2].mean(1)
        return piece | {
            "target": coverage(piece["cells"], events, len(self.classes)),
            "true": events[(steps[0, 0] <= middles) & (middles < steps[-1, 1])],
            "group": groups[file] if groups else "",
        }

    def write_excerpt(self, index: int, span: Span | None, stem: Path) -> Path:
        return self.whole.write_excerpt(self.file_of(index), span, stem)


class EventWindows:
    """The training set: a random window at each event, and about as many from anywhere else."""

    def __init__(self, pieces: MarkedPieces, fewest: int) -> None:
        """fewest: so many windows are taken from anywhere, if there are fewer events."""
        self._pieces, self._tracks = pieces, pieces.tracks
        self.fingerprint = fingerprint(pieces.collection.fingerprint, *pieces.events)
        self.if_slow = getattr(pieces.whole, "if_slow", None)
        per_second = max(fewest, sum(map(len, pieces.events))) / sum(pieces.lengths)
        parts = []
        for file, (events, seconds) in enumerate(zip(pieces.events, pieces.lengths, strict=True)):
            edges = np.linspace(0, seconds, 1 + int(np.ceil(per_second * seconds)))
            reach = self._tracks.reach(file)
            spans = np.r_[events[:, :2] + (-reach, reach), np.c_[edges[:-1], edges[1:]]]
            parts.append(np.c_[np.full(len(spans), file), spans.clip(0, seconds)])
        self._spans = np.concatenate(parts)

    def __len__(self) -> int:
        return len(self._spans)

    def __getitem__(self, index: int) -> dict[str, Any]:
        file, start, end = int(self._spans[index, 0]), *self._spans[index, 1:]
        window = self._tracks.window_at(file, np.random.uniform(start, end))
        events, classes = self._pieces.events[file], len(self._pieces.classes)
        target = torch.from_numpy(coverage(window.pop("cells"), events, classes))
        return window | {"target": target}

    def source(self, index: int) -> str:
        return str(self._tracks.files[int(self._spans[index, 0])])

    def for_evaluation(self) -> MarkedPieces:
        return self._pieces
