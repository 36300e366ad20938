"""`log.histograms`: how the values of each trained tensor, and of its gradient, are spread."""

import logging
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import numpy as np
from torch import Tensor, nn

from samestep._torch import own_rows, stored_values
from samestep.engine.reporter import MetricsReporter
from samestep.engine.setup import Setup
from samestep.run.trackers import Histogram
from samestep.sharded import is_sharded

log = logging.getLogger(__name__)

BINS = 64
_USUAL_INTERVAL = "5%"


class Histograms:
    """Every rank has one, since each may hold a shard. Only rank 0 writes."""

    def __init__(self, setup: Setup, reporter: MetricsReporter) -> None:
        self._step, self._world, self._reporter = setup.step, setup.step.world, reporter
        self._task, self._optimizer = setup.state.task, setup.state.optimizer
        settings = self._task.config.log
        asked = _USUAL_INTERVAL if settings.histograms is True else settings.histograms or None
        if asked and not (settings.tensorboard or settings.wandb):
            log.warning("log.histograms needs log.tensorboard or log.wandb, so none are written.")
            asked = None
        self._every = asked and max(1, setup.to_steps(asked) or 1)

    @contextmanager
    def of_step(self, number: int) -> Iterator[None]:
        """Around a step: its gradients before they are clipped, and the weights that it leaves."""
        if not self._every or number % self._every:
            yield
            return
        names = {parameter: name for name, parameter in self._task.named_parameters()}
        found: dict[str, Histogram | None] = {}

        def note_gradients(parameters: Iterable[nn.Parameter]) -> None:
            for parameter in parameters:
                if parameter in names and parameter.grad is not None:
                    found[f"gradients/{names[parameter]}"] = self._of(parameter.grad)

        self._step.on_gradient = note_gradients
        try:
            yield
        finally:
            self._step.on_gradient = None
        for parameter in filter(names.__contains__, self._optimizer.parameters):
            found[f"weights/{names[parameter]}"] = self._of(parameter)
        if self._world.is_main:
            self._reporter.note_histograms(number, {k: v for k, v in found.items() if v})

    def _of(self, tensor: Tensor) -> Histogram | None:
        """Of the finite values, if there are any."""
        if not (is_sharded(tensor) or self._world.is_main):
            return None
        of_all_ranks = self._world.all_gather if is_sharded(tensor) else lambda own: [own]
        values = _finite_values(own_rows(tensor).detach())
        ends = np.array(of_all_ranks([values.min(initial=np.inf), values.max(initial=-np.inf)]))
        low, high = ends[:, 0].min(), ends[:, 1].max()
        if low > high:
            return None
        edges = np.linspace(low, high, 1 + (BINS if low < high else 1))
        own = np.histogram(values, edges)[0], values.sum(), np.square(values).sum()
        counts, total, squares = (np.sum(part, 0) for part in zip(*of_all_ranks(own), strict=True))
        return Histogram(counts.tolist(), edges.tolist(), float(total), float(squares))


def _finite_values(tensor: Tensor) -> np.ndarray:
    """A sparse gradient gives those that it stores, and a complex tensor its magnitudes."""
    tensor = stored_values(tensor.coalesce()) if tensor.is_sparse else tensor
    values = (tensor.abs() if tensor.is_complex() else tensor).cpu().double().numpy()
    return values[np.isfinite(values)]
