"""The training loop."""

import logging
import time
from collections.abc import Callable, Iterable

from samestep.durations import is_time, to_seconds, to_steps
from samestep.engine.evaluation.evaluator import Evaluation, Evaluator
from samestep.engine.reporter import MetricsReporter
from samestep.engine.stepper import Stepper
from samestep.engine.stopping import Stopping
from samestep.run.checkpoints import Saver

log = logging.getLogger(__name__)


class Loop:
    """Only the main process has a `saver`."""

    def __init__(
        self,
        stepper: Stepper,
        evaluator: Evaluator | None,
        journal: MetricsReporter,
        saver: Saver | None,
        stopping: Stopping,
        criterion: str,
        after_each_step: Callable[[], None],
    ) -> None:
        self._stepper, self._evaluator, self._journal = stepper, evaluator, journal
        self._saver, self._stopping, self._criterion = saver, stopping, criterion
        self._group, self._progress = stepper.group, journal.progress
        self._config, self._after_each_step = stepper.state.task.config, after_each_step
        every = self._config.checkpoint.every
        self._save_seconds = to_seconds(every) if is_time(every) else None
        self._save_every = None if is_time(every) else self._steps(every)
        self._keep_every = self._steps(self._config.checkpoint.keep_every)
        self._validate_every = self._steps(self._config.evaluate.every)
        self._stop_after = self._steps(self._config.stop_after)
        self._saved_step, self._saved_at = self._progress.step, time.monotonic()
        self.latest: Evaluation | None = None
        """Of the step that the loop has reached, if it was validated on all samples."""

    def run(self) -> bool:
        """Train to the end and return True, or save and return False when told to stop."""
        progress = self._progress
        stop, save = self._group.any(self._stopping.requested(), False)
        while True:
            # A validation that a stop cut short is made up for here, first thing after the resume.
            if self._validation_is_due() and not stop:
                complete, is_best = self._validate()
                stop, save = not complete, save or is_best
            finished = progress.validated == progress.steps or self._out_of_patience()
            stop = stop or progress.step >= (self._stop_after or progress.steps + 1)
            if save or stop or finished or self._reached(self._save_every, self._keep_every):
                self._save()
            if stop or finished:
                return finished
            stop, save = self._take_step()

    def _take_step(self) -> list[bool]:
        """Returns whether to stop and whether the clock asks for a save, as agreed by all."""
        started, waited = time.perf_counter(), self._stepper.waited
        outcome, unreadable = self._stepper.take()
        overdue = time.monotonic() - self._saved_at > (self._save_seconds or float("inf"))
        *agreed, misread = self._group.any(self._stopping.requested(), overdue, bool(unreadable))
        if misread:
            self._journal.note_unreadable(unreadable)
        seconds, waited = time.perf_counter() - started, self._stepper.waited - waited
        self._stopping.note_step(seconds)
        self._journal.spend("data", waited)
        self._journal.spend("step", seconds - waited)
        self._journal.note_step(outcome)
        self._after_each_step()
        if self._saver is not None:
            self._saver.poll()
        self.latest = None
        return agreed

    def _validate(self) -> tuple[bool, bool]:
        """Returns whether it ran to its end, and whether these weights are the best so far."""
        self._journal.catch_up()
        most, scores = self._config.evaluate.samples, {}
        try:
            if self._evaluator is not None:
                with self._journal.timing("evaluate"), self._stepper.state.evaluating():
                    evaluation = self._evaluator.run(most, self._stopping.requested)
                if evaluation is None:
                    return False, False
                scores = evaluation.scores
                if most is None or most >= len(self._evaluator.dataset):
                    self.latest = evaluation
            is_best = self._progress.judge(scores, self._criterion)
        except Exception:
            self._save()  # The training is sound, and should not be lost to a fault in scoring.
            raise
        if self._evaluator is not None:
            self._journal.note_validation(scores, is_best)
        return True, is_best

    def _save(self) -> None:
        self._journal.catch_up()
        if self._progress.step == self._saved_step:
            return
        self._saved_step, self._saved_at = self._progress.step, time.monotonic()
        if self._saver is not None:
            with self._group.patient(), self._journal.timing("checkpoint"):
                state, progress = self._stepper.state.state_dict(), self._progress.model_dump()
                self._saver.save(state, progress, self._keeper(self._progress.best_step))

    def _keeper(self, best: int) -> Callable[[list[int]], Iterable[int]]:
        keep, every = self._config.checkpoint.keep, self._keep_every
        return lambda steps: [*steps[-keep:], best, *(s for s in steps if every and s % every == 0)]

    def _validation_is_due(self) -> bool:
        due = self._reached(self._validate_every, self._progress.steps)
        return due and self._progress.validated < self._progress.step

    def _out_of_patience(self) -> bool:
        patience = self._config.evaluate.patience
        if patience is None or self._progress.stale_validations < patience:
            return False
        log.info(f"Finishing early: {patience} validation(s) in a row brought no new best.")
        return True

    def _reached(self, *intervals: int | None) -> bool:
        return any(every and self._progress.step % every == 0 for every in intervals)

    def _steps(self, duration: int | str | None) -> int | None:
        per_epoch = self._stepper.order.steps_per_epoch
        return None if duration is None else to_steps(duration, per_epoch, self._progress.steps)
