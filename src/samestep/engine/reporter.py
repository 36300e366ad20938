"""Reads each step's outcome, counts its faults, and writes it down."""

import logging
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from typing import Any

import torch

from samestep.durations import to_steps
from samestep.engine.memory import used_megabytes
from samestep.engine.progress import Progress
from samestep.engine.step.losses import weighted_means
from samestep.engine.step.step import Outcome
from samestep.engine.stepper import Stepper, too_many_unreadable
from samestep.errors import RunError
from samestep.loading.reading import Unreadable
from samestep.reporting.terminal import (
    FILE_ONLY,
    ProgressDisplay,
    describe_scores,
    describe_validation,
)
from samestep.run.folder import BadSample, RunFolder, Summary
from samestep.run.metrics import MetricsLog
from samestep.run.trackers import Trackers

log = logging.getLogger(__name__)

_SUMMARY_SECONDS = 15.0


class _Reading:
    """A step's figures on their way to the host. A GPU need not wait while they travel."""

    def __init__(self, step: int, outcome: Outcome) -> None:
        self.step, self._names = step, list(outcome.figures)
        values = [*outcome[:5], *outcome.figures.values()]
        self._values: Any = [0.0 if value is None else value for value in values]
        self._arrived = None
        if outcome.loss.is_cuda:
            zero = torch.zeros_like(outcome.loss)
            stacked = torch.stack([zero + value for value in self._values])
            self._values = stacked.to("cpu", non_blocking=True)
            self._arrived = torch.cuda.Event()
            self._arrived.record()

    def read(self) -> tuple[list[float], dict[str, float]]:
        """The first five fields of the outcome, and its figures."""
        if self._arrived is not None:
            self._arrived.synchronize()
        values = [float(value) for value in self._values]
        return values[:5], dict(zip(self._names, values[5:], strict=True))


