"""An optimiser that a task makes itself, in `make_optimizer` or for a group. It may wrap others.

Its groups, as it returns them, hold the peak learning rates and the weight decay. The schedule
multiplies those rates.
"""

import copy
import inspect
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from samestep._torch import keeping_state_dtypes
from samestep.errors import InputError
from samestep.nested import entries, rebuilt, tensors_in, walk

_WRAPPED = "samestep.wrapped"


def checked(optimizer: Any, maker: str) -> Optimizer:
    if not isinstance(optimizer, Optimizer):
        raise InputError(
            f"{maker} returned a {type(optimizer).__name__}. Return one optimiser. For several, "
            'give each group of parameter_groups() its "optimizer", and for a GAN its "phase".'
        )
    closure = inspect.signature(optimizer.step).parameters.get("closure")
    if closure is not None and closure.default is inspect.Parameter.empty:
        raise InputError(
            f"{type(optimizer).__name__} needs a closure, which is not supported: a step computes "
            "its gradient before the update. Choose another optimiser."
        )
    return optimizer


def peak_of(optimizer: Optimizer, group: dict[str, Any]) -> float:
    """timm leaves an "lr_scale" for the scheduler to apply; others have applied it already."""
    rate, scale = float(group["lr"]), group.get("lr_scale", 1.0)
    default = getattr(optimizer, "defaults", {}).get("lr") or 0.0
    return rate if math.isclose(rate, float(default) * scale) else rate * scale


def overruled_settings(
    optimizer: Optimizer, offered: list[dict[str, Any]], maker: str
) -> Iterator[str]:
    """Warnings for a rate or a decay that was asked for, and that no group has."""
    for option in ("lr", "weight_decay"):
        used = _values(optimizer.param_groups, option)
        asked = _values(offered, option)
        if any(asked) and not _overlap(used, filter(None, asked)):
            yield (
                f"optimizer.{option} gives {max(asked):g}, but the optimiser of {maker} "
                f"has {option}={max(used, default=0):g}, and that is used. To follow the setting, "
                "build the optimiser on `groups`."
            )
        for each in _optimizers_in(optimizer):
            given = getattr(each, "defaults", {}).get(option)
            parameter = inspect.signature(type(each)).parameters.get(option)
            if given and parameter and given != parameter.default and not _overlap(used, [given]):
                yield (
                    f"{maker} gives {type(each).__name__} {option}={float(given):g}, but "
                    f"its groups have {option}={max(used, default=0):g}, and that is used. Set "
                    f"optimizer.{option}={float(given):g} instead."
                )


def _values(groups: list[dict[str, Any]], option: str) -> list[float]:
    return [float(group[option]) for group in groups if group.get(option) is not None]


def _overlap(values: list[float], others: Any) -> bool:
    return any(math.isclose(value, other, rel_tol=1e-6) for other in others for value in values)


def wraps_others(optimizer: Optimizer) -> bool:
    return len(_optimizers_in(optimizer)) > 1


def _optimizers_in(optimizer: Optimizer) -> list[Optimizer]:
    """Itself first, then those that it wraps."""
    return list({id(n): n for n, _ in walk(optimizer) if isinstance(n, Optimizer)}.values())


def state_of(optimizer: Optimizer) -> dict[str, Any]:
    """With that of a wrapped optimiser, where the wrapper leaves it out."""
    state = _without_functions(optimizer.state_dict())
    covered, wrapped = set(map(id, tensors_in(state))), {}
    for number, inner in enumerate(_optimizers_in(optimizer)[1:]):
        own = _without_functions(inner.state_dict())
        if not (tensors := set(map(id, tensors_in(own)))) or not tensors <= covered:
            wrapped[number] = own
    return {**state, _WRAPPED: wrapped} if wrapped else state


def _without_functions(state: dict[str, Any]) -> dict[str, Any]:
    """A function among a group's options is no state: the task gives it again."""
    if "param_groups" not in state:
        return state
    groups = [{k: v for k, v in g.items() if not callable(v)} for g in state["param_groups"]]
    return {**state, "param_groups": groups}


def load_state(optimizer: Optimizer, saved: dict[str, Any]) -> None:
    """PyTorch replaces each group with a new dict, but a wrapper must go on sharing them."""
    every = _optimizers_in(optimizer)
    shared = [each.param_groups for each in every]
    _load(optimizer, {key: value for key, value in saved.items() if key != _WRAPPED})
    for number, state in saved.get(_WRAPPED, {}).items():
        _load(every[1 + number], state)
    for each, groups in zip(every, shared, strict=True):
        for group, loaded in zip(groups, each.param_groups, strict=True):
            functions = {key: value for key, value in group.items() if callable(value)}
            options = functions | loaded
            group.clear()  # Some optimisers count their steps in a key that the first one adds.
            group.update(options)
    for each, groups in zip(every, shared, strict=True):
        if "param_groups" in vars(each):
            each.param_groups = groups


def _load(optimizer: Optimizer, saved: dict[str, Any]) -> None:
    with keeping_state_dtypes():
        optimizer.load_state_dict(copy.deepcopy(saved))
    parameters = [p for group in optimizer.param_groups for p in group["params"]]
    for number, parameter in enumerate(parameters):
        state = optimizer.state.get(parameter, {}) if hasattr(optimizer, "state") else {}
        for name, value in saved.get("state", {}).get(number, {}).items():
            if name in state:
                state[name] = _as_saved(value, state[name], parameter)


def _as_saved(saved: Any, loaded: Any, parameter: Tensor) -> Any:
    """PyTorch casts state to the parameter's type. Fused kernels assume the parameter's layout."""
    if isinstance(loaded, dict | list | tuple) and tensors_in(loaded):
        parts, held = entries(saved), entries(loaded)
        return rebuilt(loaded, {k: _as_saved(parts.get(k), v, parameter) for k, v in held.items()})
    if not (isinstance(saved, Tensor) and isinstance(loaded, Tensor)):
        return loaded
    if saved.ndim > 3 and saved.shape == parameter.shape:
        return torch.empty_like(parameter, dtype=saved.dtype).copy_(saved)
    return loaded if loaded.dtype == saved.dtype else saved.to(loaded.device, copy=True)
