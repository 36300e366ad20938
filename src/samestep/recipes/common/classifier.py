"""What a classifier does with its logits, whatever it classifies."""

import json
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor
from torch.nn import functional as F
from torch.utils.data import Subset

import samestep
from samestep.data import Collection
from samestep.recipes.common import outputs, pictures, scores

log = logging.getLogger(__name__)


class Classifier(samestep.Task):
    """The loss, scores and files of a task whose settings have `classes`.

    A subclass gives `forward` for a training batch and `logits` for an evaluation's.
    """

    def logits(self, batch: Any) -> Tensor:
        """(samples, classes), each from a whole file."""
        raise NotImplementedError

    def loss(self, output: Tensor, batch: Any) -> dict[str, Tensor]:
        return {
            "loss": F.cross_entropy(output, batch["target"]),
            "accuracy": (output.argmax(1) == batch["target"]).float().mean(),
        }

    def predict(self, batch: Any) -> dict[str, Any]:
        rows = {key: batch[key] for key in ("path", "label", "target") if key in batch}
        return rows | {"logits": self.logits(batch).float()}

    def score(self, rows: Mapping[str, Any]) -> dict[str, float]:
        predicted, targets = rows["logits"].argmax(1), rows["target"]
        return {
            "loss": F.cross_entropy(rows["logits"], targets).item(),
            "accuracy": scores.accuracy(predicted, targets),
            "macro_f1": scores.macro_f1(predicted, targets),
        }

    def prediction_name(self, split: str) -> str:
        return f"{split}.csv"

    def write_predictions(self, rows: Mapping[str, Any], samples: Subset, out: Path) -> None:
        truth = {"true_label": rows["label"]} if "label" in rows else {}
        probabilities = rows["logits"].softmax(1)
        outputs.write_labels(out, rows["path"], probabilities, self.config.classes, truth)

    def write_pictures(self, rows: Mapping[str, Any], samples: Subset, folder: Path) -> None:
        classes = self.config.classes
        counts = scores.confusion_matrix(rows["logits"].argmax(1), rows["target"], len(classes))
        pictures.draw_confusion_matrix(folder / "confusion.png", counts, classes)

    def describe_logits(self) -> str:
        """A sentence for an exported network's metadata."""
        names = json.dumps(self.config.classes, ensure_ascii=False)
        return f" Their softmax is over the classes {names}."


def with_classes(config: Any, collection: Collection, noun: str) -> Any:
    """`config` with the `classes` and the fingerprint, `trained_on`, of a new run's data."""
    require_classes(config, collection, noun, least=2)
    if config.frozen and config.init_from is None:
        log.warning("frozen=true without init_from keeps the encoder's random weights.")
    return config.replace(classes=collection.classes, trained_on=collection.fingerprint)


def require_classes(config: Any, collection: Collection, noun: str, least: int = 1) -> None:
    if len(collection.classes) < least:
        raise samestep.InputError(
            f"A classifier needs {noun}s of two or more classes, which {config.data} does not "
            "have. Give a folder with one subfolder for each class, or a table with path and label "
            "columns."
        )
