"""Which parameters train. A task may freeze and unfreeze them as the run goes on."""

from collections.abc import Collection

from torch import nn


class Freezing:
    """The frozen parameters of a model: now, and each time that some were first unfrozen.

    From that history a resume repeats the order in which parameters joined the optimiser.
    """

    def __init__(self, model: nn.Module) -> None:
        self._named = dict(model.named_parameters())
        self.history: list[list[str]] = []
        """The parameters that had never trained: at the start, and after each unfreezing."""
        self._note(self.frozen)

    @property
    def frozen(self) -> list[str]:
        return [name for name, p in self._named.items() if not p.requires_grad]

    def freeze_only(self, names: Collection[str]) -> None:
        frozen = set(names)
        for name, parameter in self._named.items():
            parameter.requires_grad_(name not in frozen)

    def take_unfrozen(self) -> dict[str, nn.Parameter]:
        """The parameters that train for the first time since the last call."""
        unfrozen = {name: p for name, p in self._waiting.items() if p.requires_grad}
        if unfrozen:
            self._note([name for name in self._waiting if name not in unfrozen])
        return unfrozen

    def _note(self, never_trained: list[str]) -> None:
        self.history.append(never_trained)
        self._waiting = {name: self._named[name] for name in never_trained}
        self.trained = [p for name, p in self._named.items() if name not in self._waiting]
        """All that have trained at some time. A new list after each unfreezing."""
