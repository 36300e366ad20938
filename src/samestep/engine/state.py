"""The state of a run: all that a checkpoint holds."""

import copy
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from samestep._torch import flatten_tensors, own_buffers, unflatten_tensors, unsaved_buffer_names
from samestep.engine.progress import Progress
from samestep.engine.runtime import Runtime, set_memory_format
from samestep.errors import InputError
from samestep.optim.ema import WeightAverage
from samestep.optim.optimizer import TaskOptimizer
from samestep.optim.scaling import LossScale
from samestep.task import Task


class State:
    """A run's step number, counters, model, optimiser, moving average and loss scale.

    `on_device` keeps every decision of a step off the host, as a GPU needs.
    """

    def __init__(self, task: Task, runtime: Runtime, on_device: bool, progress: Progress) -> None:
        if any(nn.parameter.is_lazy(parameter) for parameter in task.parameters()):
            raise InputError(
                f"{type(task).__name__} has lazy layers whose size is not known yet. Give their "
                "sizes, or run them once in __init__."
            )
        self.task = task.to(runtime.device).train()
        set_memory_format(task, runtime.channels_last)
        self.optimizer = TaskOptimizer(task, on_device)
        decay = task.config.optimizer.ema
        self.average = WeightAverage(task, decay) if decay else None
        self.loss_scale = LossScale(runtime.device) if runtime.precision == "fp16" else None
        self.buffers = Buffers(task)
        self.progress = progress

    @property
    def step(self) -> int:
        """The last step taken."""
        return self.progress.step

    def _parts(self) -> dict[str, Any]:
        parts = {
            "model": self.task,
            "optimizer": self.optimizer,
            "ema": self.average,
            "loss_scale": self.loss_scale,
        }
        return {name: part for name, part in parts.items() if part is not None}

    def state_dict(self) -> dict[str, Any]:
        """The tensors, by part."""
        return {name: part.state_dict() for name, part in self._parts().items()}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        """In place, so that a captured graph goes on reading the right tensors."""
        with torch.no_grad():
            for name, part in self._parts().items():
                if name in saved or name != "loss_scale":  # precision=auto on other hardware
                    part.load_state_dict(saved[name])

    def copy(self) -> dict[str, Any]:
        """A copy in the host's memory."""
        return _copy_to_host(self.state_dict())

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """Eval mode and the averaged weights. Afterwards everything is as it was."""
        buffers = self.buffers.save()
        with self.average.swapped_in() if self.average else nullcontext():
            try:
                self.task.train(False)
                yield
            finally:
                self.task.train()
                self.buffers.restore(buffers)


def _copy_to_host(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.detach().to("cpu", copy=True)
    if isinstance(value, dict):
        return {key: _copy_to_host(item) for key, item in value.items()}
    return copy.deepcopy(value)


class Buffers:
    """A model's saved buffers, copied a whole dtype at a time so that each step can afford it."""

    def __init__(self, model: nn.Module, also: list[Tensor] | None = None) -> None:
        self._slots = [
            (own_buffers(module), name, buffer)
            for module in model.modules()
            for name, buffer in own_buffers(module).items()
            if buffer is not None and name not in unsaved_buffer_names(module)
        ]
        by_dtype: dict[torch.dtype, dict[int, Tensor]] = defaultdict(dict)
        for tensor in [*(slot[2] for slot in self._slots), *(also or [])]:
            by_dtype[tensor.dtype][id(tensor)] = tensor.detach()
        self._groups = [list(tensors.values()) for tensors in by_dtype.values()]

    def settle(self) -> None:
        """Turn `self.count = self.count + 1` into a change of the original tensor."""
        for owner, name, original in self._slots:
            if (current := owner[name]) is not original:
                if current is None or current.shape != original.shape:
                    raise InputError(
                        f"The buffer {name!r} changed its shape, so a checkpoint could not be "
                        "loaded. Register it at its full size, and keep a count beside it."
                    )
                owner[name] = original.copy_(current.detach())

    def save(self) -> list[Tensor]:
        self.settle()
        return [flatten_tensors(g).clone() for g in self._groups]

    def restore(self, saved: list[Tensor], only_if: Tensor | None = None) -> None:
        self.settle()
        if only_if is not None:
            pairs = zip(saved, self.save(), strict=True)
            saved = [torch.where(only_if, old, new) for old, new in pairs]
        for group, flat in zip(self._groups, saved, strict=True):
            torch._foreach_copy_(group, unflatten_tensors(flat, group))
