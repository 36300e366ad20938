"""What a task needs from each kind of label."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from torch import Tensor, nn

from samestep.data import Collection
from samestep.recipes.common.results import intervals
from samestep.recipes.common.results.answers import Answers, Rows
from samestep.recipes.common.results.mistakes import Mistake

Logits = Iterator[Tensor]
"""Those of an evaluation's rows, in consecutive parts."""

Columns = Mapping[str, Sequence[Any]]

NONE = "(none)"


class Kind(ABC):
    """One kind of label: how it is read, learnt, scored and written."""

    best: ClassVar[str]
    """The usual `evaluate.best`."""
    top: Sequence[int] = ()
    """For each k, `topK_accuracy` is scored too, where a file has one class."""

    def __init__(self, config: Any) -> None:
        self.config = config

    @property
    def classes(self) -> Sequence[str]:
        return self.config.classes

    @property
    def outputs(self) -> int:
        return len(self.classes)

    # The data

    def read(self, files: Collection) -> Collection:
        """`files`, each with its label in the form that the other methods expect."""
        return files

    @abstractmethod
    def describe(self, files: Collection, training: Collection, noun: str) -> dict[str, Any]:
        """The settings that come from the labels. noun: what messages call one file."""

    def doubt(self, files: Collection) -> str | None:
        """The cause and the fix, if the labels seem to be of another kind."""
        return None

    @abstractmethod
    def stratum(self, label: str) -> str:
        """What a split keeps in proportion."""

    @abstractmethod
    def classes_in(self, label: str) -> list[str]:
        """What the account of the data counts."""

    @abstractmethod
    def encode(self, files: Collection) -> np.ndarray:
        """Each file's target."""

    # The network

    @abstractmethod
    def loss(self, logits: Tensor, target: Tensor) -> dict[str, Tensor]: ...

    @abstractmethod
    def decode(self, logits: Tensor) -> Tensor:
        """Probabilities (batch, classes), or the quantity (batch,) in the label's own unit."""

    @abstractmethod
    def exported(self, head: nn.Module) -> tuple[nn.Module, str, str]:
        """The end of the exported network, its output's name, and how to read that."""

    # The results

    @abstractmethod
    def answers(self, rows: Rows, logits: Logits) -> Answers: ...

    @abstractmethod
    def score(self, answers: Answers) -> dict[str, float]: ...

    @abstractmethod
    def draw(self, answers: Answers, folder: Path) -> None: ...

    @abstractmethod
    def mistakes(self, answers: Answers) -> list[Mistake]: ...

    @abstractmethod
    def write(self, out: Path, paths: Sequence[str], logits: Logits, more: Columns) -> None: ...


class Decoded(nn.Module):
    """An exported network that gives probabilities, or a value in the label's unit."""

    def __init__(self, net: nn.Module, kind: Kind) -> None:
        super().__init__()
        self.net, self.kind = net, kind

    def forward(self, inputs: Tensor) -> Tensor:
        return self.kind.decode(self.net(inputs))


def truth_of(rows: Rows) -> Answers:
    """The answers that do not depend on the network."""
    targets = rows["target"].numpy()
    groups = np.array(rows.get("group", [""] * len(targets)))
    return {"row": np.arange(len(targets)), "truth": targets, "group": groups}


def groups_of(answers: Answers) -> np.ndarray:
    return intervals.number_groups(answers["group"])
