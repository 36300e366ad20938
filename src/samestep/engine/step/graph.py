"""The whole step, optimiser included, as a CUDA graph."""

import struct
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor

from samestep.cluster.world import Exchange, World
from samestep.engine.batches import copy_stream
from samestep.engine.step.result import StepResult
from samestep.engine.step.seeds import Seeds
from samestep.loading.reading import LocalBatch
from samestep.nested import map_tensors, tensors_in, walk

Scalars = list[tuple[Tensor, float]]

_WARM_UP_STEPS = 3  # cuDNN and cuBLAS choose kernels and take their workspaces outside the graph.


class Graph:
    """A step captured as one CUDA graph, for batches of one shape.

    Around a replay the device gets only copies: the batch, the step's scalars, and its result.
    Among several ranks the graph is cut at each exchange, which runs eagerly between the pieces.
    """

    def __init__(
        self,
        compute: Callable[[LocalBatch], StepResult],
        seeds: Seeds,
        world: World,
        number: int,
        batch: LocalBatch,
        scalars: Scalars,
    ) -> None:
        self._signature, self._inputs = _signature(batch), _Inputs(batch, scalars)
        self._inputs.send(batch, scalars)
        self._pieces = pieces = _Pieces(seeds, stream := torch.cuda.Stream())
        stream.wait_stream(torch.cuda.current_stream())
        try:
            # A spoilt capture does not leave the stream by itself.
            with torch.cuda.stream(stream), world.apart():
                for warm_up in range(_WARM_UP_STEPS):
                    seeds.begin(number)
                    with _waits_forbidden() if warm_up else nullcontext():
                        compute(self._inputs.receive())
                seeds.prepare_capture()
                with pieces.capturing(), seeds.capturing(), world.apart(pieces.cut) as assumed:
                    self._result = compute(self._inputs.receive())
                self.assumed = assumed
                """What it takes to be the same on all ranks, as the parameters that are used."""
        finally:
            torch.cuda.current_stream().wait_stream(stream)

    def fits(self, batch: LocalBatch) -> bool:
        return _signature(batch) == self._signature

    def replay(self, batch: LocalBatch, scalars: Scalars) -> StepResult:
        """The next replay overwrites the result's tensors."""
        self._inputs.send(batch, scalars)
        self._pieces.replay()
        return self._result


class _Pieces:
    """CUDA graphs that share their memory, with an exchange between each two."""

    def __init__(self, seeds: Seeds, stream: "torch.cuda.Stream") -> None:
        self._seeds, self._stream, self._pool = seeds, stream, torch.cuda.graph_pool_handle()
        self._in_order: list[Callable[[], None]] = []
        self._open = ExitStack()

    @contextmanager
    def capturing(self) -> Iterator[None]:
        with warnings.catch_warnings(), self._open:
            warnings.filterwarnings("ignore", ".*Graph is empty")  # Between two exchanges.
            self._begin()
            yield

    def cut(self, exchange: Exchange) -> None:
        self._open.close()
        self._in_order.append(exchange)
        self._begin()

    def _begin(self) -> None:
        self._seeds.register(graph := torch.cuda.CUDAGraph())
        self._in_order.append(graph.replay)
        # thread_local: the loader's pinning thread and NCCL's watchdog may call CUDA meanwhile.
        self._open.enter_context(torch.cuda.graph(graph, self._pool, self._stream, "thread_local"))

    def replay(self) -> None:
        for run in self._in_order:
            run()


@contextmanager
def _waits_forbidden() -> Iterator[None]:
    """Raise at a wait for the device. In a capture it would spoil it, on some versions for good."""
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # That this mode misses some waits.
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(before)


def _signature(batch: LocalBatch) -> Any:
    """All of a batch that a step could branch on, but for the values of its tensors and text."""
    return [
        (type(node), node.shape, node.dtype) if isinstance(node, Tensor) else (type(node), keys)
        for node, keys in walk(batch.microbatches)
    ]


class _Inputs:
    """The fixed addresses at which a graph finds its batch and its scalars.

    Batches arrive in two slots in turn, so one is copied while the step before reads the other.
    The scalars arrive in one small tensor, whose first word names the slot.
    """

    def __init__(self, batch: LocalBatch, scalars: Scalars) -> None:
        self._scalars = [tensor for tensor, _ in scalars]
        device = self._scalars[0].device
        self._format = "q" + "".join("d" if t.is_floating_point() else "q" for t in self._scalars)
        self._words = torch.zeros(len(self._format), dtype=torch.int64, device=device)
        self._places = [_Slots(tensor, device) for tensor in tensors_in(batch.microbatches)]
        self._batch, self._slot = batch, 0
        self._slot_is_free = torch.cuda.current_stream().record_event()

    def send(self, batch: LocalBatch, scalars: Scalars) -> None:
        compute, copier = torch.cuda.current_stream(), copy_stream(self._words.device)
        tensors, self._slot = tensors_in(batch.microbatches), 1 - self._slot
        copier.wait_event(self._slot_is_free)
        self._slot_is_free = compute.record_event()  # After the replay that reads the other slot.
        if any(tensor.is_cuda for tensor in tensors):
            copier.wait_stream(compute)
        with torch.cuda.stream(copier), torch.no_grad():
            for place, tensor in zip(self._places, tensors, strict=True):
                place.slots[self._slot].copy_(tensor, non_blocking=True)
        words = bytearray(struct.pack(self._format, self._slot, *(value for _, value in scalars)))
        pinned = torch.frombuffer(words, dtype=torch.int64).pin_memory()
        self._words.copy_(pinned, non_blocking=True)
        compute.wait_stream(copier)

    def receive(self) -> LocalBatch:
        """The graph's first kernels."""
        for tensor, word in zip(self._scalars, self._words[1:], strict=True):
            tensor.copy_(word.view(torch.float64) if tensor.is_floating_point() else word)
        taken = (place.take(self._words[:1]) for place in self._places)
        microbatches = map_tensors(lambda _: next(taken), self._batch.microbatches)
        return self._batch._replace(microbatches=microbatches)


class _Slots:
    """Two places on the device for one tensor of the batch, and a third that the step works on."""

    def __init__(self, example: Tensor, device: torch.device) -> None:
        self._tensor = tensor = example.detach().to(device, copy=True)
        self._requires_grad, count = example.requires_grad, tensor.numel()
        both = torch.empty(2, count, dtype=tensor.dtype, device=device)
        self.slots = [row.as_strided(tensor.shape, tensor.stride()) for row in both]
        # Moving bytes one at a time would be several times slower.
        word = torch.int64 if count and tensor.nbytes % 8 == 0 else tensor.dtype
        self._source = both.view(word)
        self._target = tensor.as_strided((1, count), (count, 1)).view(word)

    def take(self, slot: Tensor) -> Tensor:
        torch.index_select(self._source, 0, slot, out=self._target)
        return self._tensor.detach().requires_grad_(self._requires_grad)
