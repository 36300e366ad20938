"""One start of a run, in one of its processes: set up, resume, rehearse, train, finish."""

import logging
import time
from contextlib import ExitStack, closing
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import Any

import torch

from samestep.cluster.world import World
from samestep.durations import describe_seconds
from samestep.engine import runtime as choosing
from samestep.engine.batches import tensors_in
from samestep.engine.evaluation.evaluator import Evaluator
from samestep.engine.evaluation.predictions import write_pictures, write_predictions
from samestep.engine.loop import Loop
from samestep.engine.profiling import profiled
from samestep.engine.progress import Progress
from samestep.engine.rehearsal import needs_plain_layout, rehearse
from samestep.engine.reporter import MetricsReporter, bad_sample
from samestep.engine.state import State
from samestep.engine.stepper import Stepper, dataset_of, identity_of, order_of
from samestep.engine.stopping import Stopping
from samestep.engine.weights import give_first_weights, load_checkpoint_weights, misfit, set_clock
from samestep.errors import InputError
from samestep.processes import signals
from samestep.reporting.terminal import shortened
from samestep.run.checkpoints import Checkpoint, Saver, checkpoint_path, newest_sound
from samestep.run.folder import RunFolder, Start, Status, Summary
from samestep.run.lock import Lock
from samestep.task import Task

log = logging.getLogger(__name__)

_LONG_ON_A_CPU_SECONDS = 30 * 60


