"""The state of a run: all that a checkpoint holds."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from samestep._torch import BatchNorm, Dropout, own_buffers
from samestep.engine.buffers import Buffers
from samestep.engine.progress import Progress
from samestep.engine.runtime import Runtime, set_memory_format
from samestep.errors import InputError
from samestep.optim.ema import WeightAverage
from samestep.optim.optimizer import TaskOptimizer
from samestep.optim.scaling import LossScale
from samestep.sharded import Pieces, is_sharded
from samestep.state_dicts import buffer_slots, load_own
from samestep.task import Task


class State:
    """A run's step number, counters, model, optimiser, moving average and loss scale.

    `on_device` keeps every decision of a step off the host, as a GPU needs.
    """

    def __init__(self, task: Task, runtime: Runtime, on_device: bool, progress: Progress) -> None:
        refuse_lazy_layers(task)
        self.task, self._device = task, runtime.device
        if not runtime.sharded:
            set_memory_format(task.to(runtime.device), runtime.channels_last)
        self.woken = _start_training(task)
        """The parts that `train()` has taken out of eval mode, where that looks unintended."""
        self.optimizer = TaskOptimizer(task, on_device)
        decay, trained = task.config.optimizer.ema, self.optimizer.freezing.trained
        self.average = WeightAverage(task, decay, trained) if decay else None
        self.loss_scale = LossScale(runtime.device) if runtime.precision == "fp16" else None
        self.buffers = Buffers(task)
        self.progress = progress
        self.unset_buffers = buffer_slots(task).keys() - task.state_dict().keys()
        """Those that are None until a step fills them."""

    @property
    def step(self) -> int:
        """The last step taken."""
        return self.progress.step

    def add_unfrozen(self) -> list[nn.Parameter]:
        """Take in the parameters that the task has just unfrozen, and return them."""
        if (unfrozen := self.optimizer.add_unfrozen()) and self.average is not None:
            self.average.follow(self.optimizer.freezing.trained)
        return unfrozen

    def state_dict(self) -> dict[str, Any]:
        """The tensors, by part."""
        parts: dict[str, Any] = {
            "model": self.task,
            "optimizer": self.optimizer,
            "ema": self.average,
            "loss_scale": self.loss_scale,
        }
        return {name: part.state_dict() for name, part in parts.items() if part is not None}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        """In place, so that a captured graph goes on reading the right tensors."""
        self.buffers.settle()
        for key, (module, name) in buffer_slots(self.task).items():
            if key in self.unset_buffers and key not in saved["model"]:
                own_buffers(module)[name] = None
        with torch.no_grad():
            load_own(self.task, saved["model"], self._device)
            self.buffers.take_as_they_are()
            self.optimizer.load_state_dict(saved["optimizer"])
            if self.average is not None:
                self.average.follow(self.optimizer.freezing.trained)
                self.average.load_state_dict(saved["ema"])
            # With precision=auto, other hardware may have needed none.
            if self.loss_scale is not None and "loss_scale" in saved:
                self.loss_scale.load_state_dict(saved["loss_scale"])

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


def refuse_lazy_layers(task: Task) -> None:
    if any(nn.parameter.is_lazy(parameter) for parameter in task.parameters()):
        raise InputError(
            f"{type(task).__name__} has lazy layers whose size is not known yet. Give their "
            "sizes, or run them once in __init__."
        )


def _start_training(task: Task) -> list[str]:
    """A pretrained model arrives in eval mode by default, so only frozen ones and layers count."""
    asleep = {
        f"{prefix}.{name}".lstrip("."): child
        for prefix, parent in task.named_modules()
        for name, child in parent.named_children()
        if parent.training and not child.training
    }
    task.train()
    return [
        name
        for name, part in asleep.items()
        if (isinstance(part, BatchNorm) or not any(p.requires_grad for p in part.parameters()))
        and any(isinstance(m, BatchNorm | Dropout) and m.training for m in part.modules())
    ]


def _copy_to_host(value: Any) -> Any:
    if is_sharded(value):
        return Pieces.copy_of(value)
    if isinstance(value, Tensor):
        return value.detach().to("cpu", copy=True)
    if isinstance(value, dict):
        return {key: _copy_to_host(item) for key, item in value.items()}
    return copy.deepcopy(value)
