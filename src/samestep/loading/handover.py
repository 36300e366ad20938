"""Hands batches from a data worker to the trainer, in shared memory that is used again and again.

PyTorch gives each tensor of each batch a new shared file. Making it, passing it over a socket and
faulting its pages into two processes can take longer than reading the samples. Here a worker
collates straight into a block that both processes have mapped already, and small tensors travel
inside the message. A block is free again when neither process has a tensor in it.
"""

import io
import os
import pickle
import weakref
from bisect import bisect_left
from collections.abc import Callable, Iterable, Sequence
from itertools import count
from multiprocessing.reduction import ForkingPickler
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from samestep._torch import collate_functions

_SMALL_BYTES = 16 * 1024
_HEADER_BYTES = 64  # Its first byte is 1 from the sending until the trainer lets go.


class Undelivered(NamedTuple):
    """What arrives in the place of a batch that could not leave its worker."""

    cause: str

    @classmethod
    def because(cls, error: Exception) -> "Undelivered":
        return cls(f"{type(error).__name__}: {error}")


class _Block:
    """Shared memory for one tensor at a time, as one of the two processes sees it."""

    def __init__(self, number: int, shared: Tensor) -> None:
        self.number, self.shared, self.size = number, shared, len(shared) - _HEADER_BYTES
        self.is_known = False
        """Whether the trainer has been given its memory."""
        self._bytes = shared.numpy()
        self._lent: Callable[[], Any] = lambda: None

    @property
    def is_free(self) -> bool:
        return self._lent() is None and not self._bytes[0]

    def lend(self, size: int, sent: bool = False) -> Tensor:
        """`size` bytes. The array that they come from lives for as long as any view of them."""
        array = self._bytes[_HEADER_BYTES : _HEADER_BYTES + size]
        self._lent = weakref.ref(array)
        if sent:
            weakref.finalize(array, self._give_back, os.getpid())
        return torch.from_numpy(array)

    def mark_sent(self) -> None:
        self._bytes[0] = 1

    def _give_back(self, receiver: int) -> None:
        if os.getpid() == receiver:  # Not a process that was forked from it.
            self._bytes[0] = 0


class Outbox:
    """A worker's blocks. They are as many as its batches in flight need."""

    def __init__(self) -> None:
        self._blocks: dict[int, _Block] = {}
        self._numbers = count()
        self._free: list[_Block] | None = None
        """By size, from when the current batch first needs one."""
        self._unsent: dict[int, _Block] = {}
        """Those that the current batch has taken, by the address of their data."""
        self._has_grown = False

    def collate_here(self) -> None:
        """Make `default_collate` stack into the blocks, for the rest of this process's life."""
        otherwise = collate_functions[Tensor]

        def stack(tensors: Sequence[Tensor], **options: Any) -> Tensor:
            if not _is_plain(first := tensors[0]):
                return otherwise(tensors, **options)
            shape, size = (len(tensors), *first.shape), len(tensors) * first.nbytes
            if size <= _SMALL_BYTES:
                return torch.stack(tuple(tensors), out=first.new_empty(shape))
            return torch.stack(tuple(tensors), out=self._take(size).view(first.dtype).view(shape))

        collate_functions[Tensor] = stack

    def pack(self, batch: Any) -> "Parcel | Undelivered":
        """Pickled at once: a queue drops what it cannot pickle, and the loader would wait."""
        try:
            _Packer(pickled := io.BytesIO(), self._send).dump(batch)
        except Exception as error:
            return Undelivered.because(error)
        if self._has_grown:  # What was free then is of the wrong size.
            for block in self._free or ():
                del self._blocks[block.number]
        self._free, self._unsent, self._has_grown = None, {}, False
        return Parcel(os.getpid(), set(self._blocks), pickled.getvalue())

    def _take(self, size: int) -> Tensor:
        if self._free is None:
            free = (block for block in self._blocks.values() if block.is_free)
            self._free = sorted(free, key=lambda block: block.size)
        place = bisect_left(self._free, size, key=lambda block: block.size)
        if place < len(self._free) and self._free[place].size <= 2 * size:
            block = self._free.pop(place)
        else:
            shared = _empty_bytes(_HEADER_BYTES + size).share_memory_()
            shared[0] = 0
            block = _Block(next(self._numbers), shared)
            self._blocks[block.number], self._has_grown = block, True
        data = block.lend(size)
        self._unsent[data.data_ptr()] = block
        return data

    def _send(self, storage: torch.UntypedStorage) -> "_Call":
        """The call that gives the trainer these bytes."""
        data = _empty_bytes(0).set_(storage)
        if len(data) <= _SMALL_BYTES:
            return _Call(_from_bytes, data.numpy().tobytes())
        if data.data_ptr() not in self._unsent:
            data = self._take(len(data)).copy_(data)
        block = self._unsent.pop(data.data_ptr())
        block.mark_sent()
        shared, block.is_known = None if block.is_known else block.shared, True
        return _Call(_from_block, os.getpid(), block.number, shared, len(data))


