"""The `faults.*` settings at work: how many bad steps and unreadable samples a run puts up with."""

import logging
from collections.abc import Iterable, Mapping
from pathlib import Path

from samestep.engine.state import State
from samestep.errors import RunError
from samestep.loading.feed import too_many_unreadable
from samestep.loading.reading import Unreadable
from samestep.reporting.terminal import FILE_ONLY, describe_scores
from samestep.run.folder import BadSample

log = logging.getLogger(__name__)


def count_bad_step(state: State, step: int, metrics: Mapping[str, float], run: Path) -> None:
    state.progress.skipped_steps += 1
    state.progress.skipped_in_a_row = streak = state.progress.skipped_in_a_row + 1
    terms = ", ".join(describe_scores(metrics, details=True))
    log.warning(f"Step {step} is not finite ({terms}), so its update is skipped.")
    if streak >= state.task.config.faults.bad_steps:
        raise RunError(
            f"{streak} steps in a row were not finite, up to step {step} ({terms}). "
            f"`samestep replay {run} --step {step - streak + 1}` shows where "
            "that begins; a lower optimizer.lr or an optimizer.clip_norm often helps."
        )


def count_unreadable(state: State, by_rank: Iterable[list[Unreadable]]) -> None:
    known, tolerated = state.progress.bad_samples, state.task.config.faults.bad_samples
    for sample in (sample for samples in by_rank for sample in samples):
        if all(sample.sample != other.index for other in known):
            if len(known) >= tolerated:
                raise too_many_unreadable(sample, tolerated)
            known.append(bad_sample(sample))
            log.warning(f"Another sample takes the place of the unreadable {sample}")
            log.info(sample.trace, extra=FILE_ONLY)


def bad_sample(sample: Unreadable) -> BadSample:
    return BadSample(index=sample.sample, source=sample.source, cause=sample.cause)
