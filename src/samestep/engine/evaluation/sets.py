"""Several named datasets as one evaluation."""

import math
from collections.abc import Callable
from typing import Any

from samestep.cluster.world import World
from samestep.engine.evaluation.evaluator import Evaluation, Evaluator
from samestep.engine.runtime import Runtime
from samestep.errors import InputError
from samestep.loading.reading import Unreadable
from samestep.loading.splits import Sets
from samestep.run.scores import SavedScores
from samestep.task import Task


class Evaluations(dict[str, Evaluation]):
    """The result for each set, by its name."""

    @property
    def scores(self) -> dict[str, float]:
        """As `SET/SCORE`. The first set's also stand under their plain names."""
        scores = next((dict(first.scores) for first in self.values()), {})
        for name, result in self.items():
            scores |= {f"{name}/{key}": value for key, value in result.scores.items() if name}
        return scores

    @property
    def defined_scores(self) -> dict[str, float]:
        return {name: value for name, value in self.scores.items() if math.isfinite(value)}

    @property
    def unreadable(self) -> list[Unreadable]:
        return [sample for result in self.values() for sample in result.unreadable]

    def to_save(self, split: str, step: int) -> SavedScores:
        counts = {name: _scored_on(result) for name, result in self.items()}
        return SavedScores(
            split=split,
            step=step,
            samples=sum(len(result.samples) for result in self.values()),
            scored_on=", ".join(f"{name} {count}".strip() for name, count in counts.items()),
            scores=self.defined_scores,
        )

    def by_folder(self) -> dict[str, Evaluation]:
        """The first set's files have their usual place, and the others' a subfolder there."""
        return {name if at else "": result for at, (name, result) in enumerate(self.items())}


def _scored_on(result: Evaluation) -> str:
    told = None if result.unreadable else getattr(result.samples.dataset, "scored_on", None)
    return told if isinstance(told, str) else f"{len(result.samples):,} samples"


class Evaluators(dict[str, Evaluator]):
    """An evaluator for each set, by its name. Empty where there is no data."""

    @classmethod
    def of(
        cls, task: Task, sets: Sets, runtime: Runtime, world: World, **options: Any
    ) -> "Evaluators":
        for name, dataset in sets.items():
            if name and len(dataset) == 0:
                raise InputError(f"The set {name!r} has no samples. Fill it, or leave it out.")
        return cls({name: Evaluator(task, sets[name], runtime, world, **options) for name in sets})

    @property
    def batch_size(self) -> int:
        return next(iter(self.values())).batch_size

    def are_within(self, most: int | None) -> bool:
        """Whether `run(most)` takes all samples."""
        return most is None or all(len(each.dataset) <= most for each in self.values())

    def run(
        self, most: int | None = None, interrupted: Callable[[], bool] = lambda: False
    ) -> Evaluations | None:
        """Evaluate all samples, or `most` of each set. None if it was `interrupted`."""
        results = Evaluations()
        for name, evaluator in self.items():
            result = evaluator.run(most, interrupted)
            if results:  # Only the first set keeps its workers, or many would wait in memory.
                evaluator.close()
            if result is None:
                return None
            results[name] = result
        return results

    def close(self) -> None:
        for evaluator in self.values():
            evaluator.close()
