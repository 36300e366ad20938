"""The processes of a run, and the collectives that the engine needs. Alone, each is a no-op."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

Value = TypeVar("Value")


class World:
    """Tensors travel on the device's backend; flags and Python objects on gloo (`control`)."""

    def __init__(
        self,
        rank: int = 0,
        size: int = 1,
        local_rank: int = 0,
        local_size: int = 1,
        control: Any = None,
    ) -> None:
        self.rank, self.size, self.local_rank, self.local_size = rank, size, local_rank, local_size
        self._control = control
        # The watchdog reads these three.
        self.exchanges = 0
        self.ticks = 0
        self.patience = 0

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def tick(self) -> None:
        """Tell the watchdog that work is getting done."""
        self.ticks += 1

    def exchanging(self) -> None:
        """Call before each collective. The process that has entered the fewest is the one stuck."""
        self.exchanges += 1
        self.ticks += 1

    @contextmanager
    def patient(self) -> Iterator[None]:
        """Work of unknown length, such as preparing data: a process must only stay alive."""
        self.patience += 1
        try:
            yield
        finally:
            self.tick()
            self.patience -= 1

    def sum(self, tensor: Tensor) -> Tensor:
        """In place."""
        if self.size > 1:
            self.exchanging()
            dist.all_reduce(tensor)
        return tensor

    def take_mains(self, tensor: Tensor) -> None:
        if self.size > 1:
            self.exchanging()
            dist.broadcast(tensor, 0)

    def gather_rows(self, rows: Tensor, counts: Sequence[int]) -> list[Tensor]:
        """Every process's rows. This one's are the tensor given, so its gradient still flows."""
        if self.size == 1:
            return [rows]
        padded = rows.new_zeros((max(counts), *rows.shape[1:]))
        padded[: len(rows)] = rows.detach()
        parts = [torch.empty_like(padded) for _ in counts]
        self.exchanging()
        # As bytes, since the backends lack some types.
        dist.all_gather([part.view(torch.uint8) for part in parts], padded.view(torch.uint8))
        return [rows if r == self.rank else parts[r][:count] for r, count in enumerate(counts)]

    def any(self, *flags: bool) -> list[bool]:
        """For each flag, whether some process has set it."""
        if self.size == 1:
            return list(flags)
        votes = torch.tensor(flags, dtype=torch.int32)
        self.exchanging()
        dist.all_reduce(votes, group=self._control)
        return [bool(count) for count in votes.tolist()]

    def barrier(self) -> None:
        self.any(False)

    def share(self, value: Value) -> list[Value]:
        """Every process's value, on every process."""
        values = [value] * self.size
        if self.size > 1:
            self.exchanging()
            dist.all_gather_object(values, value, group=self._control)
        return values

    def collect(self, value: Value) -> list[Value]:
        """Every process's value on the main one, and nothing on the others."""
        values = [value] * self.size if self.is_main else []
        if self.size > 1:
            self.exchanging()
            dist.gather_object(value, values or None, 0, group=self._control)
        return values

    def from_main(self, work: Callable[[], Value]) -> Value:
        """Do `work` on the main process, and return its result on all."""
        box: list[Any] = [None]
        if self.is_main:
            with self.patient():
                box[0] = work()
        if self.size > 1:
            self.exchanging()
            dist.broadcast_object_list(box, 0, group=self._control)
        return box[0]

    def main_first(self, work: Callable[[], Value]) -> Value:
        """Do `work` everywhere, but let the main process fill any caches before the others look."""
        if not self.is_main:
            self.barrier()
        with self.patient():
            result = work()
        if self.is_main:
            self.barrier()
        return result
