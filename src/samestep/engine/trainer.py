"""The training loop."""

import logging
import time
from contextlib import ExitStack, closing, suppress
from types import SimpleNamespace

import torch

from samestep.cluster.world import World
from samestep.engine.best import evaluate_best, update_best
from samestep.engine.checkpointer import Checkpointer
from samestep.engine.faults import count_bad_step, count_unreadable
from samestep.engine.histograms import Histograms
from samestep.engine.memory import within_memory
from samestep.engine.profiling import profiled
from samestep.engine.reporter import MetricsReporter
from samestep.engine.setup import Setup, set_up
from samestep.engine.step.result import StepInFlight
from samestep.engine.time_limit import TimeLimit
from samestep.engine.validation import Validation, Verdict
from samestep.processes import StopToken, WaitEnded
from samestep.run.folder import RunFolder, Summary
from samestep.run.lock import Lock
from samestep.task import Task

log = logging.getLogger(__name__)


def fit(
    task: Task,
    folder: RunFolder,
    world: World,
    device: torch.device,
    lock: Lock | None,
    stop: StopToken,
) -> Summary:
    """One start of a run, on one rank. Rank 0 holds the folder's `lock`; the others only read."""
    started = time.perf_counter()
    with set_up(task, folder, world, device) as setup:
        reporter = MetricsReporter(setup, folder, setup_seconds=time.perf_counter() - started)
        with reporter.running():
            finished = Trainer(setup, reporter, folder, lock, stop).train()
            reporter.summary.status = "finished" if finished else "stopped"
    if not finished:
        log.info(f"Stopped after step {setup.state.step}. The same command continues the run.")
    return reporter.summary


class Trainer:
    """The loop that takes steps until the end or a stop, validating and saving between them."""

    def __init__(
        self,
        setup: Setup,
        reporter: MetricsReporter,
        folder: RunFolder,
        lock: Lock | None,
        stop: StopToken,
    ) -> None:
        self._setup, self._reporter, self._folder, self._stop = setup, reporter, folder, stop
        self._state, self._step, self._feed = setup.state, setup.step, setup.feed
        self._world, self._progress = setup.step.world, setup.state.progress
        self._config = config = setup.state.task.config
        self._checkpointer = Checkpointer(setup, folder, lock, reporter)
        self._time_limit = TimeLimit(config.time_limit, stop, setup.state, setup.step_seconds)
        self._validation = Validation(setup, reporter, folder, self._should_stop)
        self._histograms = Histograms(setup, reporter)
        self._stop_after = setup.to_steps(config.stop_after)
        self._in_flight: StepInFlight | None = None

    def train(self) -> bool:
        """Returns True at the run's end, with the best weights in the task, and False at a stop."""
        traced = self._config.log.profile and self._world.is_main
        trace = self._folder.path / "profile.json" if traced else None
        with ExitStack() as stack:
            stack.enter_context(self._reporter.opened())
            stack.enter_context(closing(self._checkpointer))
            steps_left = self._progress.steps - self._progress.step
            self._advance_profiler = stack.enter_context(profiled(trace, steps_left))
            self._stop.defers_interrupt = True
            finished = self._loop()
            self._feed.close()
            self._step.drop_graph()
            self._checkpointer.wait()
        with self._reporter.timing("evaluate"):
            return finished and evaluate_best(
                self._setup, self._folder, self._validation.of_this_step, self._should_stop
            )

    def _loop(self) -> bool:
        progress = self._progress
        with self._reporter.timing("evaluate"):
            if not update_best(self._setup, self._folder, self._should_stop):
                return False
        votes = self._world.vote(stop=self._should_stop(), save=False)
        while True:
            stop, save = votes.stop, votes.save
            # A validation that a stop cut short is made up for here, first thing after the resume.
            if self._validation.is_due() and not stop:
                verdict = self._validate()
                stop, save = verdict.interrupted, save or verdict.must_save
            finished = progress.validated == progress.steps or self._out_of_patience()
            stop = stop or progress.step >= (self._stop_after or progress.steps + 1)
            if save or stop or finished or self._checkpointer.is_due():
                self._save()
            if stop or finished:
                return finished
            votes = self._take_step()

    def _take_step(self) -> SimpleNamespace:
        """Unless some rank wants to `stop`, or finds that it is time to `save`. Returns which."""
        step, feed, number = self._step, self._feed, self._progress.step + 1
        in_flight = StepInFlight(number, self._setup.runtime.device)
        unreadable = []
        with suppress(WaitEnded):
            unreadable = [] if self._stop.reasons else feed.peek(number).unreadable
        # Before the step, so that a rank which has no batch can keep the others from taking it.
        votes = self._world.vote(
            stop=self._should_stop(), save=self._checkpointer.is_overdue(), misread=bool(unreadable)
        )
        if votes.stop or votes.save:
            return votes
        if votes.misread:
            count_unreadable(self._state, self._world.all_gather(unreadable))
        in_flight.mark()
        with self._histograms.of_step(number):
            result = within_memory(step, feed, lambda: step.run(number, feed.pop(number)))
            in_flight.download(result)
        in_flight.mark()
        self._progress.step = number
        self._collect_result()  # Of the step before, while a GPU works on this one.
        self._in_flight = in_flight
        if not in_flight.is_asynchronous:
            self._collect_result()
        self._advance_profiler()
        self._checkpointer.poll()
        return votes

    def _collect_result(self) -> None:
        in_flight, self._in_flight = self._in_flight, None
        if in_flight is None:
            return
        result, times = in_flight.wait()
        self._time_limit.note_step(sum(times))
        if result.applied:
            self._progress.count_good_step(result.loss)
        metrics = self._reporter.note_step(in_flight.number, result, times)
        if result.is_bad:
            count_bad_step(self._state, in_flight.number, metrics, self._folder.path)

    def _validate(self) -> Verdict:
        self._collect_result()
        self._checkpointer.gather()
        try:
            return self._validation.run()
        except Exception:
            self._checkpointer.rescue()  # The training is sound, whatever the scoring's fault.
            raise

    def _save(self) -> None:
        self._collect_result()
        self._checkpointer.save()

    def _should_stop(self) -> bool:
        """For this rank alone. A vote makes the ranks agree."""
        self._time_limit.check()
        return bool(self._stop.reasons)

    def _out_of_patience(self) -> bool:
        patience = self._config.evaluate.patience
        if patience is None or self._progress.stale_validations < patience:
            return False
        log.info(f"Finishing early: {patience} validation(s) in a row brought no new best.")
        return True
