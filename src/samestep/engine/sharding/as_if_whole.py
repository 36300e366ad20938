"""Mends the two ways in which ordinary code goes wrong on a DTensor without an error."""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

from samestep.errors import InputError
from samestep.sharded import is_sharded

_SET_DATA = vars(Tensor.__base__)["data"].__set__


class AsIfWhole(TorchFunctionMode):
    """`weight.data = new` would be lost, and `float(weight.norm())` would be of one rank's rows.

    This slows each operation. So where it serves only in the rehearsal, it must `refuse` instead.
    """

    def __init__(self, refuse: bool = False) -> None:
        super().__init__()
        self._refuses = refuse

    def __torch_function__(
        self, func: Callable, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func == _SET_DATA and is_sharded(args[0]):
            self._mend("assigns to .data of")
            args[0].detach().copy_(args[1])
            return None
        result = func(*args, **(kwargs or {}))
        if is_sharded(result) and result.placements[0].is_partial():
            from torch.distributed.tensor import Replicate

            self._mend("adds up the rows of")
            return result.redistribute(placements=[Replicate()])
        return result

    def _mend(self, what: str) -> None:
        if self._refuses:
            raise InputError(
                f"A pass {what} a weight whose module is sharded and is not being called. Do that "
                "in the module's own forward if it only reads, and otherwise in after_step()."
            )
