"""Applies FSDP2 to a task."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from samestep._torch import own_parameters
from samestep.cluster.world import World
from samestep.engine.sharding.units import modules_of, refuse_what_is_untested, units_of
from samestep.errors import InputError
from samestep.optim.groups import groups_of
from samestep.task import Task


class _Root(nn.Module):
    """The task with any of its methods as `forward`, since `loss` may read parameters too."""

    def __init__(self, task: Task) -> None:
        super().__init__()
        self.task = task

    def forward(self, work: Callable[[], Any]) -> Any:
        return work()


class ShardedModel:
    """Shards the modules that a task names, and then the rest of it, and moves it to the device.

    Each parameter is then a DTensor, except while its unit runs inside `root`.
    """

    def __init__(self, task: Task, world: World, device: torch.device) -> None:
        from torch.distributed.device_mesh import DeviceMesh
        from torch.distributed.fsdp import fully_shard

        refuse_what_is_untested(task)
        self.root: Any = _Root(task)
        self.units = units_of([m for m in modules_of(task) if m is not task], self.root)
        self.scalars = [parameter for parameter in task.parameters() if not parameter.ndim]
        """They stay whole on every rank."""
        for parameter in task.parameters():
            parameter.data = parameter.data.to(device if not parameter.ndim else None).contiguous()
        mesh = DeviceMesh.from_group(world.group, device.type)
        for unit in self.units:
            world.tick()
            with unit.for_training():
                fully_shard(unit.module, mesh=mesh, ignored_params=set(self.scalars))
            unit.slots = {(m, name): own_parameters(m)[name] for m, name in unit.slots}  # type: ignore[misc]
        _require_live_groups(task)


def _require_live_groups(task: Task) -> None:
    live = set(task.parameters())
    if any(p not in live for group in groups_of(task, 0.0) for p in group["params"]):
        raise InputError(
            "Sharding replaces the parameters, and parameter_groups() still gives the old ones. "
            "Take them from the modules inside that method, not from a list made in __init__."
        )


@contextmanager
def explaining_shards() -> Iterator[None]:
    """Around the task's code."""
    try:
        yield
    except RuntimeError as error:
        if "mixed torch.Tensor and DTensor" not in str(error):
            raise
        raise InputError(
            "The task uses a sharded weight where it is not whole. The weights of a module in "
            "modules_to_shard() are whole only while that module is called, and none are in "
            "after_step(). Call the module instead of its methods, or leave it out of the list."
        ) from error
