"""Runs a task over a dataset so that each sample counts once, on any number of processes."""

import logging
import math
from collections.abc import Callable, Iterable, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

from torch.utils.data import Subset

from samestep._torch import as_if_alone
from samestep.cluster.world import World
from samestep.data.sampling.views import unaugmented
from samestep.derivation import Stream, derive
from samestep.engine.batches import to_device
from samestep.engine.evaluation.rows import checked_rows, join_rows
from samestep.engine.joining import BatchJoiner
from samestep.engine.memory import is_out_of_memory, too_large_a_pass
from samestep.engine.runtime import Runtime
from samestep.engine.step.losses import NoGradUnlessNeeded, read_loss, weighted_means
from samestep.errors import InputError
from samestep.loading.loader import Loader, collate_of
from samestep.loading.reading import EvaluationReader, LocalBatch, Unreadable
from samestep.loading.references import Condition
from samestep.nested import copied
from samestep.optim.groups import Phase, phases_of, takes_phases
from samestep.processes import WaitEnded
from samestep.randomness import seed_all
from samestep.task import Task, overrides

log = logging.getLogger(__name__)

_Losses = list[tuple[float, dict[str, float]]]
"""The weight and the metrics of each call of `loss`."""


@dataclass
class Evaluation:
    """The result of a pass over a dataset. Only rank 0 has the rows and the samples."""

    scores: dict[str, float]
    rows: dict[str, Any]
    samples: Subset
    unreadable: list[Unreadable]
    mean_losses: dict[str, float] = field(default_factory=dict)
    """The means of what `loss` returns, with which the scores begin."""


class _Part(NamedTuple):
    """What one batch adds to an evaluation."""

    number: int
    indices: list[int]
    unreadable: list[Unreadable]
    rows: list[dict[str, Any]]
    losses: _Losses
    loss_error: str | None


