"""Adds the gradients of a step's passes in their order, whichever rank has run them."""

from collections import defaultdict

import torch
from torch import Tensor, nn

from samestep.cluster.world import World
from samestep.errors import InputError


def ordered_sum(parameters: list[nn.Parameter], world: World, passes: int) -> "OrderedSum":
    return OrderedSum(parameters) if world.size == 1 else _SharedSum(parameters, world, passes)


class OrderedSum:
    """The sum ((g0 + g1) + g2) + …, on one rank.

    Each pass's gradient is complete before it is added. Left to accumulate, that of a layer under
    reentrant checkpointing might arrive in pieces.
    """

    def __init__(self, parameters: list[nn.Parameter]) -> None:
        self._parameters = parameters
        self._totals: dict[int, Tensor] = {}

    def add_pass(self) -> None:
        """Take the gradients out of the parameters."""
        gradients, totals = self._taken(), self._totals
        if known := [place for place in gradients if place in totals]:
            torch._foreach_add_([totals[p] for p in known], [gradients.pop(p) for p in known])
        # A GPU's norm adds in another order if its tensor is not aligned.
        totals |= {p: new.clone() if new.storage_offset() else new for p, new in gradients.items()}

    def finish(self) -> None:
        """Leave the sum in the parameters. One that no pass has used keeps no gradient."""
        for place, total in self._totals.items():
            self._parameters[place].grad = total

    def _taken(self) -> dict[int, Tensor]:
        gradients = {}
        for place, parameter in enumerate(self._parameters):
            if (gradient := parameter.grad) is not None:
                gradients[place], parameter.grad = gradient, None
        if any(gradient.is_sparse for gradient in gradients.values()):
            raise InputError(
                "optimizer.passes adds dense gradients, and the model gives a sparse one. Give its "
                "embeddings sparse=False, or set optimizer.passes=null."
            )
        return gradients


class _SharedSum(OrderedSum):
    """The same sum on N ranks, each of which adds one slice of every gradient.

    A round is N passes. After it, one all-to-all hands out the slices. One all-gather ends the sum.
    """

    def __init__(self, parameters: list[nn.Parameter], world: World, passes: int) -> None:
        super().__init__(parameters)
        self._world, self._left = world, passes
        self._used: set[int] = set()
        by_dtype: dict[torch.dtype, dict[int, Tensor]] = defaultdict(dict)
        for place, parameter in enumerate(parameters):
            by_dtype[parameter.dtype][place] = parameter
        self._flats = [_Flat(group, world.size) for group in by_dtype.values()]

    def add_pass(self) -> None:
        self._used.update(gradients := self._taken())
        for flat in self._flats:
            flat.fill(gradients)
        del gradients
        self._round()
        if 0 < self._left <= self._world.rank:  # The last round has no pass for this rank.
            self._round()

    def _round(self) -> None:
        senders = min(self._left, self._world.size)
        self._left -= senders
        for flat in self._flats:
            self._world.all_to_all(flat.slices, flat.received[:senders])
            for received in flat.received[:senders]:
                flat.total += received

    def finish(self) -> None:
        used = set().union(*self._world.all_gather(self._used))
        for flat in self._flats:
            self._world.all_gather_into(flat.slices, flat.total)
            for place in flat.views.keys() & used:
                parameter = self._parameters[place]
                parameter.grad = torch.empty_like(parameter).copy_(flat.views[place])


class _Flat:
    """The gradients of one dtype in a row, which is cut into a slice for each rank.

    What is missing is -0.0, the one number that changes nothing when it is added.
    """

    def __init__(self, parameters: dict[int, Tensor], ranks: int) -> None:
        sizes, first = [p.numel() for p in parameters.values()], next(iter(parameters.values()))
        self.slices = first.new_zeros(ranks, -(-sum(sizes) // ranks))
        self.received = torch.zeros_like(self.slices)
        self.total = torch.full_like(self.slices[0], -0.0)
        pieces = self.slices.view(-1)[: sum(sizes)].split(sizes)
        self.views = {
            place: piece.view(parameter.shape)
            for (place, parameter), piece in zip(parameters.items(), pieces, strict=True)
        }

    def fill(self, gradients: dict[int, Tensor]) -> None:
        if given := [place for place in self.views if place in gradients]:
            torch._foreach_copy_([self.views[p] for p in given], [gradients[p] for p in given])
        for place in self.views.keys() - gradients.keys():
            self.views[place].fill_(-0.0)
