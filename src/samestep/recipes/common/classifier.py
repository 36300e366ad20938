"""The part of `audio.classify` and `video.classify` that is the same for both."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from copy import copy
from pathlib import Path
from typing import Annotated, Any, Self

import numpy as np
import pydantic
import torch
from torch import Tensor, nn
from torch.utils.data import Subset

import samestep
from samestep.data import Collection, Strings
from samestep.recipes.common import crossval
from samestep.recipes.common.encoder import EncoderTask
from samestep.recipes.common.events import detection, timelines
from samestep.recipes.common.events.detection import Answers, Rows
from samestep.recipes.common.events.pieces import EventWindows, MarkedPieces, Pieces, Tracks
from samestep.recipes.common.events.tables import marks_events
from samestep.recipes.common.labels.kinds import OneLabel, kind_of
from samestep.recipes.common.names import Names
from samestep.recipes.common.results import outputs
from samestep.recipes.common.results.mistakes import write_mistakes
from samestep.recipes.common.splits.account import silently
from samestep.recipes.common.splits.folds import (
    Folds,
    fold_names,
    fold_splits,
    given_splits,
    with_named_folds,
)
from samestep.recipes.common.weights.transfer import differences, load_part

log = logging.getLogger(__name__)

MANY_CLASSES = 2048
"""With more, an evaluation keeps embeddings. It has files of every class, so their logits would
grow with the square of the classes."""
_ROWS_AT_ONCE = 256
_FEWEST_WINDOWS = 256


class ClassifierConfig(samestep.Group):
    frozen: bool = False
    """Train the head alone. The encoder stays as it is, BatchNorm statistics too."""
    multilabel: bool = False
    """A file may have several labels, or none: in one cell, in several rows or in a column each."""
    regression: bool = False
    """Learn a quantity instead of classes."""
    events: bool | None = None
    """Each row of the table is an event, from start to end. null does so unless the files are
    already cut to those times."""
    timeline: Annotated[bool, samestep.Free] = False
    """Predict events with their times, instead of each file's labels."""
    threshold: Annotated[float, pydantic.Field(gt=0, lt=1), samestep.Free] = 0.5
    """The probability from which an event, or one of several labels, counts as present."""
    folds: Folds = 5
    """How many folds cross-validation has, unless the table has a fold column. The name of a
    column, such as speaker, leaves out each of its values in turn."""
    fold: pydantic.NonNegativeInt | None = None
    """Test on this fold, from 0. cross-validate sets it."""
    check_labels: bool = True
    """Refuse classes that look like quantities, lists or captions."""
    classes: Names = ()
    """Set from the data. For import: their names in order, or a file or folder of them. Where each
    class has a column: the columns to read."""
    label_mean: float = 0.0
    """Set from the data, for regression."""
    label_deviation: pydantic.PositiveFloat = 1.0
    """Set from the data, for regression."""
    trained_on: str | None = None
    """Set from the data: a fingerprint of the files that the run was started with."""
    keep_head: bool | None = None
    """Take the head of init_from too. null does so from a run with the same classes."""

    @pydantic.model_validator(mode="after")
    def _asks_one_thing(self) -> Self:
        if self.regression and (self.multilabel or self.events or self.timeline):
            raise ValueError(
                "regression learns one number for each file, so leave out multilabel, events and "
                "timeline"
            )
        return self

    def read_files(self, kind: Any, **options: Any) -> Collection:
        if self.multilabel or self.events:
            options |= {"keep_repeats": True, "keep_unlabelled": True}
        return super().read_files(kind, **options)  # type: ignore[misc]