class Evaluator:
    """A task's pass over one dataset. The task must be in eval mode.

    With `scored` false, it only predicts. When memory runs out, `make_room` may free some and
    return True; otherwise the microbatch is halved. The data workers stay until `close`.
    The batches' numbers pass through `counted`, which may show progress.
    """

    def __init__(
        self,
        task: Task,
        dataset: Any,
        runtime: Runtime,
        world: World,
        scored: bool = True,
        make_room: Callable[[], bool] = lambda: False,
        batch_size: int | None = None,
        counted: Callable[[Sequence[int]], Iterable[int]] = iter,
    ) -> None:
        self._task, self._runtime, self._world, self._scored = task, runtime, world, scored
        self.dataset = unaugmented(dataset)
        self.batch_size = batch_size or task.config.evaluate.batch_size or task.config.batch_size
        self._microbatch = runtime.microbatch or self.batch_size
        self._predicts = overrides(task, "predict")
        self._phases = phases_of(task) if scored and takes_phases(task) else [Phase()]
        self._make_room, self._without_gradients = make_room, NoGradUnlessNeeded()
        self._counted, self._said = counted, set[str]()
        self._loader: Loader | None = None
        self._loaded: Any = None
        """What the loader's workers were started for."""
        self._workers_need = self.dataset, task.collate
        if len(self.dataset) == 0:
            raise InputError(
                "There are no samples to evaluate. Without any, dataset() returns None."
            )

    def run(
        self, most: int | None = None, interrupted: Callable[[], bool] = lambda: False
    ) -> Evaluation | None:
        """Evaluate all samples, or `most` evenly spaced ones. None if it was `interrupted`."""
        world, indices = self._world, self._indices(most)
        numbers = range(world.rank, math.ceil(len(indices) / self.batch_size), world.size)
        with world.independent():
            parts = self._own_parts(indices, numbers, interrupted)
        if world.vote(cut_short=len(parts) < len(numbers)).cut_short:
            return None
        result = self._joined(part for own in world.gather(parts) for part in own)
        if self._scored:
            result.scores = world.task_on_main(partial(self._announced_score, result))
        return result

    def predict_alone(self, most: int | None) -> Evaluation:
        """All of `run` but the scores, without the other ranks."""
        indices = self._indices(most)
        numbers = range(math.ceil(len(indices) / self.batch_size))
        return self._joined(self._own_parts(indices, numbers, lambda: False))

    def score(self, result: Evaluation) -> dict[str, float]:
        if not result.samples:
            raise InputError(
                f"No sample could be read for evaluation. First, {result.unreadable[0]}"
            )
        seed_all(derive(self._task.config.seed, Stream.SCORE), self._runtime.device)
        with as_if_alone():
            scores = self._task.score(result.rows) if overrides(self._task, "score") else {}
        try:
            named = {**result.mean_losses, **scores}
            return {name: math.nan if v is None else float(v) for name, v in named.items()}
        except (TypeError, ValueError, RuntimeError) as error:
            raise InputError(f"score() must return a dict of single numbers: {error}") from error

    def close(self) -> None:
        if self._loader is not None:
            self._loader.close()
        self._loader = None

    def _announced_score(self, result: Evaluation) -> dict[str, float]:
        for sample in result.unreadable if result.samples else ():
            self._warn_once(f"The evaluation leaves out {sample}")
        return self.score(result)

    def _warn_once(self, message: str) -> None:
        if message not in self._said:
            self._said.add(message)
            log.warning(message)

    def _indices(self, most: int | None) -> Sequence[int]:
        count = len(self.dataset)
        return (
            range(count)
            if most is None or most >= count
            else [i * count // most for i in range(most)]
        )

    def _joined(self, unordered: Iterable[_Part]) -> Evaluation:
        parts = sorted(unordered, key=lambda part: part.number)
        error = next((part.loss_error for part in parts if part.loss_error), None)
        if error is not None:
            self._warn_once(
                f"No loss is reported for this data, since computing it raised {error}. "
                "validation_loss = False in the task skips it."
            )
        return Evaluation(
            scores={},
            rows=join_rows([rows for part in parts for rows in part.rows]),
            samples=Subset(self.dataset, [index for part in parts for index in part.indices]),
            unreadable=[sample for part in parts for sample in part.unreadable],
            mean_losses={} if error else weighted_means(x for part in parts for x in part.losses),
        )

    def _own_parts(
        self, indices: Sequence[int], numbers: Sequence[int], interrupted: Callable[[], bool]
    ) -> list[_Part]:
        parts: list[_Part] = []
        with_loss = self._scored and self._task.validation_loss
        while True:
            left = numbers[len(parts) :]
            batches = self._loader_of(indices).batches(left)
            try:
                with closing(batches), suppress(WaitEnded):
                    for local, number in zip(batches, self._counted(left), strict=True):
                        if interrupted():
                            break
                        parts.append(self._evaluate(number, local, with_loss))
                        with_loss = with_loss and not parts[-1].loss_error
                return parts
            except Exception as error:
                if not is_out_of_memory(error):
                    raise
                if self._make_room():
                    continue
                if self._microbatch == 1:
                    raise
                if self._runtime.passes:
                    raise too_large_a_pass(self._microbatch) from error
            self._microbatch = -(-self._microbatch // 2)
            log.warning(f"Out of memory; evaluating {self._microbatch} samples at a time.")

    def _loader_of(self, indices: Sequence[int]) -> Loader:
        """The last one, unless its workers would read from a stale copy of something."""
        task, runtime = self._task, self._runtime
        wanted = len(indices), self._microbatch, runtime.workers and Condition(self._workers_need)
        if self._loader is None or wanted != self._loaded:
            self.close()
            sizes = self.batch_size, self._microbatch
            seed, pin = task.config.seed, runtime.device.type == "cuda"
            reader = EvaluationReader(self.dataset, collate_of(task), indices, *sizes, seed)
            self._loader, self._loaded = Loader(reader, runtime.workers, pin), wanted
        return self._loader

    def _evaluate(self, number: int, local: LocalBatch, with_loss: bool) -> _Part:
        """The task works on copies: it may change a batch, or keep a part of it.

        What comes from a data worker holds its shared memory for as long as it lives.
        """
        self._world.tick()
        key, device = derive(self._task.config.seed, Stream.PREDICT, number), self._runtime.device
        batches = to_device(local.microbatches, device)

        def evaluate() -> _Part:
            seed_all(key, device)
            losses, error = _Losses(), None
            if with_loss and batches:
                losses, error = self._losses_or_error(copied(batches), local.sizes)
            predicted = zip(copied(batches), local.sizes, strict=True) if self._predicts else ()
            rows = [checked_rows(self._task.predict(batch), size) for batch, size in predicted]
            return _Part(number, local.indices, local.unreadable, rows, losses, error)

        with self._runtime.autocast(), as_if_alone():
            return self._without_gradients(evaluate)

    def _losses_or_error(self, batches: list[Any], sizes: list[int]) -> tuple[_Losses, str | None]:
        """Unlabelled data has no loss, nor has a model that returns one only in training mode."""
        try:
            *earlier, last = self._phases
            losses = [x for phase in earlier for x in self._losses(copied(batches), sizes, phase)]
            return losses + self._losses(batches, sizes, last), None
        except (NameError, ImportError):
            raise
        except Exception as error:
            if (
                not self._predicts
                or is_out_of_memory(error)
                or self._without_gradients.is_to_blame(error)
            ):
                raise
            return [], f"{type(error).__name__}: {error}"

    def _losses(self, batches: list[Any], sizes: list[int], phase: Phase) -> _Losses:
        task, named, prefix = self._task, phase.arguments, f"{phase.name}/" if phase.name else ""
        if task.whole_batch_loss:
            joiner = BatchJoiner(World(), sizes, [[(0, sum(sizes))]])
            output = joiner.outputs([task(batch, *named) for batch in batches], strict=True)
            returned, sizes = iter([task.loss(output, joiner.batch(batches), *named)]), [sum(sizes)]
        else:
            returned = (task.loss(task(batch, *named), batch, *named) for batch in batches)
        return [
            (
                float(size if loss.weight is None else loss.weight),
                {prefix + name: float(value) for name, value in loss.metrics.items()},
            )
            for size, loss in zip(sizes, map(read_loss, returned), strict=True)
        ]
