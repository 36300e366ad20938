"""The ranks of a run, and the collectives that the engine needs."""

import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from datetime import timedelta
from types import SimpleNamespace
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from samestep._torch import collectives_begun

Value = TypeVar("Value")
Exchange = Callable[[], None]

_NEVER = timedelta(days=30)  # The watchdog ends a stuck job, and unlike a timeout can say who.


class World:
    """The processes that train a run together. `World()` is one alone, with no-op collectives.

    Tensors travel on the device's backend; flags and Python objects in a gloo group of their own.
    """

    def __init__(self, rank: int = 0, size: int = 1, local_size: int = 1) -> None:
        self.rank, self.size, self.local_size = rank, size, local_size
        self._tensors: Any = None
        self._control: Any = None
        self._defer: Callable[[Exchange], None] | None = None
        self._assumed: list[Any] = []
        self.independent: Callable[[], AbstractContextManager[Any]] = nullcontext
        """The context in which each rank may call the model as often as it likes."""
        # The watchdog reads these three.
        self.collectives = 0
        self.ticks = 0
        self.patience = 0

    def connect(self, store: dist.Store, device: torch.device) -> None:
        backend = "nccl" if device.type == "cuda" else "gloo"
        self._excepthook = sys.excepthook  # Each call wraps it, to put the rank before each line.
        dist.init_process_group(
            backend, store=store, rank=self.rank, world_size=self.size, timeout=_NEVER
        )
        self._tensors = dist.group.WORLD
        # Apart from the default group, so that no collective of the task's is taken for a vote.
        self._control = dist.new_group(backend="gloo", timeout=_NEVER)

    def disconnect(self) -> None:
        self._tensors = self._control = None
        dist.destroy_process_group()
        sys.excepthook = self._excepthook

    def for_a_thread(self) -> "World":
        """The same ranks, for flags and objects that must not cross those of the training."""
        world = World(self.rank, self.size, self.local_size)
        self.enter_collective()
        world._control = dist.new_group(backend="gloo", timeout=_NEVER)
        return world

    @property
    def group(self) -> Any:
        """The one in which tensors travel."""
        return self._tensors

    @property
    def begun(self) -> int:
        """The collectives that anyone's code has begun in the default group of this rank."""
        return 0 if (group := self._tensors) is None else collectives_begun(group)

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def tick(self) -> None:
        """Tell the watchdog that work is getting done."""
        self.ticks += 1

    def enter_collective(self) -> None:
        """Call before each collective. The rank that has entered the fewest is the one stuck."""
        self.collectives += 1
        self.ticks += 1

    @contextmanager
    def patient(self) -> Iterator[None]:
        """Work of unknown length, such as preparing data. A wait for a batch or a rank is none."""
        self.patience += 1
        try:
            yield
        finally:
            self.tick()
            self.patience -= 1

    @contextmanager
    def apart(self, defer: Callable[[Exchange], None] = lambda _: None) -> Iterator[list[Any]]:
        """For tracing or capturing a step, in which a rank may fail without stranding the others.

        An exchange of tensors is not made, but handed to `defer`. `all_gather` assumes that all
        ranks have this one's value, and adds it to the list, for the caller to compare.
        """
        before = self._defer, self._assumed
        self._defer, self._assumed = defer, []
        try:
            yield self._assumed
        finally:
            self._defer, self._assumed = before

    def _exchange(self, collective: Callable[..., Any], *arguments: Any) -> None:
        def exchange() -> None:
            self.enter_collective()
            collective(*arguments, group=self._tensors)

        if self.size > 1:
            exchange() if self._defer is None else self._defer(exchange)

    def all_reduce(self, tensor: Tensor) -> Tensor:
        """The sum over all ranks, in place."""
        self._exchange(dist.all_reduce, tensor)
        return tensor

    def broadcast(self, tensor: Tensor) -> None:
        """Overwrite `tensor` with rank 0's."""
        self._exchange(dist.broadcast, tensor, 0)

    def all_to_all(self, slices: Tensor, received: Tensor) -> None:
        """Row r of `slices` goes to rank r, whose row s of `received` comes from rank s.

        Only the first `len(received)` ranks send.
        """
        senders, ranks = len(received), range(self.size)
        sent = slices if self.rank < senders else slices[:0]
        counts = [int(rank < senders) for rank in ranks], [int(self.rank < senders) for _ in ranks]
        self._exchange(dist.all_to_all_single, _bytes(received), _bytes(sent), *counts)

    def all_gather_into(self, parts: Iterable[Tensor], own: Tensor) -> None:
        """Fill `parts` with each rank's `own`."""
        self._exchange(dist.all_gather, list(map(_bytes, parts)), _bytes(own))

    def all_gather_rows(self, rows: Tensor, counts: Sequence[int]) -> list[Tensor]:
        """Every rank's rows. This one's are the tensor given, so its gradient still flows."""
        if self.size == 1:
            return [rows]
        padded = rows.new_zeros((max(counts), *rows.shape[1:]))
        padded[: len(rows)] = rows.detach()
        self.all_gather_into(parts := [torch.zeros_like(padded) for _ in counts], padded)
        return [rows if r == self.rank else parts[r][:count] for r, count in enumerate(counts)]

    def vote(self, **flags: bool) -> SimpleNamespace:
        """For each flag, whether any rank has set it."""
        if self.size == 1:
            self.ticks += 1  # A replayed graph has no forward pass that would.
            return SimpleNamespace(**flags)
        votes = torch.tensor(list(flags.values()), dtype=torch.int32)
        self.enter_collective()
        dist.all_reduce(votes, group=self._control)
        return SimpleNamespace(**dict(zip(flags, votes.bool().tolist(), strict=True)))

    def barrier(self) -> None:
        self.vote(arrived=True)

    def all_gather(self, value: Value) -> list[Value]:
        """Every rank's value, on every rank."""
        values = [value] * self.size
        if self._defer is not None:
            self._assumed.append(value)
        elif self.size > 1:
            self.enter_collective()
            dist.all_gather_object(values, value, group=self._control)
        return values

    def gather(self, value: Value) -> list[Value]:
        """Every rank's value on rank 0, and nothing on the others."""
        values = [value] * self.size if self.is_main else []
        if self.size > 1:
            self.enter_collective()
            dist.gather_object(value, values or None, 0, group=self._control)
        return values

    def from_main(self, work: Callable[[], Value]) -> Value:
        """Do `work` on rank 0, and return its result on all."""
        box: list[Any] = [None]
        if self.is_main:
            with self.patient():
                box[0] = work()
        if self.size > 1:
            self.enter_collective()
            dist.broadcast_object_list(box, 0, group=self._control)
        return box[0]

    def task_on_main(self, work: Callable[[], Value]) -> Value:
        """`from_main`, for work that may call the model."""
        with self.independent(), self.patient() if self.is_main else nullcontext():
            results = [work()] if self.is_main else []
        return self.from_main(results.pop)

    def main_first(self, work: Callable[[], Value]) -> Value:
        """Do `work` everywhere, but let rank 0 fill any caches before the others look."""
        if not self.is_main:
            self.barrier()
        with self.patient():
            result = work()
        if self.is_main:
            self.barrier()
        return result


def _bytes(tensor: Tensor) -> Tensor:
    """The backends lack some types."""
    return tensor.view(torch.uint8)