class Session:
    """The main process holds the folder's `lock`; the others only read from the folder."""

    def __init__(
        self, task: Task, folder: RunFolder, group: World, device: torch.device, lock: Lock | None
    ) -> None:
        self._task, self._config, self._folder = task, task.config, folder
        self._group, self._lock = group, lock
        self._record, self._summary = group.from_main(
            lambda: (folder.read_record(), folder.read_summary())
        )
        self._choices = choosing.choose(task, device, group, self._record.choices)

    def run(self) -> Summary:
        started = time.perf_counter()
        with ExitStack() as stack:
            stack.enter_context(choosing.applied(self._choices))
            with self._group.patient():
                stepper, progress, step_seconds = self._set_up(stack)
            journal = MetricsReporter(stepper, progress, self._folder, self._summary)
            journal.spend("setup", time.perf_counter() - started)
            self._announce(journal, step_seconds)
            try:
                self._summary.status = self._train(stepper, journal, step_seconds)
            except BaseException as error:
                self._summary.status = "failed" if isinstance(error, Exception) else "stopped"
                self._summary.error = str(error) or None
                raise
            finally:
                if self._lock is not None:
                    self._lock.check()
                journal.write_summary()
        return self._summary

    def _set_up(self, stack: ExitStack) -> tuple[Stepper, Progress, float]:
        task, group = self._task, self._group
        train, val = group.main_first(lambda: (dataset_of(task, "train"), dataset_of(task, "val")))
        group.from_main(lambda: self._compare_data(train))
        order = order_of(task, train)
        checkpoint = group.from_main(self._checkpoint_to_resume)
        progress = Progress.model_validate(checkpoint.progress if checkpoint else {})
        if checkpoint is None:
            group.from_main(lambda: give_first_weights(task))
        self._point_to_a_small_preset(None)
        while True:
            state = self._state(checkpoint)
            stepper = Stepper(state, train, order, self._choices, group, progress.step + 1)
            stack.callback(stepper.close)
            try:
                step_seconds = rehearse(stepper, self._folder.path / ".cache")
                self._evaluator = self._rehearsed_evaluator(state, val)
                break
            except RuntimeError as error:
                if not (self._choices.channels_last and needs_plain_layout(error)):
                    raise
            log.info("The model fails on channels-last tensors, so the plain layout is used.")
            self._choices.channels_last = False
            stepper.close()
        self._criterion = self._config.evaluate.best
        if val is None and self._criterion.partition(":")[2] not in ("", "loss"):
            log.warning(
                f"With no validation data for evaluate.best={self._criterion}, the last weights "
                "count as best."
            )
            self._criterion = "last"
        progress.adapt(stepper.schedule.total, self._criterion)
        set_clock(task, progress)
        return stepper, progress, step_seconds

    def _compare_data(self, dataset: Any) -> None:
        record, (samples, fingerprint) = self._record, identity_of(dataset)
        same = (samples, fingerprint) == (record.samples, record.fingerprint)
        if not same and self._folder.has_trained():
            how = (
                f"it had {record.samples} samples and now has {samples}"
                if samples != record.samples
                else "its fingerprint differs, so a file or a label is not as it was"
            )
            raise InputError(
                f"The training data of {self._folder.path} has changed: {how}. Put the data back, "
                f"or name another folder with run=, adding init_from={self._folder.path} to start "
                "from these weights."
            )
        record.samples, record.fingerprint = samples, fingerprint

    def _checkpoint_to_resume(self) -> Checkpoint | None:
        checkpoint, summary = newest_sound(self._folder.checkpoints), self._summary
        had_one = (
            any(self._folder.checkpoints.glob("damaged-*"))
            or any(start.step for start in summary.starts)
            or (summary.step and summary.status in ("stopped", "finished"))
        )
        if checkpoint is None and had_one:
            raise InputError(
                f"{self._folder.path} had reached step {summary.step}, but its checkpoints are "
                "gone. Put them back, or start again with --fresh, which keeps the old folder."
            )
        return checkpoint

    def _state(self, checkpoint: Checkpoint | None) -> State:
        device = self._choices.device
        if checkpoint is None and self._group.size > 1:
            for tensor in tensors_in(self._task.to(device).state_dict()):
                self._group.take_mains(mains := tensor.flatten().clone().view(torch.uint8))
                tensor.copy_(mains.view(tensor.dtype).view(tensor.shape))
        state = State(self._task, self._choices, on_device=device.type == "cuda")
        if checkpoint is not None:
            try:
                state.load_state_dict(checkpoint.read())
            except (RuntimeError, ValueError, KeyError) as error:
                raise misfit(checkpoint, error) from error
        return state

    def _rehearsed_evaluator(self, state: State, dataset: Any) -> Evaluator | None:
        if dataset is None:
            return None
        evaluator = Evaluator(self._task, dataset, self._choices, self._group)
        with state.evaluating():
            evaluator.rehearse()
        return evaluator

    def _announce(self, journal: MetricsReporter, step_seconds: float) -> None:
        progress, choices, summary = journal.progress, self._choices, self._summary
        parameters = sum(p.numel() for p in self._task.parameters())
        log.info(
            f"{parameters:,} parameters on {choices.hardware}, {torch.get_num_threads()} "
            f"thread(s): {choices}."
        )
        action = f"Resuming after step {progress.step}" if progress.step else "Training"
        length = f"{progress.steps} steps of {self._config.batch_size} samples"
        log.info(f"{action}: {length}, in {shortened(self._folder.path)}")
        self._point_to_a_small_preset(step_seconds * (progress.steps - progress.step))
        summary.status, summary.error = "running", None
        summary.starts.append(
            Start(
                time=datetime.now().astimezone().isoformat(timespec="seconds"),
                step=progress.step,
                hardware=choices.hardware,
                processes=self._group.size,
                workers=choices.workers,
            )
        )
        if self._group.is_main:
            self._write_record()
        journal.write_summary()

    def _write_record(self) -> None:
        self._record.choices = self._choices.to_record()
        self._folder.write_record(self._record)

    def _point_to_a_small_preset(self, seconds: float | None) -> None:
        """Once before the rehearsal, which may itself be slow, and once with its estimate."""
        is_small = self._config.preset in ("small", "demo")
        if self._choices.device.type != "cpu" or is_small or "small" not in self._task.presets:
            return
        if seconds is None:
            log.info("There is no GPU; preset=small is the one sized for a CPU. Timing a step.")
            return
        estimate = f"Without a GPU this will take about {describe_seconds(seconds)}."
        if seconds > _LONG_ON_A_CPU_SECONDS:
            log.warning(f"{estimate} Try preset=small.")
        else:
            log.info(estimate)

    def _train(self, stepper: Stepper, journal: MetricsReporter, step_seconds: float) -> Status:
        progress, saver = journal.progress, None
        size = sum(t.numel() * t.element_size() for t in tensors_in(stepper.state.state_dict()))
        stopping = Stopping(self._config.time_limit, size, step_seconds)
        traced = self._config.log.profile and self._group.is_main
        trace = self._folder.path / "profile.json" if traced else None
        with ExitStack() as stack:
            stack.enter_context(journal.opened())
            if self._lock is not None:
                prepare = partial(self._before_publishing, self._lock, journal)
                saver = stack.enter_context(closing(Saver(self._folder.checkpoints, prepare)))
            after_each_step = stack.enter_context(profiled(trace, progress.steps - progress.step))
            loop = Loop(
                stepper, self._evaluator, journal, saver, stopping, self._criterion, after_each_step
            )
            signals.training = True
            finished = loop.run()
            stepper.close()
            with journal.timing("checkpoint"):
                self._group.from_main(saver.wait if saver else lambda: None)
        with journal.timing("evaluate"):
            finished = finished and self._finish(stepper.state, loop, progress, stopping)
        if not finished:
            log.info(f"Stopped after step {progress.step}. The same command continues the run.")
        return "finished" if finished else "stopped"

    def _before_publishing(self, lock: Lock, journal: MetricsReporter) -> None:
        lock.check()
        journal.metrics.sync()
        if self._record.choices != self._choices.to_record():  # Memory ran out.
            self._write_record()

    def _finish(self, state: State, loop: Loop, progress: Progress, stopping: Stopping) -> bool:
        """Leave the best weights in the task, score them and write their predictions."""
        best = self._group.from_main(lambda: self._best_checkpoint(progress))
        with self._group.patient():
            load_checkpoint_weights(self._task, best)
        self._task.train(False)
        self._summary.best_step = best.progress["step"]
        if self._evaluator is None:
            return True
        evaluation = loop.latest if self._summary.best_step == progress.step else None
        if (evaluation := evaluation or self._evaluator.run(None, stopping.requested)) is None:
            return False
        self._summary.val = evaluation.defined_scores
        self._summary.left_out = [bad_sample(sample) for sample in evaluation.unreadable]
        if self._group.is_main:
            with self._group.patient():
                out = self._folder.predictions / self._task.prediction_name("val")
                write_predictions(self._task, evaluation, out)
                write_pictures(self._task, evaluation, self._folder.pictures)
        return True

    def _best_checkpoint(self, progress: Progress) -> Checkpoint:
        def at(step: int) -> Path:
            return checkpoint_path(self._folder.checkpoints, step)

        try:
            return Checkpoint(at(progress.best_step)).verify(["model", "ema"])
        except InputError as error:
            log.warning(f"{error} The last weights stand in for the best.")
            return Checkpoint(at(progress.step))
