"""What the engine asks of a task's dataset. `Task.dataset` describes the optional members."""

from typing import Any

from samestep.data.sampling.views import holder_of, holders_in, identity_of, sampler_of, source_of
from samestep.loading.order import Order
from samestep.task import Task

__all__ = ["holder_of", "holders_in", "identity_of", "order_of", "source_of"]


def order_of(task: Task, dataset: Any) -> Order:
    config, weights = task.config, task.sample_weights()
    return Order(len(dataset), config.batch_size, config.seed, weights, sampler_of(dataset))
