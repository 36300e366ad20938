"""The few numbers of a run that each checkpoint holds beside the tensors."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import pydantic

from samestep.errors import InputError
from samestep.run.folder import BadSample
from samestep.settings import ScheduleSettings

_THRESHOLD = 1e-4  # A plateau's score must improve by this share of itself.


@dataclass(frozen=True)
class Criterion:
    """What makes weights the best."""

    text: str
    """`evaluate.best`, where the data allows that."""
    samples: str
    """Tells the samples of a validation from others."""
    takes_training_loss: bool
    """The user has asked for the loss, so the training's stands in where a validation has none."""

    @property
    def score(self) -> str:
        return self.text.partition(":")[2]

    @property
    def stand_in(self) -> str:
        """Says which weights are the best where no validation gives a loss."""
        if self.takes_training_loss and self.score == "loss":
            return (
                f"`load` will give the weights chosen by the training loss ({self.text}). "
                "evaluate.best=last takes the last ones."
            )
        return "`load` will give the last weights."


class Best(pydantic.BaseModel):
    """The validation that has scored best so far."""

    step: int
    criterion: str
    value: float
    scores: dict[str, float]
    """Without the criterion's score if `value` is a training loss."""
    samples: str | None = None
    """On which samples. samestep 0.1 did not record it."""


class Plateau(pydantic.BaseModel):
    """What `schedule.name=plateau` has found so far."""

    milestones: list[int] = []
    """The steps after which the learning rate fell."""
    measured: int = 0
    """The last step whose score was taken in."""
    metric: str | None = None
    best: float | None = None
    stale: int = 0

    def judge(self, step: int, scores: Mapping[str, float], settings: ScheduleSettings) -> bool:
        """Take in a step's scores as `ReduceLROnPlateau` would. True if the rate falls."""
        direction, _, name = settings.metric.partition(":")
        value = scores.get(name, math.nan) * (1 if direction == "max" else -1)
        best = self.best if self.metric == settings.metric else None  # A branch may have another.
        self.measured, self.stale = step, self.stale + 1
        if math.isfinite(value) and (best is None or value > best + _THRESHOLD * abs(best)):
            self.metric, self.best, self.stale = settings.metric, value, 0
        if self.stale <= settings.patience:
            return False
        self.milestones.append(step)
        self.stale = 0
        return True


class Progress(pydantic.BaseModel):
    """The step number and the counters beside it. Only the trainer advances them."""

    step: int = 0
    """The last step taken."""
    steps: int = 0
    validated: int = 0
    """The last step whose validation is complete."""
    best: Best | None = None
    stale_validations: int = 0
    skipped_steps: int = 0
    skipped_in_a_row: int = 0
    bad_samples: list[BadSample] = []
    loss_sum: float = 0.0
    loss_count: int = 0
    """Of the steps since the last validation."""
    unlogged: tuple[float, int] = (0.0, 0)
    """The same sum and count, of the steps since the last training record."""
    plateau: Plateau = Plateau()

    def count_good_step(self, loss: float) -> None:
        self.skipped_in_a_row = 0
        self.loss_sum += loss
        self.loss_count += 1
        self.unlogged = self.unlogged[0] + loss, self.unlogged[1] + 1

    def take_mean_loss(self) -> float | None:
        """Of the good steps since the last call, if there were any."""
        (total, count), self.unlogged = self.unlogged, (0.0, 0)
        return total / count if count else None

    @property
    def is_validated(self) -> bool:
        return 0 < self.step == self.validated

    def reached(self, *intervals: int | None) -> bool:
        """Whether the step is a multiple of any of these."""
        return any(every and self.step % every == 0 for every in intervals)

    def adapt(self, steps: int, criterion: str) -> None:
        """Take in what a resume may change."""
        if self.best is not None and self.best.criterion != criterion:
            name = criterion.partition(":")[2]
            old, self.best, self.stale_validations = self.best, None, 0
            if name in old.scores and old.criterion != "last":  # Its checkpoint is still there.
                self.best = old.model_copy(
                    update={"criterion": criterion, "value": old.scores[name]}
                )
        if steps != self.steps:
            self.steps, self.stale_validations = steps, 0

    @property
    def best_step(self) -> int:
        """Whose weights are the best. With `evaluate.best=last`, or nothing to go by, the last."""
        return self.step if self.best is None or self.best.criterion == "last" else self.best.step

    def judge(self, scores: Mapping[str, float], criterion: Criterion) -> bool:
        """Take in this step's validation, and tell whether its weights must be kept."""
        text, name, best = criterion.text, criterion.score, self.best
        if text == "last" or name in scores:
            value = scores.get(name, 0.0)
        elif name != "loss":
            raise InputError(
                f"evaluate.best={text}, but the scores are {', '.join(scores) or 'none'}. "
                "Name one of those, or set evaluate.best=last."
            )
        elif self.best_is_by(name):
            value = math.nan  # A training loss cannot be compared with it.
        elif criterion.takes_training_loss:
            value = self.loss_sum / self.loss_count if self.loss_count else math.nan
        else:
            text, value = "last", 0.0
        self.validated, self.loss_sum, self.loss_count = self.step, 0.0, 0
        sign = -1 if text.startswith("min") else 1
        is_first = text == "last" or (name in scores and not self.best_is_by(name))
        better = best is None or is_first or sign * value > sign * best.value
        if not (better and math.isfinite(value)):
            self.stale_validations += 1
            return False
        defined = {key: score for key, score in scores.items() if math.isfinite(score)}
        self.best = Best(
            step=self.step, criterion=text, value=value, scores=defined, samples=criterion.samples
        )
        self.stale_validations = 0
        return text != "last"

    def best_is_by(self, score: str) -> bool:
        """Whether the best weights so far were chosen by this score of a validation."""
        return self.best is not None and self.best.criterion != "last" and score in self.best.scores
