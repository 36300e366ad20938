"""What the audio and video recipes share, in pre-training and in classification."""

import logging
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

from torch import Tensor, nn
from torch.utils.data import default_collate

import samestep
from samestep.data import Collection
from samestep.recipes.common.corrections import check_continuation, mark
from samestep.recipes.common.datasets import Encode, TrainingFiles
from samestep.recipes.common.labels.kind import Kind
from samestep.recipes.common.labels.one_label import OneLabel
from samestep.recipes.common.settings import fit_batch
from samestep.recipes.common.splits.account import noting
from samestep.recipes.common.splits.division import Division, content_digests
from samestep.recipes.common.splits.record import is_other_data, trained_run
from samestep.recipes.common.splits.unsaved import files_as_started
from samestep.recipes.common.weights.transfer import load_part

log = logging.getLogger(__name__)


class EncoderTask(samestep.Task):
    """A task that embeds each file with an encoder, which it can take from `init_from`.

    A recipe gives the methods that are not implemented here. `Classifier` and `Pretraining` add
    what is done with the embeddings.
    """

    noun: ClassVar[str]
    """What messages call one file."""
    encoder_name: ClassVar[str]
    """The attribute that holds the encoder, and so the prefix of its keys in a checkpoint."""
    keep_unlabelled = True
    classes: Sequence[str] | None = None
    encode: Encode | None = None
    validation_loss = False

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self.kind: Kind = OneLabel(config)

    @classmethod
    def list_files(cls, config: Any) -> Collection:
        """The files of `config.data`, with the labels and splits that it gives."""
        raise NotImplementedError

    @classmethod
    def divide(cls, files: Collection, config: Any) -> Collection:
        """`files` with a validation split held out, where they need one."""
        raise NotImplementedError

    @staticmethod
    def seconds(path: Path) -> float:
        """How long a file lasts, or NaN."""
        raise NotImplementedError

    def open_files(self, files: Collection) -> Any:
        """The readable ones among `files`, as a dataset to evaluate on.

        It also has `random_part`, to train on, and `corrections`.
        """
        raise NotImplementedError

    def embed(self, batch: Any, encoder: Any = None) -> Tensor:
        """(files, width): the mean embedding of each file's windows, by `encoder` or the task's."""
        raise NotImplementedError

    def network(self, head: nn.Module, output: str, meaning: str = "") -> samestep.InferenceNetwork:
        """The network to export: from the inputs through the encoder and `head`."""
        raise NotImplementedError

    def dataset(self, split: str) -> Any:
        files = self.open_split(split)
        if not files or split != "train":
            return files
        training = TrainingFiles(files)
        mark(training, files.corrections)
        check_continuation(self, training, files.corrections)
        return training

    def open_split(self, split: str) -> Any:
        """`open_files` of a split, or None where there is none."""
        return self._training if split == "train" else self._open(split)

    @classmethod
    def require_training(cls, training: Any, config: Any) -> Any:
        if training is None:
            raise samestep.InputError(
                f"{config.data} has no training {cls.noun}s. Add a train/ folder, or rows whose "
                "split is train."
            )
        return training

    @classmethod
    def fit_batch(cls, config: Any, count: int, **limits: int) -> Any:
        """`config` with a batch that `count` training files can fill."""
        return fit_batch(config, count, cls.noun, **limits)

    @cached_property
    def _training(self) -> Any:
        """Opened once, since statistics and galleries need it too."""
        return self._open("train")

    def _open(self, split: str) -> Any:
        files, splits = self._divided
        chosen = [index for index, own in enumerate(splits) if own in (split, None)]
        with noting(self._notes):
            return self.open_files(files.take(chosen)) if chosen else None

    @cached_property
    def _notes(self) -> list[str]:
        return []

    @cached_property
    def _divided(self) -> tuple[Collection, Sequence[str | None]]:
        with noting(self._notes):
            files = files_as_started(self)
        splits: Sequence[str | None] = [None] * len(files)
        # Other data without splits needs none held out.
        if files.splits or not is_other_data(self, files.fingerprint):
            given, files = files, self.divide(files, self.config)
            is_fold = getattr(self.config, "fold", None) is not None
            if not (self.step or is_fold) and files.split("val") and not given.split("val"):
                by = "the first fold" if len(set(given.folds or ()) - {""}) > 1 else "a share"
                with noting(self._notes):
                    log.info(f"The data has no val split, so {by} of it is held out.")
            splits = list(files.splits or ["train"] * len(files))
        if run := trained_run(self):
            training = (files.split("train") or files).fingerprint
            kept = _division(files, splits).kept(run, training, f"{self.noun}s")
            splits = self.choose_splits(kept, splits)
        return files, splits

    def choose_splits(self, kept: Sequence[Any], anew: Sequence[Any]) -> Sequence[Any]:
        """For a trained task: the run's own splits, or those of dividing the data anew."""
        return kept

    def initialize(self) -> None:
        if self.config.run is not None:
            files, splits = self._divided
            with noting(self._notes):
                if why := self.kind.doubt(files):
                    log.warning(f"{why}. Until then, scores that use the labels mean little.")
            counted: Any = {"groups": files.groups, "classes_in": self.kind.classes_in}
            _division(files, splits).save(self.config.run, self._notes, f"{self.noun}s", **counted)

    @staticmethod
    def collate(samples: list[Any]) -> Any:
        """Whole files, which have a "path", differ in their number of windows: those stay lists."""
        columns = {key: [sample[key] for sample in samples] for key in samples[0]}
        ragged = ("windows", "frames") if "path" in columns else ()
        return {k: v if k in ragged else default_collate(v) for k, v in columns.items()}

    def load_weights(self, state: dict[str, Tensor]) -> None:
        load_part(self.get_submodule(self.encoder_name), state, f"{self.encoder_name}.")


def _division(files: Collection, splits: Sequence[str | None]) -> Division:
    groups = files.groups or [""] * len(files)
    subjects = [group or name for group, name in zip(groups, files.files.names, strict=True)]
    return Division(files.files, subjects, files.labels, splits, content_digests(files.files))
