"""Starting from the settings and weights of another run, `init_from`."""

import logging
from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

import samestep

log = logging.getLogger(__name__)

State = dict[str, Tensor]


def inherit(config: Any, source: Any, names: Sequence[str]) -> Any:
    """`config` with the settings `names` of the `init_from` run, which its weights depend on."""
    if source is None:
        return config
    if missing := [name for name in names if not hasattr(source, name)]:
        raise samestep.InputError(
            f"init_from={config.init_from} is a run of another recipe: it has no setting "
            f"'{missing[0]}'. Name a run of this recipe, or leave init_from out."
        )
    taken = {name: getattr(source, name) for name in names}
    if changed := [f"{k}={v}" for k, v in taken.items() if v != getattr(config, k)]:
        log.info("Using the settings of init_from: %s", " ".join(changed))
    return config.replace(**taken)


def load_part(module: nn.Module, state: State, prefix: str = "") -> None:
    """Load all of `module` from the keys under `prefix`, or from an export of it alone."""
    if problems := differences(module, state, prefix):
        rest = f" (and {len(problems) - 1} more differences)" if len(problems) > 1 else ""
        raise samestep.InputError(
            f"The weights of init_from do not fit this encoder: {problems[0]}{rest}. "
            "Name the run folder, which also holds the encoder's settings, or give those settings."
        )
    module.load_state_dict(part_of(state, prefix))


def differences(module: nn.Module, state: State, prefix: str = "") -> list[str]:
    """Each reason why `load_part` would refuse."""
    found, needed = part_of(state, prefix), module.state_dict()
    problems = [f"{key} is missing" for key in needed if key not in found]
    problems += [f"{key} is not part of this encoder" for key in found if key not in needed]
    return problems + [
        f"{key} is {tuple(found[key].shape)}, not {tuple(value.shape)}"
        for key, value in needed.items()
        if key in found and found[key].shape != value.shape
    ]


def part_of(state: State, prefix: str) -> State:
    """The tensors under `prefix`, without it. A state with none is taken to be that part alone."""
    return {k.removeprefix(prefix): v for k, v in state.items() if k.startswith(prefix)} or state


def with_new_layers(module: nn.Module, state: State, *prefixes: str) -> State:
    """`state`, with `module`'s own tensors in the place of those under `prefixes`."""
    kept = {k: v for k, v in state.items() if not k.startswith(prefixes)}
    return kept | {k: v for k, v in module.state_dict().items() if k.startswith(prefixes)}
