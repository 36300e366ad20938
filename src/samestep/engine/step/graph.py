"""The whole step, optimiser included, as one CUDA graph."""

import copy
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from samestep.engine.batches import tensors_in
from samestep.engine.state import State
from samestep.engine.step.step import Outcome, Step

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


def effect(
    runner: Step | Graph, step: Step, state: State, start: Any, number: int, batches: list[Any]
) -> dict[str, float]:
    """Take one step from the state `start`, and sum up what it did."""
    state.load_state_dict(start)
    step.prepare(number)
    outcome = runner.run(batches)
    moves = [
        (tensor.cpu().double() - start["model"][name].double()).nan_to_num(0, 0, 0).norm()
        for name, tensor in state.task.state_dict().items()
        if isinstance(tensor, Tensor)
    ]
    return {
        "loss": float(outcome.loss),
        "gradient norm": float(outcome.grad_norm),
        "size of the update": float(torch.stack(moves).norm()),
    }


def disagreement(eager: dict[str, float], replayed: dict[str, float], exact: bool) -> str | None:
    """Where the effects of the same step, taken both ways, part."""
    for name, wanted in eager.items():
        tolerance = 0 if exact else _TOLERANCE
        if not np.isclose(replayed[name], wanted, rtol=tolerance, atol=0, equal_nan=True):
            return f"its {name} is {replayed[name]:.6g}, the eager step's {wanted:.6g}"
    return None
