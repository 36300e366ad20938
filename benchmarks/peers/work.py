"""The model, the data, the optimiser and the step that every peer is given."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only
from torch.utils.data import DataLoader, WeightedRandomSampler

import samestep
from benchmarks.internals import (
    Lars,
    Schedule,
    count_workers,
    overrides,
    perturbed,
    set_memory_format,
)
from benchmarks.peers import per_tensor


@dataclass(frozen=True)
class Habits:
    """How a peer is set up. The defaults are its best on a CPU."""

    half: torch.dtype | None = None
    loss_scaling: bool = False
    tuned: bool = True
    """Channels-last, and fused or foreach updates. Otherwise, one tensor at a time where PyTorch
    has no optimiser of its own, and the loss is read in every step."""
    compile: bool = False


class Work:
    """A task, made ready for a peer, with the step that the peer calls."""

    def __init__(
        self,
        kind: type[samestep.Task],
        settings: dict[str, Any],
        habits: Habits,
        tick: Callable[[], None],
    ) -> None:
        self._tick = tick
        config = self.config = kind.resolve(samestep.config(kind, **settings), None)
        self.device, self._habits = torch.device(config.device), habits
        every = config.checkpoint.every
        self.save_every = every if isinstance(every, int) else None
        torch.backends.cudnn.benchmark = True
        torch.manual_seed(config.seed)
        task = self.task = kind(config)
        task.initialize()
        set_memory_format(task.to(self.device), habits.tuned and task.channels_last)
        self.loader = self.load_with(DataLoader)
        self.optimizer = _optimizer(task, habits.tuned)
        self.model: Any = _Objective(task, habits)
        self._augment = task.augment if overrides(task, "augment") else None
        if habits.compile:
            self.model.compile(mode="reduce-overhead")
            self._augment = self._augment and torch.compile(self._augment)
        self._parameters = [p for p in task.parameters() if p.requires_grad]
        self._schedule = Schedule(config, len(self.loader))
        self._scaler = torch.amp.GradScaler(self.device.type) if habits.loss_scaling else None
        self._rng = _TorchRng(config.batch_size, self.device)
        self._after_step = task.after_step if habits.tuned else per_tensor.after_step_of(task)

    def load_with(self, loader: type[DataLoader]) -> DataLoader:
        """The task's own dataset, with as many workers as samestep would use."""
        task, workers = self.task, count_workers(self.task)
        dataset, weights = task.dataset("train"), task.sample_weights()
        return loader(
            dataset,
            self.config.batch_size,
            shuffle=weights is None,
            sampler=None if weights is None else WeightedRandomSampler(weights, len(dataset)),
            num_workers=workers,
            persistent_workers=workers > 0,
            collate_fn=task.collate,
            drop_last=True,
        )

    def step(
        self, number: int, batch: Any, optimizer: Any, backward: Callable[[Tensor], None]
    ) -> None:
        """Take step `number`, from 1, with the peer's own `optimizer` wrapper and `backward`."""
        self._tick()
        habits, settings, scaler = self._habits, self.config.optimizer, self._scaler
        self.task.step.fill_(number)
        rate = self._schedule(number)
        for group in self.optimizer.param_groups:
            group["lr"] = rate * group["lr_scale"]
        if habits.compile:
            torch.compiler.cudagraph_mark_step_begin()
        if self._augment is not None:
            with torch.no_grad():
                batch = self._augment(batch, self._rng)

        def gradient() -> tuple[Tensor, Any]:
            optimizer.zero_grad()
            loss, output = self.model(batch)
            backward(loss if scaler is None else scaler.scale(loss))
            return loss, output

        loss, output = gradient()
        if settings.sam_rho:
            nearby = perturbed if habits.tuned else per_tensor.perturbed
            with nearby(self._parameters, settings.sam_rho):
                gradient()
        if scaler is not None:
            scaler.unscale_(optimizer)
        if settings.clip_norm:
            nn.utils.clip_grad_norm_(self._parameters, settings.clip_norm)
        if scaler is None:
            optimizer.step()
        else:
            scaler.step(optimizer)
            scaler.update()
        self._after_step(output)
        if not habits.tuned:
            loss.item()


class _Objective(nn.Module):
    """Autocast is entered here, not by the peer, so that it covers what it covers in samestep."""

    def __init__(self, task: samestep.Task, habits: Habits) -> None:
        super().__init__()
        self.task, self._half, self._device_type = task, habits.half, task.step.device.type
        self._compiled = habits.compile

    def forward(self, batch: Any) -> tuple[Tensor, Any]:
        if self._half is None:
            return self._loss(batch)
        with torch.autocast(self._device_type, self._half):
            return self._loss(batch)

    def _loss(self, batch: Any) -> tuple[Tensor, Any]:
        output = self.task(batch)
        loss = self.task.loss(output, batch)
        if self._compiled:  # The backward pass would also run from each output that is attached.
            output = tree_map_only(Tensor, Tensor.detach, output)
        return loss if isinstance(loss, Tensor) else loss["loss"], output


class _TorchRng:
    """`samestep.Rng` on PyTorch's generator, so that a peer does not pay for repeatability."""

    def __init__(self, samples: int, device: torch.device) -> None:
        self._samples, self._device = samples, device

    def _size(self, shape: Any) -> tuple[int, ...]:
        return (self._samples, shape) if isinstance(shape, int) else (self._samples, *shape)

    def uniform(self, low: Any = 0.0, high: Any = 1.0, shape: Any = ()) -> Tensor:
        return torch.rand(self._size(shape), device=self._device) * (high - low) + low

    def normal(self, mean: Any = 0.0, std: Any = 1.0, shape: Any = ()) -> Tensor:
        return torch.randn(self._size(shape), device=self._device) * std + mean

    def integers(self, low: Any, high: Any, shape: Any = ()) -> Tensor:
        return torch.randint(2**31 - 1, self._size(shape), device=self._device) % (high - low) + low

    def beta(self, a: float, b: float, shape: Any = ()) -> Tensor:
        ones = torch.ones(self._size(shape), device=self._device)
        return torch.distributions.Beta(a * ones, b * ones, validate_args=False).sample()


def _optimizer(task: samestep.Task, tuned: bool) -> torch.optim.Optimizer:
    settings = task.config.optimizer
    groups = [{"lr_scale": 1.0, **group} for group in task.parameter_groups() if group["params"]]
    if settings.name == "lars":
        lars = Lars if tuned else per_tensor.Lars
        return lars(groups, settings.lr, settings.momentum, settings.weight_decay, settings.trust)
    shared = {"lr": settings.lr, "weight_decay": settings.weight_decay, "fused": tuned or None}
    if settings.name == "sgd":
        return torch.optim.SGD(groups, momentum=settings.momentum, **shared)
    adam = torch.optim.AdamW if settings.name == "adamw" else torch.optim.Adam
    return adam(groups, betas=settings.betas, eps=settings.eps, **shared)
