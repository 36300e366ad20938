"""What a classifier does in long files: learn from events, and predict them with their times."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Subset

from samestep.data import Collection
from samestep.recipes.common.classifier import Classifier
from samestep.recipes.common.events import detection, timelines
from samestep.recipes.common.events.pieces import EventWindows, MarkedPieces, Pieces, Tracks
from samestep.recipes.common.events.tables import marks_events
from samestep.recipes.common.labels.one_label import OneLabel
from samestep.recipes.common.results.answers import Rows
from samestep.recipes.common.results.pooling import save_answers
from samestep.recipes.common.splits.account import silently

log = logging.getLogger(__name__)

_FEWEST_WINDOWS = 256


class Detector(Classifier):
    """A `Classifier` that reads files in pieces, with `events` or `timeline`.

    A piece is known by its "steps". Whole files are left to the `Classifier`.
    """

    band: tuple[float, float] | None = None
    """For sound: the frequencies that the model hears."""

    def tracks(self, whole: Any) -> Tracks:
        """The files of `open_files`, to be read at any time."""
        raise NotImplementedError

    def new_tracks(self, inputs: list[Path]) -> Tracks:
        """The same for the files that `predict` is given."""
        raise NotImplementedError

    def over_time(self, piece: Mapping[str, Any]) -> Tensor:
        """(steps, classes): the logits of one of their pieces, and perhaps a few more."""
        raise NotImplementedError

    # Starting a run

    @classmethod
    def read_classes(cls, config: Any) -> tuple[Any, Collection]:
        return super().read_classes(cls._with_events(config))

    @classmethod
    def files_to_fold(cls, config: Any) -> tuple[Collection, str]:
        return super().files_to_fold(cls._with_events(config))

    @classmethod
    def _with_events(cls, config: Any) -> Any:
        if config.events is not None or config.regression:
            return config
        with silently():  # The recipe's own listing. It is read again, as is chosen here.
            files = super(Classifier, cls).list_files(config.replace(events=True))
            if not marks_events(files, cls.seconds):
                return config
        log.info("Each row is an event, and all other time is background. events=false says not.")
        return config.replace(events=True)

    @classmethod
    def fit_batch(cls, config: Any, count: int, **limits: int) -> Any:
        """A file of events gives any number of windows."""
        count = _fewest_windows(config) if config.events else count
        return super().fit_batch(config, count, **limits)

    # Data

    def dataset(self, split: str) -> Any:
        if not self.config.events:
            return super().dataset(split)
        if not (whole := self.open_split(split)):
            return None
        pieces = MarkedPieces(whole, self.tracks(whole), self.config.classes)
        return EventWindows(pieces, _fewest_windows(self.config)) if split == "train" else pieces

    def predict_dataset(self, inputs: list[Path]) -> Any:
        if not (self.config.timeline or self.config.events):
            return super().predict_dataset(inputs)
        if isinstance(self.kind, OneLabel):
            log.warning(
                "This model has learnt that there is always one of its classes, so it will find "
                "events in the background too. Train one on a table with start and end times."
            )
        return Pieces(self.new_tracks(inputs))

    @staticmethod
    def collate(samples: list[Any]) -> Any:
        """Pieces differ in length, so they stay lists."""
        return _columns(samples) if "steps" in samples[0] else Classifier.collate(samples)

    # Evaluating and predicting

    def predict(self, batch: Any) -> dict[str, Any]:
        if "steps" not in batch:
            return super().predict(batch)
        pieces = (dict(zip(batch, each, strict=True)) for each in zip(*batch.values(), strict=True))
        return _columns(list(map(self._predict_piece, pieces)))

    def _predict_piece(self, piece: dict[str, Any]) -> dict[str, Any]:
        steps = piece["steps"]
        logits = self.over_time(piece)[: len(steps)].detach().float().cpu()
        probabilities = self.kind.decode(logits).numpy()
        row = {key: value for key, value in piece.items() if key in ("path", "group", "true")}
        if "target" in piece:
            row["loss"] = self.kind.loss(logits, torch.as_tensor(piece["target"]))["loss"].item()
        return row | {
            "span": np.array([steps[0, 0], steps[-1, 1]]),
            "stretches": detection.stretches(probabilities, steps, self.config.threshold),
            "peaks": logits.amax(0).numpy().copy(),
        }

    def write_predictions(self, rows: Rows, samples: Any, out: Path) -> None:
        if "true" in rows and self.config.fold is not None:
            save_answers(out, self.answers(rows))
        if "stretches" not in rows:
            super().write_predictions(rows, samples, out)
        elif self.config.timeline:
            timelines.write_timelines(out, rows, self.config.classes, self.band)
        elif "true" in rows:
            timelines.write_events(out, rows, self.config.classes)
        else:
            files = detection.rows_by_file(rows)
            peaks = [np.max([rows["peaks"][row] for row in own], 0) for own in files.values()]
            self.kind.write(out, list(files), iter([torch.from_numpy(np.stack(peaks))]), {})

    def write_pictures(self, rows: Rows, samples: Subset, folder: Path) -> None:
        super().write_pictures(rows, samples, folder)
        if self.config.events:
            timelines.draw_example(folder / "timeline.png", rows, self.config.classes)


def _fewest_windows(config: Any) -> int:
    return max(config.batch_size, _FEWEST_WINDOWS)


def _columns(rows: list[dict[str, Any]]) -> dict[str, list[Any]]:
    return {key: [row[key] for row in rows] for key in rows[0]}