class Classifier(EncoderTask):
    """A `head` on an encoder, which is fine-tuned or frozen. Its `kind` says what it answers.

    A subclass names this class before its recipe's base, which builds the encoder. It gives `head`,
    `forward` for a training batch, and the methods that are not implemented here.
    """

    keep_unlabelled = False
    head: nn.Module
    band: tuple[float, float] | None = None
    """For sound: the frequencies that the model hears."""

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self.classes, self.kind = config.classes, kind_of(config)
        self.encode = self.kind.encode
        if config.frozen:
            self.get_submodule(self.encoder_name).requires_grad_(False)

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        self.get_submodule(self.encoder_name).train(mode and not self.config.frozen)
        return self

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
    def list_files(cls, config: Any) -> Collection:
        files = kind_of(config).read(super().list_files(config))
        if not files or files.labels is None:
            raise cls._lacks_classes(config)
        return with_named_folds(files, config)

    @classmethod
    def _lacks_classes(cls, config: Any) -> samestep.InputError:
        return samestep.InputError(
            f"A classifier needs {cls.noun}s of two or more classes, which {config.data} does "
            "not have. Give a folder with one subfolder for each class, or a table with path "
            "and label columns. label=NAME names another column."
        )

    @classmethod
    def _with_events(cls, config: Any) -> Any:
        if config.events is not None or config.regression:
            return config
        with silently():  # The data is read again, in the way that is chosen here.
            if not marks_events(super().list_files(config.replace(events=True)), cls.seconds):
                return config
        log.info("Each row is an event, and all other time is background. events=false says not.")
        return config.replace(events=True)

    @classmethod
    def read_classes(cls, config: Any) -> tuple[Any, Collection]:
        """For `resolve`: `config` with what the labels say, and the divided files."""
        files = cls.list_files(config := cls._with_events(config))
        kind, config = kind_of(config), config.replace(trained_on=files.fingerprint)
        if type(kind) is OneLabel and len(files.classes) < 2:
            raise cls._lacks_classes(config)
        divided = cls.divide(files, config)
        training = cls.require_training(divided.split("train"), config)
        config = config.replace(**kind.describe(files, training))
        if config.evaluate.best == OneLabel.best:
            config = config.replace(evaluate={"best": kind.best})
        if config.frozen and config.init_from is None and not cls.is_pretrained(config):
            log.warning("frozen=true without init_from keeps the encoder's random weights.")
        return config, divided

    @staticmethod
    def is_pretrained(config: Any) -> bool:
        return False

    @classmethod
    def divide(cls, files: Collection, config: Any) -> Collection:
        strata, divided = copy(files), copy(files)
        strata.labels = Strings(kind_of(config).strata(files))
        if config.fold is None or config.trained_on != files.fingerprint:
            divided.splits = super().divide(strata, config).splits
            return divided
        splits = np.array(fold_splits(strata, config), object)
        pool = strata.take(splits == "train")
        # Validation would take too much of a few groups, so the last weights are then kept.
        if len(set(pool.groups or ()) - {""} or pool.files.names) * config.holdout >= 1:
            held = Collection(pool.files, pool.labels, pool.groups).hold_out(config.holdout)
            splits[splits == "train"] = given_splits(held)
        divided.splits = Strings(splits)
        return divided

    @classmethod
    def fit_batch(cls, config: Any, count: int, **limits: int) -> Any:
        """A file of events gives any number of windows."""
        count = _fewest_windows(config) if config.events else count
        return super().fit_batch(config, count, **limits)

    @classmethod
    def survey_folds(cls, config: Any) -> crossval.Survey:
        files = cls.list_files(cls._with_events(config))
        return crossval.Survey(fold_names(files), files.fingerprint)

    def describe_labels(self, files: Collection) -> Any:
        if type(self.kind) is OneLabel:
            return super().describe_labels(files)
        return self.kind.classes_in

    def load_weights(self, state: dict[str, Tensor]) -> None:
        super().load_weights(state)
        head = {key: value for key, value in state.items() if key.startswith("head.")}
        if self.config.keep_head and differences(self.head, head, "head."):
            raise samestep.InputError(
                f"init_from={self.config.init_from} has no head for {len(self.config.classes)} "
                "classes. Give keep_head=false to start a new one."
            )
        if self.config.keep_head:
            load_part(self.head, head, "head.")
            log.info("Taking the head of init_from too. keep_head=false starts a new one.")
        elif head:
            log.info(
                "The head of init_from is not taken, so the classifier starts anew. "
                "keep_head=true takes it, if its classes are these in this order."
            )

    @staticmethod
    def choose_head(config: Any, source: Any) -> Any:
        """For `resolve`, once the classes are known."""
        if config.keep_head is not None or source is None:
            return config

        def answers_of(each: Any) -> Any:
            return type(kind_of(each)), [name.casefold() for name in each.classes]

        is_classifier = isinstance(source, ClassifierConfig) and not source.regression
        return config.replace(keep_head=is_classifier and answers_of(source) == answers_of(config))

    # Training

    def dataset(self, split: str) -> Any:
        if not self.config.events:
            return super().dataset(split)
        if not (whole := self.open_split(split)):
            return None
        pieces = MarkedPieces(whole, self.tracks(whole), self.config.classes)
        return EventWindows(pieces, _fewest_windows(self.config)) if split == "train" else pieces

    def loss(self, output: Tensor, batch: Any) -> dict[str, Tensor]:
        return self.kind.loss(output, batch["target"])

    # Evaluating and predicting

    def predict_dataset(self, inputs: list[Path]) -> Any:
        if not (self.config.timeline or self.config.events):
            return super().predict_dataset(inputs)
        if type(self.kind) is OneLabel:
            log.warning(
                "This model has learnt that there is always one of its classes, so it will find "
                "events in the background too. Train one on a table with start and end times."
            )
        return Pieces(self.new_tracks(inputs))

    def predict(self, batch: Any) -> dict[str, Any]:
        if "steps" in batch:
            pieces = (
                dict(zip(batch, each, strict=True)) for each in zip(*batch.values(), strict=True)
            )
            found = list(map(self._predict_piece, pieces))
            return {key: [one[key] for one in found] for key in found[0]}
        rows = {key: batch[key] for key in ("path", "label", "group", "target") if key in batch}
        # The head is linear, so the logits of the mean embedding are the windows' mean logits.
        embeddings = self.embed(batch)
        if "target" in batch and len(self.config.classes) > MANY_CLASSES:
            return _LazyLogits(rows | {"embedding": embeddings}, self.head)
        return rows | {"logits": self.head(embeddings).float()}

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

    def _logits(self, rows: Rows) -> Iterator[Tensor]:
        """Those of all `rows`, in one part unless there are many classes."""
        if "logits" in rows:
            yield rows["logits"]
            return
        for part in rows["embedding"].split(_ROWS_AT_ONCE):
            yield self.head(part.to(self.step.device)).detach().float().cpu()

    def answers(self, rows: Rows) -> Answers:
        return self.kind.answers(rows, self._logits(rows))

    def score(self, rows: Rows) -> dict[str, float]:
        return self.score_answers(self.answers(rows))

    def score_answers(self, answers: Answers) -> dict[str, float]:
        return self.kind.score(answers)

    def draw_answers(self, answers: Answers, folder: Path) -> None:
        self.kind.draw(answers, folder)

    def prediction_name(self, split: str) -> str:
        return f"{split}.csv"

    def write_predictions(self, rows: Rows, samples: Any, out: Path) -> None:
        is_scored = "target" in rows or "true" in rows
        if is_scored and self.config.fold is not None:
            crossval.save_answers(out, self.answers(rows))
        if "stretches" not in rows:
            more: dict[str, Sequence[Any]] = {"true_label": rows["label"]} if is_scored else {}
            if is_scored:
                more |= outputs.table_columns(samples.dataset.collection.take(samples.indices))
            self.kind.write(out, rows["path"], self._logits(rows), more)
        elif self.config.timeline:
            timelines.write_timelines(out, rows, self.config.classes, self.band)
        elif is_scored:
            timelines.write_events(out, rows, self.config.classes)
        else:
            files = detection.rows_by_file(rows)
            peaks = [np.max([rows["peaks"][row] for row in own], 0) for own in files.values()]
            self.kind.write(out, list(files), iter([torch.from_numpy(np.stack(peaks))]), {})

    def write_pictures(self, rows: Rows, samples: Subset, folder: Path) -> None:
        self.draw_answers(answers := self.answers(rows), folder)
        write_mistakes(folder, self.kind.mistakes(answers), samples)
        if self.config.events:
            timelines.draw_example(folder / "timeline.png", rows, self.config.classes)

    def inference_network(self) -> samestep.InferenceNetwork:
        return self.network(*self.kind.exported(self.head))


def _fewest_windows(config: Any) -> int:
    return max(config.batch_size, _FEWEST_WINDOWS)


class _LazyLogits(dict[str, Any]):
    """Rows with an "embedding", whose "logits" are computed only if a program asks for them."""

    def __init__(self, rows: Mapping[str, Any], head: nn.Module) -> None:
        super().__init__(rows)
        self._head = head

    def __missing__(self, key: str) -> Tensor:
        if key != "logits":
            raise KeyError(key)
        return self._head(self["embedding"]).float()
