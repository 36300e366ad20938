"""Writes down what a run does: its metrics, its summary, and its progress on the terminal."""

import logging
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from datetime import datetime
from pathlib import Path
from typing import Any

import torch

from samestep.engine.memory import used_megabytes
from samestep.engine.setup import Setup
from samestep.engine.step.losses import weighted_means
from samestep.engine.step.result import StepResult, StepTimes
from samestep.reporting.terminal import (
    ProgressDisplay,
    describe_validation,
    shortened,
)
from samestep.reporting.timing import NOTABLE_SHARE
from samestep.run.folder import RunFolder, Start
from samestep.run.metrics import MetricsLog
from samestep.run.trackers import Histogram, Trackers

log = logging.getLogger(__name__)

_SUMMARY_SECONDS = 15.0
_STARVED_SECONDS = 5.0  # A shorter wait may be a hiccup of the disk.


class MetricsReporter:
    """The writer of metrics.jsonl, the trackers, summary.json and the progress bar.

    Every rank calls it, since metrics are averaged over the ranks. Only rank 0 writes.
    """

    def __init__(self, setup: Setup, folder: RunFolder, setup_seconds: float) -> None:
        self.summary = setup.summary
        self._setup, self._folder, self._world = setup, folder, setup.step.world
        self._config, self._progress = setup.state.task.config, setup.state.progress
        self._feed, self._optimizer = setup.feed, setup.state.optimizer
        self._weight = 0.0
        """The sum of the loss's "weight" since the last record."""
        self._every = setup.to_steps(self._config.log.every) or 1
        self._seconds = defaultdict(float, self.summary.seconds)
        self._seconds["setup"] += setup_seconds
        self._last_record = (self._progress.step, self._seconds["step"], self._seconds["data"])
        self._summarised = time.monotonic()
        self._missed_the_loss = False
        advice = getattr(setup.feed.dataset, "if_slow", None)
        self.summary.if_slow = advice if isinstance(advice, str) else None
        self._waited, self._worked = 0.0 if self.summary.if_slow else None, 0.0
        """Seconds since this start, for as long as there is advice to give."""
        self._sinks: list[Any] = []
        self._display: ProgressDisplay | None = None

    @contextmanager
    def running(self) -> Iterator[None]:
        """Put this start on record, and at the end of the block, how it ended."""
        self._announce()
        try:
            yield
        except BaseException as error:
            self.summary.status = "failed" if isinstance(error, Exception) else "stopped"
            self.summary.error = str(error) or None
            raise
        finally:
            self._write_summary()

    def _announce(self) -> None:
        runtime, progress, record = self._setup.runtime, self._progress, self._setup.record
        parameters = sum(p.numel() for p in self._setup.state.task.parameters())
        log.info(
            f"{parameters:,} parameters on {runtime.hardware}, {torch.get_num_threads()} "
            f"thread(s): {runtime}."
        )
        action = f"Resuming after step {progress.step}" if progress.step else "Training"
        length = f"{progress.steps} steps of {self._config.batch_size} samples"
        log.info(f"{action}: {length}, in {shortened(self._folder.path)}")
        self.summary.status, self.summary.error = "running", None
        self.summary.starts.append(
            Start(
                time=datetime.now().astimezone().isoformat(timespec="seconds"),
                step=progress.step,
                hardware=runtime.hardware,
                processes=runtime.processes,
                workers=runtime.workers,
            )
        )
        if self._world.is_main:
            runtime.note_in(record, self._config)
            self._folder.write_record(record)
        self._write_summary()

    @contextmanager
    def opened(self) -> Iterator[None]:
        """The files, trackers and progress bar that `note_step` writes to."""
        with ExitStack() as stack:
            if self._world.is_main:
                progress, step = self._progress, self._progress.step
                self._log = MetricsLog(self._folder.metrics, step, progress.is_validated)
                self._sinks = [stack.enter_context(closing(self._log))]
                self._trackers = Trackers(self._folder, self._config, step)
                self._sinks.append(stack.enter_context(self._trackers))
                self._display = ProgressDisplay(step, progress.steps, self._config.batch_size)
                stack.callback(self._display.close)
            yield

    def sync(self) -> None:
        """Put the metrics on the disk, so that no checkpoint is ahead of them."""
        self._log.sync()

    @contextmanager
    def timing(self, activity: str) -> Iterator[None]:
        started = time.perf_counter()
        try:
            yield
        finally:
            self._seconds[activity] += time.perf_counter() - started

    def note_step(self, step: int, result: StepResult, times: StepTimes) -> dict[str, float]:
        """Returns the metrics that were logged, which are those of the global batch, or none."""
        self._seconds["data"] += times.waiting
        self._seconds["step"] += times.computing
        self._advise_if_starved(times)
        self._weight += result.total_weight or 0.0
        metrics = {}
        if result.is_bad or step % self._every == 0 or step == self._progress.steps:
            metrics = self._metrics_of(result)
            record = metrics | ({"skipped": True} if result.is_bad else {})
            if (mean := self._progress.take_mean_loss()) is not None:
                record.setdefault("mean_loss", mean)  # A task may have a metric of that name.
            self._write_step(step, record)
        if self._display is not None:
            self._display.update(
                step, self._feed.epochs_after(step), result.loss, self._rates(step)[0]
            )
            if time.monotonic() - self._summarised > _SUMMARY_SECONDS:
                self._write_summary()
        return metrics

    def _rates(self, step: int) -> list[float]:
        return self._optimizer.learning_rates(self._setup.step.schedule(step))

    def _metrics_of(self, result: StepResult) -> dict[str, float]:
        metrics = result.metrics
        if self._world.size > 1:
            metrics = weighted_means(self._world.all_gather((result.weight, metrics)))
        metrics = metrics | {"loss": result.loss, "grad_norm": result.grad_norm}
        if result.total_weight is not None:
            metrics["weight"] = result.total_weight
        for phase, own in result.phases.items():
            metrics |= {f"{phase}/{name}": value for name, value in self._metrics_of(own).items()}
        return metrics

    def _advise_if_starved(self, times: StepTimes) -> None:
        if self._waited is None:
            return
        self._waited += times.waiting
        self._worked += times.computing
        share = self._waited / max(self._waited + self._worked, 1e-9)
        if self._waited >= _STARVED_SECONDS and share >= NOTABLE_SHARE:
            log.warning(f"Training waits for data {share:.0%} of the time. {self.summary.if_slow}")
            self._waited = None

    def _write_step(self, step: int, metrics: Mapping[str, Any]) -> None:
        if not self._world.is_main:
            return
        before, now = self._last_record, (step, self._seconds["step"], self._seconds["data"])
        steps, computing, waiting = (new - old for new, old in zip(now, before, strict=True))
        self._last_record, seconds = now, max(computing + waiting, 1e-9)
        rates, names = self._rates(step), self._optimizer.names
        own = {
            "lr": rates[0],
            **{f"lr/{name}": rate for name, rate in zip(names, rates, strict=True)},
            "epoch": round(self._feed.epochs_after(step), 4),
            "samples_per_second": round(steps * self._config.batch_size / seconds, 1),
            "data_wait": round(waiting / seconds, 3),
            "memory_mb": used_megabytes(self._setup.runtime.device),
        }
        if "weight" in metrics:
            own["weight_per_second"], self._weight = round(self._weight / seconds, 1), 0.0
        self._write(step, "train", metrics, own)

    def note_validation(self, scores: Mapping[str, float], best: bool) -> None:
        self._write(self._progress.step, "val", scores, {})
        shown = describe_validation(scores)
        log.info(f"step {self._progress.step} val: {shown}{' (best)' if best else ''}")
        criterion = self._setup.criterion
        if criterion.score == "loss" and "loss" not in scores and not self._missed_the_loss:
            self._missed_the_loss = True
            by_loss = self._progress.best_is_by("loss")
            outcome = "its weights cannot become the best." if by_loss else criterion.stand_in
            log.warning(
                f"The validation gives no loss, so {outcome} evaluate.best can name another score."
            )

    def note_samples(self, folder: Path) -> None:
        """On rank 0."""
        self._trackers.write_samples(self._progress.step, folder)

    def note_histograms(self, step: int, histograms: Mapping[str, Histogram]) -> None:
        """On rank 0."""
        self._trackers.write_histograms(step, histograms)

    def _write(
        self, step: int, split: str, metrics: Mapping[str, Any], own: dict[str, Any]
    ) -> None:
        record: dict[str, Any] = {"step": step, "split": split}
        for name, value in metrics.items():
            record[f"task/{name}" if name in record or name in own else name] = value
        for sink in self._sinks:
            sink.write(record | own)

    def _write_summary(self) -> None:
        progress, summary = self._progress, self.summary
        summary.step, summary.steps = progress.step, progress.steps
        summary.skipped_steps, summary.bad_samples = progress.skipped_steps, progress.bad_samples
        if summary.status != "finished":  # Then it holds the last evaluation, of all samples.
            summary.best_step = progress.best.step if progress.best else None
            summary.val = progress.best.scores if progress.best else {}
        summary.seconds = {name: round(seconds, 3) for name, seconds in self._seconds.items()}
        self._summarised = time.monotonic()
        if self._world.is_main:
            self._folder.write_summary(summary)
