"""The passes of a sharded model, whose gradients FSDP2 averages during each backward pass."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from samestep._torch import is_view, own_parameters, version_of
from samestep.cluster.world import World
from samestep.engine.sharding.as_if_whole import AsIfWhole
from samestep.engine.sharding.model import ShardedModel, explaining_shards
from samestep.engine.state import State
from samestep.engine.step.averaging import average_gradients
from samestep.engine.step.parallel import Parallel, nodes_behind
from samestep.errors import InputError
from samestep.loading.division import BatchSplit
from samestep.nested import map_tensors, tensors_in
from samestep.optim.sam import total_norm
from samestep.sharded import has_rows_of

Value = TypeVar("Value")


class Sharded(Parallel):
    """Each rank has some rows of the batch, and some rows of every parameter.

    FSDP2 takes for granted that all ranks call the same units and use the same parameters. If they
    did not, it would mix up gradients of the same size, so each pass compares that.
    """

    def __init__(self, state: State, world: World, split: BatchSplit, model: ShardedModel) -> None:
        super().__init__(state, world, split)
        if not split.is_even:
            raise InputError(
                "A sharded model needs the same number of forward passes on every process, which "
                f"microbatch={split.microbatch} does not allow. Raise microbatch, or make "
                "batch_size a multiple of the number of processes."
            )
        self._model, self.receivers = model, list(model.scalars)
        self._whole: dict[Tensor, tuple[int, int]] = {}
        """The parameters that the task sees, by their unit and their place in it."""
        self._versions: dict[Tensor, int] = {}
        self._calls: list[int] = []
        self._is_first_step, self._is_backward = True, False
        for number, unit in enumerate(model.units):
            with unit.for_training():
                unit.module.register_forward_pre_hook(partial(self._enter, number), prepend=True)
                unit.module.register_forward_hook(partial(self._leave, number), prepend=True)

    def stepping(self) -> AbstractContextManager[Any]:
        return explaining_shards()

    def after_update(self) -> AbstractContextManager[Any]:
        return AsIfWhole()

    def call(self, work: Callable[[], Value]) -> Value:
        results: list[Value] = []
        self._forward(lambda: results.append(work()))
        self._model.root.reshard()
        self._require_alike([])
        return results[0]

    def backward(self, objective: Callable[[], Tensor], last: bool) -> None:
        value = self._forward(objective)
        leaves = (getattr(node, "variable", None) for node in nodes_behind(value))
        self._require_alike(sorted(self._whole[p] for p in leaves if p in self._whole))
        self._is_backward = True
        value.backward()
        self._is_backward = False

    def backward_to(self, outputs: list[Tensor], objective: Callable[[], Tensor]) -> None:
        self.backward(objective, last=False)

    def end(self, unfrozen: list[nn.Parameter]) -> None:
        average_gradients([p for p in self._model.scalars if p.requires_grad], self.world)
        self._is_first_step = False

    def norm(self, gradients: list[Tensor]) -> Tensor:
        own = [each for each in gradients if each.ndim or self.world.is_main]
        return self.world.all_reduce(total_norm(own).float().square()).sqrt()

    def _forward(self, work: Callable[[], Any]) -> Any:
        self._calls = []
        self.world.enter_collective()
        return self._model.root(partial(_watched, work) if self._is_first_step else work)

    def _enter(self, number: int, *_call: Any) -> None:
        if not self._is_backward:  # Checkpointing calls it again.
            self._calls.append(number)
            if self._is_first_step:  # Later, this would keep the ranks from running ahead.
                self._require_alike([])

    def _leave(self, number: int, _module: nn.Module, _inputs: Any, output: Any) -> Any:
        self._note_parameters(number)
        if not torch.is_grad_enabled():
            return output
        # FSDP2 hooks into the outputs, and a view loses its hooks when it is changed in place.
        if any(is_view(tensor) and tensor.requires_grad for tensor in tensors_in(output)):
            output = map_tensors(lambda t: t.clone() if is_view(t) else t, output)
        for tensor in tensors_in(output):
            if tensor.requires_grad:
                tensor.register_hook(self._require_our_backward)
        return output

    def _note_parameters(self, number: int) -> None:
        for place, ((module, name), shard) in enumerate(self._model.units[number].slots.items()):
            parameter: Any = own_parameters(module)[name]
            if parameter not in self._whole:
                self._whole[parameter] = number, place
                self._versions[parameter] = version_of(parameter)
                self.receivers.append(parameter)
            is_changed = version_of(parameter) != self._versions[parameter]
            if self._is_first_step:  # A change through .data leaves the version as it is.
                is_changed = is_changed or not has_rows_of(parameter, shard)
            if is_changed or parameter.requires_grad != shard.requires_grad:
                raise InputError(
                    f"The forward pass changes or freezes {type(module).__name__}.{name}, but a "
                    "sharded model works on a copy of it there. Do that in after_step()."
                )

    def _require_our_backward(self, _gradient: Tensor) -> None:
        if not self._is_backward:
            raise InputError(
                "The task differentiates through a sharded module itself, as a gradient penalty "
                "does, which FSDP2 cannot. Leave that module out of modules_to_shard()."
            )

    def _require_alike(self, used: list[tuple[int, int]]) -> None:
        if len(set(self.world.all_gather(hash((*self._calls, *used))))) > 1:
            raise InputError(
                "The processes differ in the sharded modules that they call, or in the parameters "
                "that they use. Call each in every pass, and multiply by zero what is to be "
                "skipped."
            )


def _watched(work: Callable[[], Value]) -> Value:
    with AsIfWhole(refuse=True):
        return work()
