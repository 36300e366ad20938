"""The whole step, optimiser included, as one CUDA graph."""

import copy
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from samestep.engine.batches import tensors_in
from samestep.engine.state import State
from samestep.engine.step import Outcome, Step

_WARM_UP_STEPS = 3  # cuDNN and cuBLAS choose kernels and take their workspaces outside the graph.
_TOLERANCE = 0.05  # Between two runs of kernels that add in any order, at half precision.


class Graph:
    """Capturing takes real steps, so the caller puts the state back afterwards."""

    def __init__(self, step: Step, number: int, batches: list[Any]) -> None:
        stream = torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            for _ in range(_WARM_UP_STEPS):
                step.prepare(number)
                step.run(copy.deepcopy(batches))
        torch.cuda.current_stream().wait_stream(stream)
        fixed = copy.deepcopy(batches)
        self._inputs, self._signature = tensors_in(fixed), _signature(fixed)
        self._graph = torch.cuda.CUDAGraph()
        try:
            step.seeds.begin_capture(self._graph)
            # thread_local: the loader's pinning thread may call CUDA meanwhile.
            with torch.cuda.graph(self._graph, stream=stream, capture_error_mode="thread_local"):
                try:
                    self._outcome = step.run(fixed)
                finally:
                    step.seeds.end_capture()
        finally:
            step.seeds.end_capture()

    def fits(self, batches: list[Any]) -> bool:
        return _signature(batches) == self._signature

    def run(self, batches: list[Any]) -> Outcome:
        """The next replay overwrites the outcome's tensors."""
        for fixed, given in zip(self._inputs, tensors_in(batches), strict=True):
            fixed.copy_(given)
        self._graph.replay()
        return self._outcome


def _signature(batches: list[Any]) -> list[Any]:
    return [(x.shape, x.dtype) if isinstance(x, Tensor) else None for x in tree_leaves(batches)]


def disagreement(
    graph: Graph, step: Step, state: State, number: int, batches: list[Any], exact: bool
) -> str | None:
    """Take one step both ways from the same state, and say where the results part."""
    start, results = state.copy(), []
    for run in (step.run, graph.run):
        state.load_state_dict(start)
        step.prepare(number)
        outcome = run(copy.deepcopy(batches))
        moves = [
            (tensor.cpu().double() - start["model"][name].double()).nan_to_num(0, 0, 0).norm()
            for name, tensor in state.task.state_dict().items()
            if isinstance(tensor, Tensor)
        ]
        figures = outcome.loss, outcome.grad_norm, torch.stack(moves).norm()
        results.append(torch.tensor([float(figure) for figure in figures], dtype=torch.float64))
    eager, replayed = results
    close = torch.isclose(eager, replayed, rtol=0 if exact else _TOLERANCE, atol=0, equal_nan=True)
    for place, name in enumerate(("loss", "gradient norm", "size of the update")):
        if not close[place]:
            return f"its {name} is {replayed[place]:.6g}, the eager step's {eager[place]:.6g}"
    return None
