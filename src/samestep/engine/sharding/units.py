"""Reads a task's `modules_to_shard`, and finds the parameters that are gathered together."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from samestep._torch import forward_hooks, own_parameters
from samestep.errors import InputError
from samestep.optim.groups import groups_of, phases_of
from samestep.task import Task, implements

Slot = tuple[nn.Module, str]


@dataclass
class Unit:
    """A module, and the parameters that are whole only while it runs."""

    module: nn.Module
    slots: dict[Slot, nn.Parameter] = field(default_factory=dict)
    """Tied weights fill several."""
    _training_hooks: set[int] = field(default_factory=set)

    @contextmanager
    def for_training(self) -> Iterator[None]:
        """The forward hooks that the module gets in this block serve only the training step."""
        before = set().union(*forward_hooks(self.module))
        yield
        self._training_hooks |= set().union(*forward_hooks(self.module)) - before

    @contextmanager
    def outside_training(self) -> Iterator[None]:
        tables = [(hooks, dict(hooks)) for hooks in forward_hooks(self.module)]
        for hooks, _ in tables:
            for key in self._training_hooks & hooks.keys():
                del hooks[key]
        try:
            yield
        finally:
            for hooks, in_order in tables:
                hooks.clear()
                hooks.update(in_order)


def modules_of(task: Task) -> list[nn.Module]:
    """Those that the task names, with each before any that contains it."""
    given: Any = task.modules_to_shard() if implements(task, "modules_to_shard") else None
    if isinstance(given, nn.Module) and not isinstance(given, Iterable):
        given = [given]
    given = given.values() if isinstance(given, nn.ModuleDict | dict) else given
    names = {module: name for name, module in task.named_modules()}
    listed = list(() if given is None else given)
    for module in listed:
        if not isinstance(module, nn.Module) or module not in names:
            raise InputError(
                f"modules_to_shard() gives a {type(module).__name__} that is not one of the task's "
                "modules. Return some of them, such as the blocks of a transformer."
            )
        if isinstance(module, nn.ModuleList | nn.ModuleDict):
            raise InputError(
                f"modules_to_shard() lists {names[module]}, which is never called itself. List the "
                "modules in it."
            )
    return sorted(dict.fromkeys(listed), key=lambda module: len(list(module.modules())))


def units_of(modules: list[nn.Module], root: nn.Module) -> list[Unit]:
    """The `root` comes last, and takes the rest. FSDP2 cannot divide a scalar, so none has those.

    A module that shares a weight with another becomes a part of the unit around it.
    """
    units = {module: Unit(module) for module in (*modules, root)}
    places: dict[nn.Parameter, dict[Slot, set[nn.Module]]] = defaultdict(lambda: defaultdict(set))

    def visit(module: nn.Module, owner: nn.Module) -> None:
        owner = module if module in units else owner
        for name, parameter in own_parameters(module).items():
            if parameter is not None and parameter.ndim:
                places[parameter][module, name].add(owner)
        for child in module.children():
            visit(child, owner)

    visit(root, root)
    for parameter, slots in places.items():
        if len(owners := set().union(*slots.values())) > 1:
            smallest = next(module for module in modules if module in owners)
            return units_of([module for module in modules if module is not smallest], root)
        units[owners.pop()].slots |= dict.fromkeys(slots, parameter)
    return list(units.values())


def refuse_what_is_untested(task: Task) -> None:
    if found := next(_untested(task), None):
        raise InputError(
            f"modules_to_shard() cannot be combined with {found} on several processes. Leave out "
            "one of the two, or set processes=1."
        )


def _untested(task: Task) -> Iterator[str]:
    config, settings = task.config, task.config.optimizer
    chosen = {
        "optimizer.passes": settings.passes,
        "optimizer.sam_rho": settings.sam_rho,
        "compile=true": config.compile is True,
        "cuda_graph=true": config.cuda_graph is True,
        "phases": phases_of(task)[0].name,
    }
    yield from (name for name, is_chosen in chosen.items() if is_chosen)
    groups = groups_of(task, settings.lr)
    if task.make_optimizer([dict(group) for group in groups]) is not None:
        yield "make_optimizer()"
    for choice in (group.get("optimizer") or settings.name for group in groups):
        if choice not in ("adamw", "adam", "sgd"):
            yield f"the optimiser {choice}" if isinstance(choice, str) else "the task's optimiser"
    if any(getattr(module, "sparse", None) is True for module in task.modules()):
        yield "sparse gradients"
    if any(parameter.is_complex() for parameter in task.parameters()):
        yield "complex weights"
    if len({p.dtype for p in task.parameters() if p.requires_grad}) > 1:
        yield "trained weights of several dtypes"
