"""Times the loader of whichever samestep is on the path: this one, or the first release.

    python loader_clock.py RECIPE SETTINGS_AS_JSON WORKERS

For each line of input, a number of seconds, it loads batches for about that long and prints a line
of JSON. It imports nothing from the benchmarks, which need today's samestep.
"""

import json
import sys
import time
from collections.abc import Iterator
from contextlib import closing
from importlib import metadata
from typing import Any

import psutil
import torch
from torch.utils._pytree import tree_leaves

import samestep

try:
    from samestep.loading.loader import collate_of, load
    from samestep.loading.order import Order
    from samestep.loading.reading import TrainingReader
except ModuleNotFoundError:
    from samestep.data.loader import collate_of, load
    from samestep.data.order import Order
    from samestep.data.reading import TrainingReader


def batches_of(recipe: str, settings: dict[str, Any], workers: int) -> Iterator[Any]:
    kind = metadata.entry_points(group="samestep.tasks")[recipe].load()
    task = kind(kind.resolve(samestep.config(kind, **settings), None))
    dataset, size = task.dataset("train"), task.config.batch_size
    reader = TrainingReader(dataset, collate_of(task), Order(len(dataset), size, 0), [(0, size)], 0)
    return load(reader, range(1, 10**9), workers, pin=False)


def one_round(batches: Iterator[Any], seconds: float, pinned: torch.Tensor) -> dict[str, float]:
    """Begins and ends with the worker idle, as far ahead as it goes."""
    samples, size, before = 0, 0, _cpu_seconds_once_idle()
    began = time.monotonic()
    while time.monotonic() - began < seconds:
        batch = next(batches)
        for tensor in filter(torch.is_tensor, tree_leaves(batch.microbatches)):
            # The copy that a GPU's run makes, into pinned memory that it uses again and again.
            pinned[: tensor.nbytes].view(tensor.dtype).view(tensor.shape).copy_(tensor)
            size += tensor.nbytes
        samples += len(batch.indices)
        del batch, tensor
    spent = _cpu_seconds_once_idle() - before
    # Without mapped files, whose pages the system takes back when it needs them.
    memory = (process.memory_info() for process in _processes())
    own = sum(each.rss - getattr(each, "shared", 0) for each in memory)
    return {"seconds": spent / samples, "bytes": size / samples, "memory": own}


def _processes() -> list[psutil.Process]:
    return [psutil.Process(), *psutil.Process().children(recursive=True)]


def _cpu_seconds_once_idle() -> float:
    workers, before = _processes()[1:], None
    while (now := sum(sum(worker.cpu_times()[:2]) for worker in workers)) != before:
        before = now
        time.sleep(0.1 if workers else 0)
    return now + time.process_time()


if __name__ == "__main__":
    torch.set_num_threads(1)
    answers, sys.stdout = sys.stdout, sys.stderr
    batches = batches_of(sys.argv[1], json.loads(sys.argv[2]), int(sys.argv[3]))
    pinned = torch.empty(2**29, dtype=torch.uint8)
    with closing(batches):
        for line in sys.stdin:
            print(json.dumps(one_round(batches, float(line), pinned)), file=answers, flush=True)
