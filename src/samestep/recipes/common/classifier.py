"""The part of `audio.classify` and `video.classify` that is the same for both."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from copy import copy
from pathlib import Path
from typing import Any, Self

import numpy as np
from torch import Tensor, nn
from torch.utils.data import Subset

import samestep
from samestep.data import Collection, Strings
from samestep.recipes.common.encoder import EncoderTask
from samestep.recipes.common.labels.one_label import OneLabel, lacks_classes
from samestep.recipes.common.labels.settings import ClassifierConfig, kind_of
from samestep.recipes.common.results import outputs
from samestep.recipes.common.results.answers import Answers, Rows
from samestep.recipes.common.results.mistakes import write_mistakes
from samestep.recipes.common.results.pooling import save_answers
from samestep.recipes.common.splits.folds import fold_splits, given_splits, with_named_folds
from samestep.recipes.common.weights.transfer import differences, load_part

log = logging.getLogger(__name__)

MANY_CLASSES = 2048
"""With more, an evaluation keeps embeddings. It has files of every class, so their logits would
grow with the square of the classes."""
_ROWS_AT_ONCE = 256


class Classifier(EncoderTask):
    """A `head` on an encoder, which is fine-tuned or frozen. Its `kind` says what it answers.

    A subclass names this class before its recipe's base, which builds the encoder. It gives `head`,
    and `forward` for a training batch.
    """

    keep_unlabelled = False
    head: nn.Module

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

    # Starting a run

    @classmethod
    def list_files(cls, config: Any) -> Collection:
        files = kind_of(config).read(super().list_files(config))
        if not files or files.labels is None:
            raise lacks_classes(config, cls.noun)
        return with_named_folds(files, config)

    @classmethod
    def read_classes(cls, config: Any) -> tuple[Any, Collection]:
        """For `resolve`: `config` with what the labels say, and the divided files."""
        files = cls.list_files(config)
        kind, config = kind_of(config), config.replace(trained_on=files.fingerprint)
        divided = cls.divide(files, config)
        training = cls.require_training(divided.split("train"), config)
        config = config.replace(**kind.describe(files, training, cls.noun))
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
        strata.labels = Strings(map(kind_of(config).stratum, files.labels or [""] * len(files)))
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
    def files_to_fold(cls, config: Any) -> tuple[Collection, str]:
        return (files := cls.list_files(config)), files.fingerprint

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

    def loss(self, output: Tensor, batch: Any) -> dict[str, Tensor]:
        return self.kind.loss(output, batch["target"])

    # Evaluating and predicting

    def predict(self, batch: Any) -> dict[str, Any]:
        rows = {key: batch[key] for key in ("path", "label", "group", "target") if key in batch}
        # The head is linear, so the logits of the mean embedding are the windows' mean logits.
        embeddings = self.embed(batch)
        if "target" in batch and len(self.config.classes) > MANY_CLASSES:
            return _LazyLogits(rows | {"embedding": embeddings}, self.head)
        return rows | {"logits": self.head(embeddings).float()}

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
        more: dict[str, Sequence[Any]] = {}
        if "target" in rows:
            if self.config.fold is not None:
                save_answers(out, self.answers(rows))
            files = samples.dataset.collection.take(samples.indices)
            more = {"true_label": rows["label"], **outputs.table_columns(files)}
        self.kind.write(out, rows["path"], self._logits(rows), more)

    def write_pictures(self, rows: Rows, samples: Subset, folder: Path) -> None:
        self.draw_answers(answers := self.answers(rows), folder)
        write_mistakes(folder, self.kind.mistakes(answers), samples)

    def inference_network(self) -> samestep.InferenceNetwork:
        return self.network(*self.kind.exported(self.head))


class _LazyLogits(dict[str, Any]):
    """Rows with an "embedding", whose "logits" are computed only if a program asks for them."""

    def __init__(self, rows: Mapping[str, Any], head: nn.Module) -> None:
        super().__init__(rows)
        self._head = head

    def __missing__(self, key: str) -> Tensor:
        if key != "logits":
            raise KeyError(key)
        return self._head(self["embedding"]).float()