class _Packer(ForkingPickler):
    """A pickler that sends plain tensors by `send`. Views of one tensor stay views of one."""

    def __init__(self, file: io.BytesIO, send: Callable[[torch.UntypedStorage], "_Call"]) -> None:
        super().__init__(file)
        self._send = send
        self._sent: dict[tuple[int, int], _Call] = {}

    def reducer_override(self, value: Any) -> Any:
        if not _is_plain(value):
            return NotImplemented
        storage = value.untyped_storage()
        # Slices of one NumPy array may begin at the same address, each with a storage of its own.
        if (span := (storage.data_ptr(), storage.nbytes())) not in self._sent:
            # PyTorch shares a tensor's whole storage once, which suits a row of a large table.
            if storage.is_shared() or storage.nbytes() > max(2 * value.nbytes, _SMALL_BYTES):
                return NotImplemented
            self._sent[span] = self._send(storage)
        layout = value.storage_offset(), tuple(value.shape), value.stride()
        return _view, (self._sent[span], value.dtype, *layout)


def _is_plain(value: Any) -> bool:
    """Whether its bytes, dtype and strides say all about it."""
    if type(value) is not Tensor or not value.is_cpu or value.layout != torch.strided:
        return False
    odd = value.requires_grad or value.is_quantized or value.is_nested
    return not (odd or value.is_conj() or value.is_neg()) and value.numel() > 0


def _empty_bytes(count: int) -> Tensor:
    return torch.empty(count, dtype=torch.uint8, device="cpu")


class _Call:
    """Pickled as a call, which is made once however often it is referred to."""

    def __init__(self, function: Callable[..., Any], *arguments: Any) -> None:
        self._function, self._arguments = function, arguments

    def __reduce__(self) -> tuple[Any, ...]:
        return self._function, self._arguments


class Parcel(_Call):
    """A batch on its way. Unpickling gives the batch, or an `Undelivered`."""

    def __init__(self, worker: int, kept: set[int], pickled: bytes) -> None:
        super().__init__(_unpacked, worker, kept, pickled)


# The trainer's side

_received: dict[int, dict[int, _Block]] = {}
"""By the worker's process id, and the block's number."""


def forget_blocks(workers: Iterable[int]) -> None:
    """For workers that have ended. A tensor that is still in use keeps its memory."""
    for worker in workers:
        _received.pop(worker, None)


def _unpacked(worker: int, kept: set[int], pickled: bytes) -> Any:
    _received[worker] = {n: block for n, block in _received.get(worker, {}).items() if n in kept}
    try:
        return pickle.loads(pickled)
    except Exception as error:
        return Undelivered.because(error)


def _from_block(worker: int, number: int, shared: Tensor | None, size: int) -> Tensor:
    if shared is not None:
        _received[worker][number] = _Block(number, shared)
    return _received[worker][number].lend(size, sent=True)


def _from_bytes(data: bytes) -> Tensor:
    """A copy, aligned as any tensor is: some kernels round differently otherwise."""
    tensor = _empty_bytes(len(data))
    tensor.numpy()[:] = np.frombuffer(data, np.uint8)
    return tensor


def _view(data: Tensor, dtype: torch.dtype, *layout: Any) -> Tensor:
    return torch.empty(0, dtype=dtype, device="cpu").set_(data.untyped_storage(), *layout)
