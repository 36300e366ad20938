"""`log.profile`: a PyTorch profiler trace of a few steps."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

log = logging.getLogger(__name__)

_SKIPPED, _TRACED = 2, 5


@contextmanager
def profiled(out: Path | None, steps_left: int) -> Iterator[Callable[[], None]]:
    """Gives a function to call after each step. With no `out`, it does nothing."""
    if out is None:
        yield lambda: None
        return

    def write(profiler: torch.profiler.profile) -> None:
        profiler.export_chrome_trace(str(out))
        log.info(f"Wrote the profiler's trace to {out}. Perfetto or chrome://tracing opens it.")

    warmup = _SKIPPED if steps_left > _SKIPPED else 0
    schedule = torch.profiler.schedule(wait=0, warmup=warmup, active=_TRACED, repeat=1)
    with torch.profiler.profile(schedule=schedule, on_trace_ready=write, record_shapes=True) as p:
        yield p.step
