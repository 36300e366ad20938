"""Builds a task's optimisers, sets their learning rates, and saves and restores their state."""

import logging
from collections import Counter
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from samestep._torch import own_rows, silence_uncaptured_warning, stored_values
from samestep.errors import InputError
from samestep.optim import built_in, custom
from samestep.optim.freezing import Freezing
from samestep.optim.groups import Group, Phase, choice_of, groups_of, options_of, phases_of
from samestep.optim.on_shards import on_own_rows
from samestep.optim.schedules import peak_learning_rate
from samestep.sharded import is_sharded
from samestep.task import Task

log = logging.getLogger(__name__)

_FREEZING, _OWN = "samestep.freezing", "samestep.own"


@dataclass
class _Member:
    """One of the optimisers. Its `choice` is a name, a function, or None for `make_optimizer`."""

    phase: str | None
    choice: Any
    optimizer: Any = None
    positions: list[int] = field(default_factory=list)
    """Of its parameters, among those of all the optimisers."""

    @property
    def built_in(self) -> bool:
        return isinstance(self.choice, str)


class TaskOptimizer:
    """The optimisers of a task, as one: in each phase, one for each choice that its groups make.

    With `on_device` they have tensors as their learning rates, and `step` skips a bad update
    without the host knowing. Only the fused ones can. The rest are used as any loop would use them.
    """

    def __init__(self, task: Task, on_device: bool) -> None:
        self._task, self._peak, self._rate = task, peak_learning_rate(task.config), 0.0
        self._may_be_on_device = on_device and not any(p.is_complex() for p in task.parameters())
        self._is_sharded = any(map(is_sharded, task.parameters()))
        self._build()

    def _build(self) -> None:
        task, self.freezing = self._task, Freezing(self._task)
        self.phases, groups = phases_of(task), groups_of(task, self._peak)
        self.warnings: list[str] = []
        self.parameters: list[Any] = []
        self.names: list[str] = []
        self.groups: list[Group] = []
        """As the optimisers hold them."""
        self._scales: list[float] = []
        self._members = [own for phase in self.phases for own in self._own(phase, groups)]
        shares = self._shares(groups)
        self.is_fused = all(member.choice in built_in.FUSED for member in self._members)
        self.on_device = self._may_be_on_device and self.is_fused
        if self.on_device:
            self._cancelled = torch.zeros((), device=groups[0]["params"][0].device)
        for member, given in shares:
            if member.optimizer is None:
                self._make(member, given)
        held = [(m, group) for m in self._members for group in m.optimizer.param_groups]
        if len(self._members) > 1:
            self._check_shares(shares)
            order = [(g.get("phase"), id(p)) for g in groups for p in g["params"]]
            held.sort(key=lambda each: order.index((each[0].phase, id(each[1]["params"][0]))))
        for member, group in held:
            self._take_in(member, group)

    def _own(self, phase: Phase, groups: list[Group]) -> Iterator[_Member]:
        """What `make_optimizer` makes of a phase's groups, if anything."""
        if not (groups := [group for group in groups if group.get("phase") == phase.name]):
            who = f"The phase {phase.name!r}" if phase.name else type(self._task).__name__
            raise InputError(
                f"{who} has no parameter to train. Make its layers in __init__, as attributes, and "
                "leave some of them unfrozen."
            )
        if (own := self._task.make_optimizer([dict(group) for group in groups])) is not None:
            own = custom.checked(own, "make_optimizer()")
            self.warnings += custom.overruled_settings(own, groups, "make_optimizer()")
            yield _Member(phase.name, None, own)

    def _shares(self, groups: list[Group]) -> list[tuple[_Member, list[Group]]]:
        """The members that these groups go to. A new one has no optimiser yet."""
        shares: dict[int, tuple[_Member, list[Group]]] = {}
        for group in groups:
            member = self._member_for(group)
            shares.setdefault(id(member), (member, []))[1].append(group)
        return list(shares.values())

    def _member_for(self, group: Group) -> _Member:
        default, phase = self._task.config.optimizer.name, group.get("phase")
        for member in self._members:
            if member.phase == phase and member.choice in (None, group.get("optimizer") or default):
                return member
        self._members.append(member := _Member(phase, choice_of(group, default)))
        return member

    def _make(self, member: _Member, groups: list[Group]) -> None:
        options, settings = list(map(options_of, groups)), self._task.config.optimizer
        if member.built_in:
            built_in.check(member.choice, options, self._task)
            made = built_in.build(member.choice, settings, options, self._peak, self.on_device)
        else:
            maker = "parameter_groups()"
            made = custom.checked(member.choice(options), maker)
            self.warnings += custom.overruled_settings(made, groups, maker)
        if self.on_device:
            made.found_inf = self._cancelled  # type: ignore[attr-defined]
            silence_uncaptured_warning(made)
        member.optimizer = made

    def _check_shares(self, shares: list[tuple[_Member, list[Group]]]) -> None:
        """No tensor may be updated twice from one gradient, or in a phase that is not its own."""
        names, seen = {p: name for name, p in self._task.named_parameters()}, Counter[Any]()
        for member, given in shares:
            own = {p for group in given for p in group["params"]}
            for parameter in (p for g in member.optimizer.param_groups for p in g["params"]):
                seen[member.phase, parameter] += 1
                if parameter not in own or seen[member.phase, parameter] > 1:
                    raise InputError(
                        f"{names.get(parameter, 'A tensor')} is in more than one optimiser. Put it "
                        "in one group, and build each optimiser on the groups that it is given."
                    )

    def _take_in(self, member: _Member, group: Group) -> None:
        first = len(self.parameters)
        self.parameters += group["params"]
        member.positions += range(first, len(self.parameters))
        self.groups.append(group)
        name = str(group.get("name", member.phase or len(self.names)))
        is_taken = member.phase is not None and name in self.names
        self.names.append(f"{name}-{len(self.names)}" if is_taken else name)
        peak = custom.peak_of(member.optimizer, group)
        self._scales.append(peak / self._peak if self._peak else 0.0)
        if member.built_in:
            built_in.make_state(member.optimizer, group)
        if self.on_device:
            group["lr"] = torch.zeros((), device=self.parameters[0].device)
            if "capturable" in group:
                group["capturable"] = self.parameters[0].is_cuda

    def add_unfrozen(self) -> list[nn.Parameter]:
        """Train the parameters that have just been unfrozen, in groups of their own."""
        if not (unfrozen := self.freezing.take_unfrozen()):
            return []
        new = set(unfrozen.values()) - set(self.parameters)
        for group in groups_of(self._task, self._peak):
            if parameters := [p for p in group["params"] if p in new]:
                self._add({**group, "params": parameters})
        self.set_learning_rate(self._rate)
        trained = set(self.parameters)
        if left := [name for name, parameter in unfrozen.items() if parameter not in trained]:
            log.warning(
                f"{len(left)} unfrozen tensor(s), such as {left[0]}, will not be updated. List "
                "them in parameter_groups(), or in the optimiser that make_optimizer() builds."
            )
        return list(unfrozen.values())

    def _add(self, group: Group) -> None:
        member = self._member_for(group)
        if self.on_device and member.choice not in built_in.FUSED:
            raise InputError(
                "Weights were unfrozen for an optimiser that is not fused, which cannot join the "
                "fused ones on a GPU. Give it some weights to train from the first step."
            )
        if member.optimizer is None:
            self._make(member, [group])
        elif custom.wraps_others(member.optimizer):
            return
        else:
            member.optimizer.add_param_group(group if member.choice is None else options_of(group))
        self._take_in(member, member.optimizer.param_groups[-1])

    def learning_rates(self, rate: float) -> list[float]:
        """Of each group, when the schedule gives `rate`."""
        return [rate * scale for scale in self._scales]

    def learning_rate_tensors(self, rate: float) -> list[tuple[Tensor, float]]:
        """With `on_device`: the tensors to fill in place, since a graph reads their addresses."""
        self._rate = rate
        return list(zip((g["lr"] for g in self.groups), self.learning_rates(rate), strict=True))

    def set_learning_rate(self, rate: float) -> None:
        self._rate = rate
        for group, scaled in zip(self.groups, self.learning_rates(rate), strict=True):
            if isinstance(group["lr"], Tensor):
                group["lr"].fill_(scaled)
            else:
                group["lr"] = scaled

    def parameters_of(self, phase: Phase) -> list[Any]:
        return [p for _, p in self._held_in(phase)] if phase.name else self.parameters

    def _held_in(self, phase: Phase) -> Iterator[tuple[_Member, Any]]:
        for member in self._members:
            if member.phase == phase.name:
                yield from ((member, self.parameters[place]) for place in member.positions)

    def gradients(self, phase: Phase) -> list[Tensor]:
        """The gradients that exist, as dense tensors that may be changed in place."""
        found = []
        for member, parameter in self._held_in(phase):
            if (gradient := parameter.grad) is None:
                continue
            if gradient.is_sparse and member.built_in:
                gradient = parameter.grad = gradient.to_dense()
            elif gradient.is_sparse:
                parameter.grad = gradient.coalesce()
                gradient = stored_values(parameter.grad)
            found.append(own_rows(gradient) if self._is_sharded else gradient)
        return found

    def step(self, phase: Phase, unless: Tensor | None = None) -> None:
        """Update the weights. With `on_device`, `unless` is a flag that cancels the update."""
        if unless is not None:
            self._cancelled.copy_(unless)
        for member in self._members:
            if member.phase == phase.name:
                with on_own_rows(member.optimizer) if self._is_sharded else nullcontext():
                    member.optimizer.step()

    def state_dict(self) -> dict[str, Any]:
        """The built-in optimisers' state is keyed by position, as if they were one."""
        own = [custom.state_of(m.optimizer) for m in self._members if not m.built_in]
        state = {"state": self._built_in_state(), **({_OWN: own} if own else {})}
        if len(self._members) == len(own) == 1:
            state = own[0]
        frozen = [*self.freezing.history, self.freezing.frozen]
        return {**state, _FREEZING: frozen} if any(frozen) else state

    def _built_in_state(self) -> dict[int, dict[str, Tensor]]:
        return {
            place: state
            for member in self._members
            for place in (member.positions if member.built_in else ())
            if (state := member.optimizer.state.get(self.parameters[place]))
        }

    def options(self) -> list[dict[str, Any]]:
        """Those of each group that are plain values."""
        plain = bool | int | float | str | tuple | None
        return [{k: v for k, v in group.items() if isinstance(v, plain)} for group in self.groups]

    def freeze_as_in(self, saved: dict[str, Any]) -> None:
        """Repeat the unfreezing that led to this state, and so get the groups that it has."""
        first = self.freezing.history[0]
        *history, frozen = saved.get(_FREEZING, [first, first])
        if history != self.freezing.history:
            self.freezing.freeze_only(history[0])
            self._build()
            for never_trained in history[1:]:
                self.freezing.freeze_only(never_trained)
                self.add_unfrozen()
        self.freezing.freeze_only(frozen)

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self.freeze_as_in(saved)
        state = {key: value for key, value in saved.items() if key != _FREEZING}
        own = [member.optimizer for member in self._members if not member.built_in]
        if len(self._members) == len(own) == 1:
            state = {"state": {}, _OWN: [state]}
        built_in.load_state(self._built_in_state(), state["state"])
        for optimizer, its_state in zip(own, state.get(_OWN, []), strict=True):
            custom.load_state(optimizer, its_state)