class MetricsReporter:
    """Every process keeps `progress`, so that all decide alike. Only the main one writes."""

    def __init__(
        self, stepper: Stepper, progress: Progress, folder: RunFolder, summary: Summary
    ) -> None:
        self._stepper, self._group, self._config = stepper, stepper.group, stepper.state.task.config
        self.progress, self._folder, self.summary = progress, folder, summary
        self._every = to_steps(
            self._config.log.every, stepper.order.steps_per_epoch, progress.steps
        )
        self._pending: _Reading | None = None
        self._seconds = defaultdict(float, summary.seconds)
        self._mark = (progress.step, self._seconds["step"], self._seconds["data"])
        self._summarised = time.monotonic()
        self._sinks: list[Any] = []
        self._display: ProgressDisplay | None = None

    @contextmanager
    def opened(self) -> Iterator[None]:
        with ExitStack() as stack:
            if self._group.is_main:
                step, order = self.progress.step, self._stepper.order
                self.metrics = MetricsLog(
                    self._folder.metrics, step, self.progress.validated == step
                )
                self._sinks = [stack.enter_context(closing(self.metrics))]
                trackers = Trackers(self._folder, self._config, step)
                self._sinks.append(stack.enter_context(closing(trackers)))
                self._display = ProgressDisplay(
                    step, self.progress.steps, order.steps_per_epoch, order.batch_size
                )
                stack.callback(self._display.close)
            yield

    def spend(self, activity: str, seconds: float) -> None:
        self._seconds[activity] += seconds

    @contextmanager
    def timing(self, activity: str) -> Iterator[None]:
        started = time.perf_counter()
        try:
            yield
        finally:
            self.spend(activity, time.perf_counter() - started)

    def note_step(self, outcome: Outcome) -> None:
        """On a GPU, reads the step before this one, while this one runs."""
        self.progress.step += 1
        reading = _Reading(self.progress.step, outcome)
        self.catch_up()
        self._pending = reading
        if not outcome.loss.is_cuda:
            self.catch_up()

    def catch_up(self) -> None:
        reading, self._pending = self._pending, None
        if reading is None:
            return
        (loss, norm, applied, scale_search, weight), figures = reading.read()
        step, progress = reading.step, self.progress
        bad = not applied and not scale_search
        if applied:
            progress.skipped_in_a_row = 0
            progress.loss_sum += loss
            progress.loss_count += 1
        if bad or step % self._every == 0 or step == progress.steps:
            if self._group.size > 1:
                figures = weighted_means(self._group.share((weight, figures)))
            figures |= {"loss": loss, "grad_norm": norm}
            self._write_step(step, figures | ({"skipped": True} if bad else {}))
        if bad:
            self._count_bad_step(step, figures)
        if self._display is not None:
            self._display.update(step, loss, self._stepper.schedule(step))
            if time.monotonic() - self._summarised > _SUMMARY_SECONDS:
                self.write_summary()

    def _count_bad_step(self, step: int, figures: Mapping[str, float]) -> None:
        self.progress.skipped_steps += 1
        self.progress.skipped_in_a_row = streak = self.progress.skipped_in_a_row + 1
        terms = ", ".join(describe_scores(figures, details=True))
        log.warning(f"Step {step} is not finite ({terms}), so its update is skipped.")
        if streak >= self._config.faults.bad_steps:
            raise RunError(
                f"{streak} steps in a row were not finite, up to step {step} ({terms}). "
                f"`samestep replay {self._folder.path} --step {step - streak + 1}` shows where "
                "that begins; a lower optimizer.lr or an optimizer.clip_norm often helps."
            )

    def _write_step(self, step: int, figures: dict[str, Any]) -> None:
        if not self._group.is_main:
            return
        stepper, updater = self._stepper, self._stepper.state.updater
        before, self._mark = self._mark, (step, self._seconds["step"], self._seconds["data"])
        steps, computing, waiting = (new - old for new, old in zip(self._mark, before, strict=True))
        seconds = max(computing + waiting, 1e-9)
        rates = updater.rates(stepper.schedule(step))
        own = {
            "lr": rates[0],
            **{f"lr/{name}": rate for name, rate in zip(updater.names, rates, strict=True)},
            "epoch": round(step / stepper.order.steps_per_epoch, 4),
            "samples_per_second": round(steps * stepper.order.batch_size / seconds, 1),
            "data_wait": round(waiting / seconds, 3),
            "memory_mb": used_megabytes(stepper.choices.device),
        }
        self._write(step, "train", figures, own)

    def note_validation(self, scores: Mapping[str, float], best: bool) -> None:
        self._write(self.progress.step, "val", scores, {})
        shown = describe_validation(scores)
        log.info(f"step {self.progress.step} val: {shown}{' (best)' if best else ''}")

    def _write(
        self, step: int, split: str, figures: Mapping[str, Any], own: dict[str, Any]
    ) -> None:
        record: dict[str, Any] = {"step": step, "split": split}
        for name, value in figures.items():
            record[f"task/{name}" if name in record or name in own else name] = value
        for sink in self._sinks:
            sink.write(record | own)

    def note_unreadable(self, own: list[Unreadable]) -> None:
        """A collective: every process calls it when any has something to tell."""
        known, tolerated = self.progress.bad_samples, self._config.faults.bad_samples
        for sample in (sample for share in self._group.share(own) for sample in share):
            if all(sample.sample != other.index for other in known):
                if len(known) >= tolerated:
                    raise too_many_unreadable(sample, tolerated)
                known.append(bad_sample(sample))
                log.warning(f"Another sample takes the place of the unreadable {sample}")
                log.info(sample.trace, extra=FILE_ONLY)

    def write_summary(self) -> None:
        progress, summary = self.progress, self.summary
        summary.step, summary.steps = progress.step, progress.steps
        summary.skipped_steps, summary.bad_samples = progress.skipped_steps, progress.bad_samples
        if summary.status != "finished":  # Then it holds the last evaluation, of all samples.
            summary.best_step = progress.best.step if progress.best else None
            summary.val = progress.best.scores if progress.best else {}
        summary.seconds = {name: round(seconds, 3) for name, seconds in self._seconds.items()}
        self._summarised = time.monotonic()
        if self._group.is_main:
            self._folder.write_summary(summary)


def bad_sample(sample: Unreadable) -> BadSample:
    return BadSample(index=sample.sample, source=sample.source, cause=sample.cause)
