"""The few numbers of a run that each checkpoint holds beside the tensors."""

import math
from collections.abc import Mapping

import pydantic

from samestep.errors import InputError
from samestep.run.folder import BadSample


class Best(pydantic.BaseModel):
    """The validation that has scored best so far."""

    step: int
    criterion: str
    value: float
    scores: dict[str, float]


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

    def count_good_step(self, loss: float) -> None:
        self.skipped_in_a_row = 0
        self.loss_sum += loss
        self.loss_count += 1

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

    def judge(self, scores: Mapping[str, float], criterion: str) -> bool:
        """Take in this step's validation, and tell whether its weights must be kept."""
        direction, _, name = criterion.partition(":")
        if criterion == "last" or name in scores:
            value = scores.get(name, 0.0)
        elif name == "loss":
            value = self.loss_sum / self.loss_count if self.loss_count else math.nan
        else:
            raise InputError(
                f"evaluate.best={criterion}, but the scores are {', '.join(scores) or 'none'}. "
                "Name one of those, or set evaluate.best=last."
            )
        self.validated, self.loss_sum, self.loss_count = self.step, 0.0, 0
        sign = -1 if direction == "min" else 1
        better = self.best is None or criterion == "last" or sign * value > sign * self.best.value
        if not (better and math.isfinite(value)):
            self.stale_validations += 1
            return False
        defined = {key: score for key, score in scores.items() if math.isfinite(score)}
        self.best = Best(step=self.step, criterion=criterion, value=value, scores=defined)
        self.stale_validations = 0
        return criterion != "last"
