"""What a step reports, and how that reaches the host without making a GPU wait."""

import time
from collections.abc import Callable, Mapping
from itertools import pairwise
from types import MappingProxyType
from typing import Any, NamedTuple

import torch
from torch import Tensor


class StepResult(NamedTuple):
    """The scalars that a step reports: tensors on the device, or floats once they are read."""

    loss: Any
    grad_norm: Any
    applied: Any
    scale_search: Any
    """In fp16: the update was dropped only because the loss scale was too high."""
    weight: Any
    """What this rank's `metrics` count for beside those of the others."""
    metrics: dict[str, Any]
    total_weight: Any = None
    """The sum over the global batch of the loss's "weight", if it has one."""
    phases: Mapping[str, "StepResult"] = MappingProxyType({})
    """Of those that ran. The step is `applied` if all were, and has the loss of one of them."""
    vector: Tensor | None = None
    """On a GPU, all of them in one tensor, which one copy brings to the host."""

    def map(self, function: Callable[[Any], Any]) -> "StepResult":
        return StepResult(
            loss=function(self.loss),
            grad_norm=function(self.grad_norm),
            applied=function(self.applied),
            scale_search=function(self.scale_search),
            weight=function(self.weight),
            metrics={name: function(value) for name, value in self.metrics.items()},
            total_weight=None if self.total_weight is None else function(self.total_weight),
            phases={name: result.map(function) for name, result in self.phases.items()},
        )

    def packed(self) -> "StepResult":
        if not self.loss.is_cuda:
            return self
        zero, values = torch.zeros_like(self.loss), list[Tensor]()
        self.map(lambda value: values.append(zero + value))
        return self._replace(vector=torch.stack(values))

    @property
    def is_bad(self) -> bool:
        """Of a result that has been read: the step was not finite."""
        return not self.applied and not self.scale_search


class StepTimes(NamedTuple):
    """The seconds that the device spent on a step."""

    waiting: float
    """Idle, for want of the batch."""
    computing: float


class StepInFlight:
    """A step between the request for its batch and the arrival of its result on the host.

    A GPU runs behind the host, so its own events time the step: a replay returns long before its
    work is done, and waiting for a batch costs nothing while the GPU is still busy.
    """

    def __init__(self, number: int, device: torch.device) -> None:
        self.number = number
        self.is_asynchronous = device.type == "cuda"
        self._marks: list[Any] = []
        self.mark()

    def mark(self) -> None:
        """Call when the batch has come, and again when the step is over."""
        if self.is_asynchronous:
            self._marks.append(event := torch.cuda.Event(enable_timing=True))
            event.record()
        else:
            self._marks.append(time.perf_counter())

    def download(self, result: StepResult) -> None:
        if result.vector is None:
            self._result = result.map(float)
        else:
            self._result = result.map(lambda _: 0.0)  # Keeps none of a graph's memory alive.
            self._values = result.vector.to("cpu", non_blocking=True)

    def wait(self) -> tuple[StepResult, StepTimes]:
        asked, fed, done = self._marks
        if not self.is_asynchronous:
            return self._result, StepTimes(fed - asked, done - fed)
        done.synchronize()
        values = iter(self._values.tolist())
        seconds = (start.elapsed_time(end) / 1000 for start, end in pairwise(self._marks))
        return self._result.map(lambda _: next(values)), StepTimes(*seconds)
