"""The part of `audio.classify` and `video.classify` that is the same for both."""

import json
import logging
from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.data import Subset

import samestep
from samestep.data import Collection
from samestep.recipes.common import metrics, outputs, pictures
from samestep.recipes.common.encoder import EncoderTask
from samestep.recipes.common.labels import why_not_classes, why_not_whole
from samestep.recipes.common.names import Names
from samestep.recipes.common.transfer import differences, load_part

log = logging.getLogger(__name__)

MANY_CLASSES = 2048
"""With more, an evaluation keeps embeddings. It has files of every class, so their logits would
grow with the square of the classes."""
_ROWS_AT_ONCE = 256


class ClassifierConfig(samestep.Group):
    frozen: bool = False
    """Train the linear layer alone. The encoder stays as it is, BatchNorm statistics too."""
    check_labels: bool = True
    """Refuse labels that look like quantities, lists or captions, or that mark part of a file."""
    classes: Names = ()
    """Set from the data. For import: their names in order, or a file or folder of them."""
    trained_on: str | None = None
    """Set from the data: a fingerprint of the files that the run was started with."""
    keep_head: bool | None = None
    """Take the linear layer of init_from too. null does so from a run with the same classes."""


class Classifier(EncoderTask):
    """A linear `head` on an encoder, which is fine-tuned or frozen.

    A subclass names this class before its recipe's base, which builds the encoder. It gives `head`,
    and `forward` for a training batch.
    """

    keep_unlabelled = False
    head: nn.Module

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self.classes = config.classes
        if config.frozen:
            self.get_submodule(self.encoder_name).requires_grad_(False)

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        self.get_submodule(self.encoder_name).train(mode and not self.config.frozen)
        return self

    @classmethod
    def list_files(cls, config: Any, min_classes: int = 1) -> Collection:
        files = super().list_files(config)
        if len(files.classes) < min_classes:
            raise samestep.InputError(
                f"A classifier needs {cls.noun}s of two or more classes, which {config.data} does "
                "not have. Give a folder with one subfolder for each class, or a table with path "
                "and label columns. label=NAME names another column."
            )
        return files

    @classmethod
    def read_classes(cls, config: Any) -> tuple[Any, Collection]:
        """For `resolve`: `config` with `classes` and `trained_on`, and the divided files."""
        files = cls.list_files(config, min_classes=2)
        if config.check_labels and (
            why := why_not_classes(files) or why_not_whole(files, cls.seconds)
        ):
            raise samestep.InputError(
                f"{config.data}: {why}, or give check_labels=false to train on them as they are."
            )
        if config.frozen and config.init_from is None:
            log.warning("frozen=true without init_from keeps the encoder's random weights.")
        config = config.replace(classes=files.classes, trained_on=files.fingerprint)
        return config, cls.divide(files, config)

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
        elif "head.weight" in head:
            log.info(
                "The head of init_from is not taken, so the classifier starts anew. "
                "keep_head=true takes it, if its classes are these in this order."
            )

    @staticmethod
    def choose_head(config: Any, source: Any) -> Any:
        """For `resolve`, once the classes are known."""
        if config.keep_head is not None or source is None:
            return config
        old = [name.casefold() for name in getattr(source, "classes", ())]
        return config.replace(keep_head=old == [name.casefold() for name in config.classes])

    def loss(self, output: Tensor, batch: Any) -> dict[str, Tensor]:
        return {
            "loss": F.cross_entropy(output, batch["target"]),
            "accuracy": (output.argmax(1) == batch["target"]).float().mean(),
        }

    def predict(self, batch: Any) -> dict[str, Any]:
        rows = {key: batch[key] for key in ("path", "label", "target") if key in batch}
        # The head is linear, so the logits of the mean embedding are the windows' mean logits.
        embeddings = self.embed(batch)
        if "target" in batch and len(self.config.classes) > MANY_CLASSES:
            return _LazyLogits(rows | {"embedding": embeddings}, self.head)
        return rows | {"logits": self.head(embeddings).float()}

    def _logits(self, rows: Mapping[str, Any]) -> Iterator[Tensor]:
        """Those of all `rows`, in one part unless there are many classes."""
        if "logits" in rows:
            yield rows["logits"]
            return
        for part in rows["embedding"].split(_ROWS_AT_ONCE):
            yield self.head(part.to(self.step.device)).detach().float().cpu()

    def score(self, rows: Mapping[str, Any]) -> dict[str, float]:
        targets, means, done = rows["target"], defaultdict[str, float](float), 0
        predicted = torch.empty_like(targets)
        for logits in self._logits(rows):
            part = slice(done, done := done + len(logits))
            own, predicted[part] = targets[part], logits.argmax(1)
            for name, mean in self.mean_scores(logits, own).items():
                means[name] += mean * (len(own) / len(targets))
        return {
            "loss": means.pop("loss"),
            "accuracy": metrics.accuracy(predicted, targets),
            "macro_f1": metrics.macro_f1(predicted, targets),
            **means,
        }

    def mean_scores(self, logits: Tensor, targets: Tensor) -> dict[str, float]:
        """The scores that are means over files and need their logits."""
        return {"loss": F.cross_entropy(logits, targets).item()}

    def prediction_name(self, split: str) -> str:
        return f"{split}.csv"

    def write_predictions(self, rows: Mapping[str, Any], samples: Subset, out: Path) -> None:
        truth = {"true_label": rows["label"]} if "label" in rows else {}
        probabilities = (row for logits in self._logits(rows) for row in logits.softmax(1))
        outputs.write_labels(out, rows["path"], probabilities, self.config.classes, truth)

    def write_pictures(self, rows: Mapping[str, Any], samples: Subset, folder: Path) -> None:
        predicted = torch.cat([logits.argmax(1) for logits in self._logits(rows)])
        answers = predicted.numpy(), rows["target"].numpy()
        pictures.draw_confusion_matrix(folder / "confusion.png", *answers, self.config.classes)

    def inference_network(self) -> samestep.InferenceNetwork:
        names = json.dumps(self.config.classes, ensure_ascii=False)
        return self.network(self.head, "logits", f" Their softmax is over the classes {names}.")


class _LazyLogits(dict[str, Any]):
    """Rows with an "embedding", whose "logits" are computed only if a program asks for them."""

    def __init__(self, rows: Mapping[str, Any], head: nn.Module) -> None:
        super().__init__(rows)
        self._head = head

    def __missing__(self, key: str) -> Tensor:
        if key != "logits":
            raise KeyError(key)
        return self._head(self["embedding"]).float()
