"""Runs a task over a dataset so that each sample counts once, on any number of processes."""

import logging
import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Subset

from samestep._torch import tree_map_only
from samestep.cluster.world import World
from samestep.engine.batches import BatchJoiner, to_device
from samestep.engine.memory import is_out_of_memory
from samestep.engine.runtime import Runtime
from samestep.engine.step.losses import read_loss, weighted_means
from samestep.errors import InputError
from samestep.loading.loader import collate_of, load
from samestep.loading.reading import EvaluationReader, LocalBatch, Unreadable
from samestep.randomness import Stream, derive, seed_all
from samestep.task import Task, overrides

log = logging.getLogger(__name__)


@dataclass
class Evaluation:
    """The result of a pass over a dataset. Only rank 0 has the rows and the samples."""

    scores: dict[str, float]
    rows: dict[str, Any]
    samples: Subset
    unreadable: list[Unreadable]

    @property
    def defined_scores(self) -> dict[str, float]:
        return {name: value for name, value in self.scores.items() if math.isfinite(value)}


class _Part(NamedTuple):
    """What one batch adds to an evaluation."""

    number: int
    indices: list[int]
    unreadable: list[Unreadable]
    rows: list[dict[str, Any]]
    losses: list[tuple[float, dict[str, float]]]


class Evaluator:
    """A task's pass over one dataset. The task must be in eval mode.

    With `scored` false, it only predicts. When memory runs out, `make_room` may free some and
    return True; otherwise the microbatch is halved.
    """

    def __init__(
        self,
        task: Task,
        dataset: Any,
        runtime: Runtime,
        world: World,
        scored: bool = True,
        make_room: Callable[[], bool] = lambda: False,
    ) -> None:
        self._task, self._runtime, self._world, self._scored = task, runtime, world, scored
        self.dataset = dataset.for_evaluation() if hasattr(dataset, "for_evaluation") else dataset
        self._batch_size = task.config.evaluate.batch_size or task.config.batch_size
        self._microbatch = runtime.microbatch or self._batch_size
        self._predicts = overrides(task, "predict")
        self._computes_loss = scored and task.validation_loss
        self._make_room = make_room
        self._named: set[int] = set()
        if len(self.dataset) == 0:
            raise InputError(
                "There are no samples to evaluate. Without any, dataset() returns None."
            )

    def rehearse(self) -> None:
        """One small batch, so that a broken `predict` does not wait for the first validation."""
        self._own_parts(range(min(len(self.dataset), self._batch_size)), [0], lambda: False)

    def run(
        self, most: int | None = None, interrupted: Callable[[], bool] = lambda: False
    ) -> Evaluation | None:
        """Evaluate all samples, or `most` evenly spaced ones. None if it was `interrupted`."""
        indices: Sequence[int] = range(len(self.dataset))
        if most is not None and most < len(indices):
            indices = [i * len(indices) // most for i in range(most)]
        numbers = range(
            self._world.rank, math.ceil(len(indices) / self._batch_size), self._world.size
        )
        parts = self._own_parts(indices, numbers, interrupted)
        if self._world.vote(cut_short=len(parts) < len(numbers)).cut_short:
            return None
        parts = sorted(
            (p for own in self._world.gather(parts) for p in own), key=lambda p: p.number
        )
        result = Evaluation(
            scores={},
            rows=_join([rows for part in parts for rows in part.rows]),
            samples=Subset(self.dataset, [index for part in parts for index in part.indices]),
            unreadable=[sample for part in parts for sample in part.unreadable],
        )
        if self._scored:
            result.scores = self._world.from_main(lambda: self._score(result, parts))
        return result

    def _own_parts(
        self, indices: Sequence[int], numbers: Sequence[int], interrupted: Callable[[], bool]
    ) -> list[_Part]:
        task, runtime = self._task, self._runtime
        parts: list[_Part] = []
        while True:
            reader = EvaluationReader(
                self.dataset,
                collate_of(task),
                indices,
                self._batch_size,
                self._microbatch,
                task.config.seed,
            )
            left = numbers[len(parts) :]
            batches = load(reader, left, runtime.workers, pin=runtime.device.type == "cuda")
            try:
                with closing(batches):
                    for number, local in zip(left, batches, strict=True):
                        if interrupted():
                            break
                        parts.append(self._evaluate(number, local))
                return parts
            except Exception as error:
                if not is_out_of_memory(error):
                    raise
                if self._make_room():
                    continue
                if self._microbatch == 1:
                    raise
            self._microbatch = -(-self._microbatch // 2)
            log.warning(f"Out of memory; evaluating {self._microbatch} samples at a time.")

    @torch.no_grad()
    def _evaluate(self, number: int, local: LocalBatch) -> _Part:
        self._world.tick()
        seed_all(derive(self._task.config.seed, Stream.PREDICT, number), self._runtime.device)
        batches = to_device(local, self._runtime.device).microbatches
        with self._runtime.autocast():
            losses = self._losses(batches, local.sizes) if self._computes_loss and batches else []
            predicted = zip(batches, local.sizes, strict=True) if self._predicts else ()
            rows = [_checked_rows(self._task.predict(batch), size) for batch, size in predicted]
        return _Part(number, local.indices, local.unreadable, rows, losses)

    def _losses(self, batches: list[Any], sizes: list[int]) -> list[tuple[float, dict[str, float]]]:
        task = self._task
        try:
            if task.whole_batch_loss:
                joiner = BatchJoiner(World(), sizes, [sum(sizes)])
                output = joiner.outputs([task(batch) for batch in batches], strict=True)
                losses = [(sum(sizes), read_loss(task.loss(output, joiner.batch(batches))))]
            else:
                losses = [
                    (n, read_loss(task.loss(task(b), b)))
                    for b, n in zip(batches, sizes, strict=True)
                ]
        except Exception as error:
            if not self._predicts or is_out_of_memory(error):
                raise
            # Unlabelled data, or a model that returns its losses only in training mode.
            log.warning(
                f"No loss is reported for this data, since computing it raised "
                f"{type(error).__name__}: {error}. validation_loss = False in the task skips it."
            )
            self._computes_loss = False
            return []
        return [
            (
                float(size if loss.weight is None else loss.weight),
                {k: float(v) for k, v in loss.metrics.items()},
            )
            for size, loss in losses
        ]

    def _score(self, result: Evaluation, parts: list[_Part]) -> dict[str, float]:
        if not result.samples:
            raise InputError(
                f"No sample could be read for evaluation. First, {result.unreadable[0]}"
            )
        for sample in result.unreadable:
            if sample.sample not in self._named:
                self._named.add(sample.sample)
                log.warning(f"The evaluation leaves out {sample}")
        scores: dict[str, Any] = {}
        if all(part.losses for part in parts if part.indices):
            scores = weighted_means(loss for part in parts for loss in part.losses)
        seed_all(derive(self._task.config.seed, Stream.SCORE), self._runtime.device)
        scores |= self._task.score(result.rows)
        try:
            return {name: math.nan if v is None else float(v) for name, v in scores.items()}
        except (TypeError, ValueError, RuntimeError) as error:
            raise InputError(f"score() must return a dict of single numbers: {error}") from error


def _checked_rows(predicted: Any, size: int) -> dict[str, Any]:
    if not isinstance(predicted, Mapping):
        raise InputError(f"predict() returned a {type(predicted).__name__}. Return a dict.")
    for name, column in predicted.items():
        if not hasattr(column, "__len__") or getattr(column, "ndim", 1) == 0 or len(column) != size:
            raise InputError(
                f"predict() must return one entry per sample, but for {size} samples {name!r} is "
                "not of that length. Compute totals in score()."
            )
    return tree_map_only(Tensor, _on_host, dict(predicted))


def _on_host(tensor: Tensor) -> Tensor:
    """A copy, so that a worker's shared memory is not held for the whole evaluation."""
    half = tensor.dtype in (torch.bfloat16, torch.float16)
    return tensor.detach().to("cpu", torch.float32 if half else tensor.dtype, copy=True)


def _join(parts: list[dict[str, Any]]) -> dict[str, Any]:
    """Tensors whose shapes differ between batches become a list with a tensor for each sample."""
    joined: dict[str, Any] = {}
    for name in parts[0] if parts else ():
        column = [part[name] for part in parts]
        stackable = len({getattr(piece, "shape", (0, id(piece)))[1:] for piece in column}) == 1
        if stackable and isinstance(column[0], Tensor):
            joined[name] = torch.cat(column)
        elif stackable and isinstance(column[0], np.ndarray):
            joined[name] = np.concatenate(column)
        else:
            joined[name] = [row for piece in column for row in piece]
    return joined
